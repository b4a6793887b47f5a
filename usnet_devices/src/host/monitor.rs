//! Reports changes to the kernel's interfaces, addresses, routes and static neighbours.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::neighbour::NeighbourState;
use usnet_sys::netlink::{NETLINK_ROUTE, Netlink};

/// Becomes readable when something that [`Tables`](super::Tables) reports may have changed.
#[derive(Debug)]
pub struct Monitor(Netlink);

impl Monitor {
    /// Subscribes. Do so before reading the tables, or a change in between is missed.
    pub fn subscribe() -> io::Result<Self> {
        Self::with(0)
    }

    /// As [`Self::subscribe`], and to changes of tc filters and of IPv6's forwarding too.
    pub fn subscribe_with_tc() -> io::Result<Self> {
        Self::with(libc::RTMGRP_TC | 1 << (libc::RTNLGRP_IPV6_NETCONF - 1))
    }

    fn with(extra_groups: i32) -> io::Result<Self> {
        // Links are included because a link that goes down loses its IPv4 routes without a
        // notification for them.
        let groups = libc::RTMGRP_LINK
            | libc::RTMGRP_NEIGH
            | libc::RTMGRP_IPV4_IFADDR
            | libc::RTMGRP_IPV6_IFADDR
            | libc::RTMGRP_IPV4_ROUTE
            | libc::RTMGRP_IPV6_ROUTE;
        Netlink::subscribe(NETLINK_ROUTE, (groups | extra_groups) as u32).map(Self)
    }

    /// Reads all notifications, and says whether the tables should be read again.
    pub fn take(&mut self) -> bool {
        self.0.drain_notifications(|message| {
            let neighbour = [libc::RTM_NEWNEIGH, libc::RTM_GETNEIGH]
                .contains(&message.kind())
                .then(|| message.parse());
            match neighbour.flatten() {
                Some(
                    RouteNetlinkMessage::NewNeighbour(neighbour)
                    | RouteNetlinkMessage::GetNeighbour(neighbour),
                ) => neighbour.header.state == NeighbourState::Permanent,
                _ => true,
            }
        })
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
