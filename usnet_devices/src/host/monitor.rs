//! The kernel's notifications about links, addresses, routes, rules and neighbours.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_route::RouteNetlinkMessage::{DelNeighbour, DelRoute, NewNeighbour, NewRoute};
use usnet_packet::Cidr;
use usnet_packet::host::{NeighbourState, NextHop};
use usnet_sys::netlink::{NETLINK_ROUTE, Netlink, RawMessage};

use super::{neighbours, routes};

/// More changes than this at once count as [`Change::Unknown`].
const MAX_CHANGES: usize = 4096;
const RTNLGRP_NEXTHOP: u32 = 32;
/// Links are included because one that goes down loses its IPv4 routes without a notification for them.
const GROUPS: [u32; 8] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_RULE,
    libc::RTNLGRP_IPV6_NETCONF,
];

/// What a notification says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// A route to these destinations has come or gone.
    Route(Cidr),
    /// A route to these destinations has come, which adds a header such as MPLS.
    EncapsulatingRoute(Cidr),
    /// A neighbour has a new state.
    Neighbour(NextHop, NeighbourState),
    /// A link, an address, a `local` route, a rule or a tc object has changed.
    Configuration,
    /// Notifications were lost, so anything may have changed.
    Unknown,
}

impl Change {
    /// `None` for a bridge's forwarding entries and for proxy entries.
    fn of(message: &RawMessage) -> Option<Self> {
        let needs_parsing = matches!(
            message.kind(),
            libc::RTM_NEWROUTE | libc::RTM_DELROUTE | libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH
        );
        Some(match needs_parsing.then(|| message.parse()).flatten() {
            Some(NewRoute(route)) if routes::encapsulates(&route) => {
                Self::EncapsulatingRoute(routes::destinations(&route)?)
            }
            Some(NewRoute(route) | DelRoute(route))
                if route.header.table != libc::RT_TABLE_LOCAL =>
            {
                Self::Route(routes::destinations(&route)?)
            }
            Some(NewNeighbour(entry)) => {
                let (hop, state) = neighbours::parse(&entry)?;
                Self::Neighbour(hop, state)
            }
            Some(DelNeighbour(entry)) => {
                Self::Neighbour(neighbours::parse(&entry)?.0, NeighbourState::Unknown)
            }
            _ => Self::Configuration,
        })
    }
}

/// Becomes readable when the host's network configuration changes. Subscribe before reading that
/// configuration, so that no change is missed.
#[derive(Debug)]
pub struct Monitor(Netlink);

impl Monitor {
    /// Subscribes to all that can change a route lookup's answer, or a next hop.
    pub fn for_routing() -> io::Result<Self> {
        Self::with(&[
            libc::RTNLGRP_NEIGH,
            libc::RTNLGRP_IPV4_NETCONF,
            libc::RTNLGRP_IPV6_IFINFO,
            RTNLGRP_NEXTHOP,
        ])
    }

    /// Subscribes to all that can affect a takeover, which includes tc.
    pub fn for_takeovers() -> io::Result<Self> {
        Self::with(&[libc::RTNLGRP_TC])
    }

    fn with(extra_groups: &[u32]) -> io::Result<Self> {
        let groups = GROUPS.iter().chain(extra_groups);
        let mask = groups.fold(0, |mask, group| mask | 1 << (group - 1));
        Netlink::subscribe(NETLINK_ROUTE, mask).map(Self)
    }

    /// Reads all notifications.
    pub fn take(&mut self) -> Vec<Change> {
        let mut changes = Vec::new();
        let is_incomplete = self.0.drain_notifications(|message| {
            let is_full = changes.len() == MAX_CHANGES;
            if !is_full {
                changes.extend(Change::of(message));
            }
            is_full
        });
        match is_incomplete {
            true => vec![Change::Unknown],
            false => changes,
        }
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
