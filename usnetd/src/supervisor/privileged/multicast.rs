//! Joins multicast groups for endpoints, so that the NIC accepts them and the kernel reports them.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use usnet_sys::Context;

/// The most memberships on all interfaces together. Each costs an fd.
const MAX_MEMBERSHIPS: usize = 2048;

/// One socket for each ifindex and group.
#[derive(Default)]
pub(super) struct Memberships(BTreeMap<(u32, IpAddr), OwnedFd>);

impl Memberships {
    /// Makes `groups` the only groups on `ifindex`, and leaves all groups on interfaces that are
    /// not `switched`.
    pub(super) fn set(
        &mut self,
        ifindex: u32,
        groups: &[IpAddr],
        switched: &[u32],
    ) -> io::Result<()> {
        self.0.retain(|(on, group), _| {
            switched.contains(on) && (*on != ifindex || groups.contains(group))
        });
        for &group in groups {
            if !switched.contains(&ifindex) || self.0.contains_key(&(ifindex, group)) {
                continue;
            }
            if self.0.len() >= MAX_MEMBERSHIPS {
                let why = format!("at most {MAX_MEMBERSHIPS} groups on all interfaces");
                return Err(io::Error::new(ErrorKind::QuotaExceeded, why));
            }
            let socket = usnet_sys::join_group(ifindex, group);
            self.0.insert(
                (ifindex, group),
                socket.context(format_args!("joining {group}"))?,
            );
        }
        Ok(())
    }
}
