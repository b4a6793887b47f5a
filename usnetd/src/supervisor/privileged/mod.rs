//! The work behind the forwarder's privileged requests.

pub(super) mod bind;

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};

use usnet_control::{Code, Refusal};
use usnet_devices::backend::netmap::{PortKind, Registration};
use usnet_devices::takeover::Takeover;
use usnet_sys::{Context, InterfaceFilter};

use super::listener_warnings::ShadowPorts;
use super::nics::Nics;
use crate::ipc::{BindRequest, BindRequests};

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
    /// The filter for shadow sockets, and the interfaces that it was made for.
    filter: Option<(Vec<u32>, InterfaceFilter)>,
    last_pipe_id: u16,
}

impl PrivilegedService {
    /// [Authorises](bind::authorise) a bind. Its shadow socket, which is among `sockets`, then drops all
    /// traffic from the switched interfaces, so that it serves no peer on the wire even after the
    /// daemon has gone.
    pub(super) fn bind(
        &mut self,
        (client, request): (&BindRequests, &BindRequest),
        sockets: &[OwnedFd],
        (is_local, host): (bool, &bind::Host),
        switched: &[u32],
    ) -> Result<bool, Refusal> {
        let missing = || Refusal::new(Code::Invalid, "its socket is not attached");
        let socket = request
            .socket
            .map(|index| sockets.get(index).ok_or_else(missing));
        let socket = socket.transpose()?.map(AsFd::as_fd);
        let has_shadow = bind::authorise((client, request), socket, is_local, host)?;
        if let Some(socket) = socket.filter(|_| request.needs_filter) {
            let filtered = self
                .filter_for(switched)
                .and_then(|filter| filter.attach(socket));
            filtered.context("filtering its kernel socket")?;
            self.shadow_ports.insert(request.claim);
        }
        Ok(has_shadow)
    }

    fn filter_for(&mut self, interfaces: &[u32]) -> io::Result<&InterfaceFilter> {
        let current = match self
            .filter
            .take()
            .filter(|(made_for, _)| made_for == interfaces)
        {
            Some(current) => current,
            None => (interfaces.into(), InterfaceFilter::new(interfaces)?),
        };
        Ok(&self.filter.insert(current).1)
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
