//! How specific a claim is. A look-up tries each shape that some claim has, in this order.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use usnet_control::{Claim, Protocol, Remote};
use usnet_packet::{Cidr, Tuple};

/// How much a claim takes of what is sent to its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::switch) enum Scope {
    Port,
    Protocol,
    Rest,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Peers {
    Socket,
    /// With this many bits.
    Prefix(Reverse<u8>),
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Shape {
    pub(super) scope: Scope,
    pub(super) peers: Peers,
    pub(super) wildcard: bool,
    pub(super) ipv4: bool,
}

pub(super) fn wildcard(like: IpAddr) -> IpAddr {
    match like {
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    }
}

impl Shape {
    pub(super) fn of(claim: &Claim) -> Self {
        Self {
            scope: match (claim.port, claim.protocol) {
                (Some(_), _) => Scope::Port,
                (None, Protocol::ANY) => Scope::Rest,
                (None, _) => Scope::Protocol,
            },
            peers: match claim.remote {
                Some(Remote { port: Some(_), .. }) => Peers::Socket,
                Some(remote) => Peers::Prefix(Reverse(remote.address.prefix_len())),
                None => Peers::All,
            },
            wildcard: claim.address.is_unspecified(),
            ipv4: claim.address.is_ipv4(),
        }
    }

    /// The claim of this shape that covers `tuple`.
    #[inline]
    pub(super) fn around(self, tuple: &Tuple) -> Claim {
        Claim {
            protocol: match self.scope {
                Scope::Rest => Protocol::ANY,
                _ => Protocol(tuple.protocol),
            },
            port: (self.scope == Scope::Port).then_some(tuple.local_port),
            remote: self.peers.around(tuple.remote, tuple.remote_port),
            address: match self.wildcard {
                true => wildcard(tuple.local),
                false => tuple.local,
            },
        }
    }

    /// `claim` with this shape's address and peers, which must not be narrower than its own.
    pub(super) fn widen(self, claim: &Claim) -> Claim {
        let peers =
            |peer: Remote| (self.peers).around(peer.address.network(), peer.port.unwrap_or(0));
        Claim {
            remote: claim.remote.and_then(peers),
            address: match self.wildcard {
                true => wildcard(claim.address),
                false => claim.address,
            },
            ..*claim
        }
    }
}

impl Peers {
    #[inline]
    pub(super) fn around(self, address: IpAddr, port: u16) -> Option<Remote> {
        let (address, port) = match self {
            Self::Socket => (address.into(), Some(port)),
            Self::Prefix(Reverse(bits)) => (Cidr::new(address, bits), None),
            Self::All => return None,
        };
        Some(Remote { address, port })
    }
}
