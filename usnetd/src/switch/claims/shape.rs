//! A claim's shape: which of its fields are wildcards. As in tuple space search, a lookup tries
//! each shape that is in use, most specific first, with one exact match each.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr};

use usnet_control::{Claim, Protocol, Remote};
use usnet_packet::{Cidr, Tuple, wildcard};

/// How much of an address's traffic a claim takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Scope {
    Port,
    Protocol,
    /// All protocols.
    Any,
}

/// Which peers a claim is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Peers {
    /// One address and port.
    Socket,
    /// A prefix of this length.
    Prefix(Reverse<u8>),
    All,
}

/// Ordered with the most specific first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Shape {
    pub(crate) scope: Scope,
    pub(super) peers: Peers,
    /// Whether the local address is `0.0.0.0` or `::`.
    pub(super) wildcard: bool,
    pub(super) ipv4: bool,
}

impl Shape {
    pub(super) fn of(claim: &Claim) -> Self {
        Self {
            scope: match (claim.port, claim.protocol) {
                (Some(_), _) => Scope::Port,
                (None, Protocol::ANY) => Scope::Any,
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
    pub(super) fn claim_for(self, tuple: &Tuple) -> Claim {
        Claim {
            protocol: match self.scope {
                Scope::Any => Protocol::ANY,
                _ => Protocol(tuple.protocol),
            },
            port: (self.scope == Scope::Port).then_some(tuple.local_port),
            remote: self.peers.containing(tuple.remote, tuple.remote_port),
            address: self.address_for(tuple.local),
        }
    }

    /// `claim` with this shape's address and peers, which must not be narrower than its own.
    pub(super) fn widen(self, claim: &Claim) -> Claim {
        let widen =
            |peer: Remote| (self.peers).containing(peer.address.network(), peer.port.unwrap_or(0));
        Claim {
            remote: claim.remote.and_then(widen),
            address: self.address_for(claim.address),
            ..*claim
        }
    }

    #[inline]
    fn address_for(self, local: IpAddr) -> IpAddr {
        match self.wildcard {
            true => wildcard(local),
            false => local,
        }
    }
}

impl Peers {
    /// The set of peers of this size that contains the given one. `None` stands for all peers.
    #[inline]
    pub(super) fn containing(self, address: IpAddr, port: u16) -> Option<Remote> {
        let (address, port) = match self {
            Self::Socket => (address.into(), Some(port)),
            Self::Prefix(Reverse(bits)) => (Cidr::new(address, bits), None),
            Self::All => return None,
        };
        Some(Remote { address, port })
    }
}

/// The shapes that are in use, sorted, each with a reference count.
#[derive(Debug, Default)]
pub(super) struct Shapes(Vec<(Shape, usize)>);

impl Shapes {
    #[inline]
    pub(super) fn iter(&self) -> impl Iterator<Item = Shape> {
        self.0.iter().map(|&(shape, _)| shape)
    }

    /// Adds `step`, which is 1 or -1, to a shape's reference count.
    pub(super) fn adjust(&mut self, shape: Shape, step: isize) {
        match self.0.binary_search_by_key(&shape, |&(known, _)| known) {
            Ok(index) if self.0[index].1 == 1 && step < 0 => drop(self.0.remove(index)),
            Ok(index) => self.0[index].1 = self.0[index].1.saturating_add_signed(step),
            Err(index) => self.0.insert(index, (shape, 1)),
        }
    }
}

/// The claim that sorts before all others with the same protocol and port.
pub(super) fn first_on_port(claim: &Claim) -> Claim {
    Claim {
        remote: None,
        address: Ipv4Addr::UNSPECIFIED.into(),
        ..*claim
    }
}

pub(super) fn is_same_port(a: &Claim, b: &Claim) -> bool {
    (a.protocol, a.port) == (b.protocol, b.port)
}
