//! The ports that the operator has given to the kernel or to endpoints on one interface.

use std::collections::BTreeSet;

use usnet_control::Claim;

use super::holder::Holder;
use super::shape::{Shape, first_on_port};
use crate::permits::Origin;
use crate::port_map::{PortMap, PortRange};
use crate::switch::Link;

/// Who gets a range of ports, and by which rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    /// Its `user` is always 0: a grant has the rights of root's claims.
    pub holder: Holder,
    /// Where the rule comes from.
    pub origin: Origin,
    /// The rule's number, which keeps the adjacent ranges of two rules from being merged.
    rule: usize,
}

impl Grant {
    /// A grant to `link` by the rule with this number.
    pub fn new(link: Link, origin: Origin, rule: usize) -> Self {
        let holder = Holder {
            link,
            user: 0,
            share_key: None,
            owns_address: false,
            has_shadow: false,
            keeps_port: false,
        };
        Self {
            holder,
            origin,
            rule,
        }
    }
}

/// All of an interface's grants. The control thread builds them, and the workers share them.
#[derive(Debug, Default)]
pub struct Grants {
    pub(super) ports: PortMap<Grant>,
    /// The grants in `ports`, sorted for listings.
    pub(super) sorted: Vec<(PortRange, Grant)>,
    pub(super) shapes: BTreeSet<Shape>,
    /// The ports that have a grant for certain peers only, keyed by [`first_on_port`].
    peer_specific: PortMap<()>,
    links: BTreeSet<Link>,
}

impl From<PortMap<Grant>> for Grants {
    fn from(ports: PortMap<Grant>) -> Self {
        let mut grants = Self::default();
        for (range, &grant) in ports.iter() {
            grants.sorted.push((range, grant));
            grants.shapes.insert(Shape::of(&range.first));
            grants.links.insert(grant.holder.link);
            if range.first.remote.is_some() {
                let first = first_on_port(&range.first);
                let ports = PortRange { first, ..range };
                grants.peer_specific.insert(ports, ());
            }
        }
        grants.sorted.sort_unstable_by_key(|&(range, _)| range);
        Self { ports, ..grants }
    }
}

impl Grants {
    pub(super) fn list_after(&self, after: Option<Claim>) -> &[(PortRange, Grant)] {
        let skipped = (self.sorted).partition_point(|(range, _)| Some(range.first) <= after);
        &self.sorted[skipped..]
    }

    /// Whether the claim's port has a grant for certain peers only.
    pub(super) fn has_peer_specific(&self, claim: &Claim) -> bool {
        self.peer_specific.get(first_on_port(claim)).is_some()
    }

    /// The grants of all other links, or `None` if `link` has none to remove.
    pub(super) fn without(&self, link: Link) -> Option<Self> {
        self.links.contains(&link).then(|| {
            let mut ports = self.ports.clone();
            self.of(link).for_each(|range| ports.remove(range));
            ports.into()
        })
    }

    pub(super) fn of(&self, link: Link) -> impl Iterator<Item = PortRange> {
        let all = self.sorted.iter();
        all.filter_map(move |(range, grant)| (grant.holder.link == link).then_some(*range))
    }

    /// The grants on the claim's port that cover all of its peers. A grant for fewer peers
    /// conflicts with no claim, since root may narrow any claim.
    pub(super) fn covering(&self, claim: &Claim) -> impl Iterator<Item = (Claim, &Holder)> {
        let own = Shape::of(claim);
        let wider = self.shapes.iter().filter(move |shape| {
            (shape.scope, shape.ipv4) == (own.scope, own.ipv4) && shape.peers >= own.peers
        });
        wider.filter_map(|shape| {
            let wider = shape.widen(claim);
            Some((wider, &self.ports.get(wider)?.1.holder))
        })
    }

    /// Whether traffic that these grants let through to the kernel may not get there under `other`.
    pub(super) fn has_kernel_port_missing_from(&self, other: &Self) -> bool {
        // A new rule for the relay can be more specific than one for the kernel.
        let is_new =
            |range: PortRange| self.sorted.binary_search_by_key(&range, |it| it.0).is_err();
        if self.links.contains(&Link::Kernel) && other.of(Link::Relay).any(is_new) {
            return true;
        }
        let mut missing = PortMap::default();
        (self.of(Link::Kernel)).for_each(|range| missing.insert(range, ()));
        other
            .of(Link::Kernel)
            .for_each(|range| missing.remove(range));
        missing.iter().next().is_some()
    }
}
