//! What the switch knows about one endpoint.

use std::net::IpAddr;

use usnet_packet::{Cidr, Reassembly};

use super::InterfaceId;

/// The room for an endpoint's fragments, which no other's can take.
const FRAGMENT_ROOM: usize = 256 << 10;

/// The kernel's id for a group that it cannot name.
const NO_GROUP: u32 = 65_534;

/// Whose an endpoint is, and what it may do beyond sending from its claims on the host's addresses.
#[derive(Clone, Debug)]
pub struct Rights {
    /// The user that the kernel vouched for. Root may have any addresses of its own.
    pub user: u32,
    /// Its group, for the host's output rules.
    pub group: u32,
    /// Its process, or 0.
    pub process: u32,
    /// It may send from ports that nobody has, and gets the answers.
    pub learns_flows: bool,
    /// The IP addresses that the operator lets it have.
    pub addresses: Vec<Cidr>,
}

impl Rights {
    /// No more than any endpoint of this user has.
    pub fn of(user: u32) -> Self {
        Self {
            user,
            group: NO_GROUP,
            process: 0,
            learns_flows: false,
            addresses: Vec::new(),
        }
    }

    /// Whether it may have an address that is not the host's.
    pub fn may_own(&self, address: IpAddr) -> bool {
        self.user == 0 || self.addresses.iter().any(|range| range.contains(&address))
    }
}

#[derive(Debug)]
pub(super) struct Endpoint {
    pub(super) interface: InterfaceId,
    pub(super) rights: Rights,
    pub(super) fragments: Reassembly,
}

impl Endpoint {
    pub(super) fn new(interface: InterfaceId, rights: Rights) -> Self {
        Self {
            interface,
            rights,
            fragments: Reassembly::new(FRAGMENT_ROOM),
        }
    }
}
