//! The holders of a claim, and which of them gets a flow when they share it.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use usnet_control::Claim;
use usnet_packet::Tuple;

use super::shape::{Scope, Shape};
use crate::switch::Link;

/// The terms on which an endpoint makes a claim.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    /// Whether the same user's other endpoints may have the claim too, as with `SO_REUSEPORT`.
    pub shared: bool,
    /// Whether the endpoint has shown a kernel socket on the port. The kernel has then let it have
    /// the port, so the claim goes before a grant for the kernel.
    pub has_shadow: bool,
    /// Whether that socket outlives the endpoint, so that connections wait for the next one.
    pub keeps_port: bool,
}

/// Who has a claim or a grant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holder {
    /// An endpoint, the kernel or the relay.
    pub link: Link,
    /// The endpoint's uid, or root for a grant.
    pub user: u32,
    /// Set if the claim is shared, as with `SO_REUSEPORT`. [`Match::pick`] hashes it.
    pub(crate) share_key: Option<u32>,
    /// Whether the address is the holder's own. If not, the claim applies only while the host has it.
    pub(crate) owns_address: bool,
    /// These two are as in [`Terms`].
    pub(crate) has_shadow: bool,
    pub(crate) keeps_port: bool,
}

impl Holder {
    pub(crate) fn is_shared(&self) -> bool {
        self.share_key.is_some()
    }

    pub(crate) fn shares_with(&self, other: &Self) -> bool {
        self.user == other.user && self.is_shared() && other.is_shared()
    }

    /// Whether the claim is for a port on the host's addresses, which all interfaces share.
    pub(crate) fn takes_host_port(&self, claim: &Claim) -> bool {
        !self.owns_address && !claim.joins_group() && claim.port.is_some()
    }

    /// The key starts as the pid, so endpoints of one process collide. Adding 2²⁴ gives no other pid.
    pub(super) fn make_share_key_unique(&mut self, others: &[Self]) {
        while self.is_shared() && others.iter().any(|other| other.share_key == self.share_key) {
            self.share_key = self.share_key.map(|key| key.wrapping_add(1 << 24));
        }
    }
}

/// A claim that covers a tuple. It has at least one holder.
#[derive(Clone, Copy)]
pub(crate) struct Match<'a> {
    pub(crate) holders: &'a [Holder],
    pub(crate) shape: Shape,
}

impl Match<'_> {
    /// The holder that gets a new flow, by rendezvous hashing: a holder that joins or leaves moves no
    /// flow between the others. The hash has no secret, so that the next daemon picks the same holder. A
    /// peer can therefore steer its flows to one holder.
    #[inline]
    pub(crate) fn pick(self, tuple: &Tuple) -> Holder {
        match self.holders {
            [only] => *only,
            several => self.pick_among(tuple, |_| true).unwrap_or(several[0]),
        }
    }

    /// As [`Self::pick`], among the holders that `is_eligible`.
    pub(crate) fn pick_among(
        self,
        tuple: &Tuple,
        is_eligible: impl Fn(Link) -> bool,
    ) -> Option<Holder> {
        let weight = |holder: &&Holder| {
            BuildHasherDefault::<DefaultHasher>::default().hash_one((holder.share_key, tuple))
        };
        let eligible = self.holders.iter().filter(|it| is_eligible(it.link));
        eligible.max_by_key(weight).copied()
    }

    #[inline]
    pub(crate) fn held_by(self, link: Link) -> Option<Holder> {
        self.holders.iter().find(|held| held.link == link).copied()
    }

    /// Whether it is a grant for the relay.
    #[inline]
    pub(crate) fn is_relayed(self) -> bool {
        self.holders[0].link == Link::Relay
    }

    /// Whether the claim is for this very port, and `link` is not among its holders.
    #[inline]
    pub(crate) fn excludes(self, link: Link) -> bool {
        self.shape.scope == Scope::Port && self.held_by(link).is_none()
    }
}
