//! The work behind the forwarder's privileged requests.

pub(super) mod bind;

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};

use usnet_control::Claim;
use usnet_devices::backend::netmap::{PortKind, Registration};
use usnet_devices::takeover::Takeover;
use usnet_sys::Context;

use super::listener_warnings::ShadowPorts;
use super::nics::Nics;

/// The most multicast memberships on all interfaces together. Each costs an fd.
const MAX_MEMBERSHIPS: usize = 2048;
/// The ids of endpoints' netmap pipes are below this. Static pipes have higher ones.
const PIPE_IDS: u16 = 4000;

/// A netmap pipe: the switch's end, then the endpoint's.
pub(super) type PipeEnds = Vec<(Registration, OwnedFd)>;

/// Serves privileged requests, and keeps the state that they create.
#[derive(Default)]
pub(super) struct PrivilegedService {
    /// One socket for each ifindex and multicast group.
    pub(super) memberships: BTreeMap<(u32, IpAddr), OwnedFd>,
    pub(super) shadow_ports: ShadowPorts,
    last_pipe_id: u16,
}

impl PrivilegedService {
    /// Makes a shadow socket drop all traffic from the switched interfaces, so that it serves no
    /// peer on the wire even after the daemon has gone. Returns its `SO_COOKIE`.
    pub(super) fn filter_shadow(&self, claim: Claim, fd: &OwnedFd, nics: &Nics) -> io::Result<u64> {
        usnet_sys::ignore_interfaces(fd.as_fd(), &nics.switched_ifindexes())
            .and_then(|()| usnet_sys::cookie(fd.as_fd()))
            .context(format_args!("{claim}: filtering its kernel socket"))
            .inspect(|_| self.shadow_ports.insert(claim))
    }

    /// Joins exactly `groups` on `ifindex`, so that the NIC accepts them and the kernel reports
    /// them. Leaves all groups on interfaces that are not switched.
    pub(super) fn join(&mut self, ifindex: u32, groups: &[IpAddr], nics: &Nics) -> io::Result<()> {
        let (joined, switched) = (&mut self.memberships, nics.switched_ifindexes());
        joined.retain(|(on, _), _| switched.contains(on));
        joined.retain(|(on, group), _| *on != ifindex || groups.contains(group));
        for &group in groups {
            if !switched.contains(&ifindex) || joined.contains_key(&(ifindex, group)) {
                continue;
            }
            if joined.len() >= MAX_MEMBERSHIPS {
                let why = format!("at most {MAX_MEMBERSHIPS} groups on all interfaces");
                return Err(io::Error::new(ErrorKind::QuotaExceeded, why));
            }
            let socket = usnet_sys::join_group(ifindex, group).context(format!("joining {group}"));
            joined.insert((ifindex, group), socket?);
        }
        Ok(())
    }

    /// Opens a pipe, trying ids round-robin and skipping any with an end still open. Such a pipe
    /// would deliver an earlier endpoint's frames, or let that endpoint read the new one's.
    pub(super) fn open_pipe(&mut self, nic: &Takeover, poll_sends: bool) -> io::Result<PipeEnds> {
        let open = |id| -> io::Result<PipeEnds> {
            let switchs_end = nic.open_pipe(PortKind::Slave(id), false)?;
            let endpoints_end = nic.open_pipe(PortKind::Master(id), poll_sends)?;
            Ok(vec![switchs_end, endpoints_end])
        };
        for _ in 0..PIPE_IDS {
            self.last_pipe_id = (self.last_pipe_id + 1) % PIPE_IDS;
            match open(self.last_pipe_id) {
                Err(error) if error.kind() == ErrorKind::ResourceBusy => {}
                result => return result,
            }
        }
        Err(ErrorKind::ResourceBusy.into())
    }
}
