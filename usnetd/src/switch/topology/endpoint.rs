//! An attached endpoint, and what it is allowed to do.

use std::net::IpAddr;

use usnet_packet::Cidr;

use crate::switch::InterfaceId;

/// Linux's `overflowgid`, which stands for an unknown group.
const NO_GROUP: u32 = 65_534;

#[derive(Debug)]
pub(crate) struct Endpoint {
    pub(crate) interface: InterfaceId,
    pub(crate) rights: Rights,
}

/// Whose an endpoint is, and what it may do besides claiming ports on the host's addresses.
#[derive(Clone, Debug)]
pub struct Rights {
    /// The uid, as the kernel reported it. Root may use any IP or MAC address that is free.
    pub user: u32,
    /// The gid, for the host's output rules.
    pub group: u32,
    /// The pid, or 0.
    pub process: u32,
    /// Whether it may send from unclaimed ports. That starts a flow, as it does for the kernel.
    pub learns_flows: bool,
    /// The IP addresses that the operator lets it use as its own.
    pub addresses: Vec<Cidr>,
}

impl Rights {
    /// The rights that every endpoint of this user has.
    pub fn of(user: u32) -> Self {
        Self {
            user,
            group: NO_GROUP,
            process: 0,
            learns_flows: false,
            addresses: Vec::new(),
        }
    }

    /// Whether the endpoint may use an address that is not the host's.
    pub fn may_own(&self, address: IpAddr) -> bool {
        self.user == 0 || self.addresses.iter().any(|range| range.contains(&address))
    }
}
