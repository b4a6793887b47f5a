//! The ports that the operator has given to links on one interface.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use usnet_control::Claim;

use super::shape::Shape;
use super::{Holder, Link};
use crate::permits::Origin;
use crate::port_map::{PortMap, PortRange};

/// Who gets a range of ports, and by which rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    /// It has root's rights.
    pub holder: Holder,
    /// Where the rule comes from.
    pub origin: Origin,
    /// The rule's number, so that listings show neighbouring rules apart.
    rule: usize,
}

impl Grant {
    /// A grant to `link` by the rule with this number.
    pub fn new(link: Link, origin: Origin, rule: usize) -> Self {
        let holder = Holder {
            link,
            user: 0,
            share: None,
            own_address: false,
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
    /// The same, in the order of a listing.
    pub(super) listed: Vec<(PortRange, Grant)>,
    pub(super) shapes: BTreeSet<Shape>,
    /// The ports that have a grant for some peers only, whoever those are.
    narrowed: PortMap<()>,
    links: BTreeSet<Link>,
}

impl From<PortMap<Grant>> for Grants {
    fn from(ports: PortMap<Grant>) -> Self {
        let mut listed = Vec::from_iter(ports.iter().map(|(range, &grant)| (range, grant)));
        listed.sort_unstable_by_key(|&(range, _)| range);
        let mut narrowed = PortMap::default();
        for &(range, _) in listed.iter().filter(|it| it.0.first.remote.is_some()) {
            let first = for_any_peer(range.first);
            narrowed.insert(PortRange { first, ..range }, ());
        }
        Self {
            narrowed,
            shapes: (listed.iter().map(|(range, _)| Shape::of(&range.first))).collect(),
            links: listed.iter().map(|(_, grant)| grant.holder.link).collect(),
            ports,
            listed,
        }
    }
}

fn for_any_peer(claim: Claim) -> Claim {
    Claim {
        remote: None,
        address: Ipv4Addr::UNSPECIFIED.into(),
        ..claim
    }
}

impl Grants {
    /// Whether the claim's port has a grant for some peers only.
    pub(super) fn narrows(&self, claim: Claim) -> bool {
        self.narrowed.get(for_any_peer(claim)).is_some()
    }

    /// The others' grants, if `link` has any.
    pub(super) fn without(&self, link: Link) -> Option<Self> {
        self.links.contains(&link).then(|| {
            let mut ports = self.ports.clone();
            self.of(link).for_each(|range| ports.remove(range));
            ports.into()
        })
    }

    pub(super) fn of(&self, link: Link) -> impl Iterator<Item = PortRange> {
        let all = self.listed.iter();
        all.filter_map(move |(range, grant)| (grant.holder.link == link).then_some(*range))
    }

    /// The grants on the claim's port that are for all of its peers. A grant for fewer peers is in
    /// no claim's way, since root may narrow any claim.
    pub(super) fn around(&self, claim: &Claim) -> impl Iterator<Item = (Claim, &Holder)> {
        let own = Shape::of(claim);
        let wider = self.shapes.iter().filter(move |shape| {
            (shape.scope, shape.ipv4) == (own.scope, own.ipv4) && shape.peers >= own.peers
        });
        wider.filter_map(|shape| {
            let wider = shape.widen(claim);
            Some((wider, &self.ports.get(wider)?.1.holder))
        })
    }

    /// Whether the kernel has a port here that it does not have in `next`.
    pub(super) fn closes_kernel_port(&self, next: &Self) -> bool {
        let mut lost = PortMap::default();
        self.of(Link::Host).for_each(|range| lost.insert(range, ()));
        next.of(Link::Host).for_each(|range| lost.remove(range));
        lost.iter().next().is_some()
    }
}
