//! Who has which port on one interface. The tables are ordered, so no peer can aim at a hash.

mod granting;
mod recent;
mod shape;

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::IpAddr;
use std::ops::Bound;

use usnet_devices::control::Claim;
use usnet_devices::packet::Tuple;

use super::Link;
pub use granting::Denied;
pub(super) use shape::Scope;
use shape::Shape;

/// Who has a claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holder {
    /// An endpoint, or the kernel.
    pub link: Link,
    /// The user that the kernel vouched for when it attached; root for what the operator set up.
    pub user: u32,
    /// If others may have the claim too, the number that decides which flows are this one's.
    pub(super) share: Option<u32>,
    /// Whether the address is the holder's own. Otherwise the claim counts only while the host has it.
    pub(super) own_address: bool,
    /// It holds the claim for as long as it has one of these.
    pub(super) titles: Titles,
}

impl Holder {
    /// Whether its claim is on a port that there is only one of on the host.
    pub(super) fn is_on_the_hosts_port(&self, claim: &Claim) -> bool {
        !self.own_address && !claim.joins_group() && claim.port.is_some()
    }
}

/// Why a link has a claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Title {
    /// It has asked for it.
    Asked,
    /// The operator has set it aside.
    Granted,
}

/// Whether it has each [`Title`].
pub(super) type Titles = [bool; 2];

impl Title {
    pub(super) fn alone(self) -> Titles {
        [self == Self::Asked, self == Self::Granted]
    }
}

/// The claim that covers a tuple.
#[derive(Clone, Copy)]
pub(super) struct Found<'a> {
    pub(super) holders: &'a [Holder],
    pub(super) scope: Scope,
}

impl Found<'_> {
    /// The holder with the highest hash. So one that comes or goes moves no flow between the others,
    /// and since the hash has no key, the next daemon picks the same. A peer can aim at a holder.
    #[inline]
    pub(super) fn pick(&self, tuple: &Tuple) -> Holder {
        let weight = |holder: &&Holder| {
            BuildHasherDefault::<DefaultHasher>::default().hash_one((holder.share, tuple))
        };
        match self.holders {
            [only] => *only,
            several => *several.iter().max_by_key(weight).unwrap_or(&several[0]),
        }
    }

    #[inline]
    pub(super) fn held_by(&self, link: Link) -> Option<Holder> {
        self.holders.iter().find(|held| held.link == link).copied()
    }
}

/// The claims on one interface.
#[derive(Debug, Default)]
pub struct Claims {
    /// No list is empty.
    table: BTreeMap<Claim, Vec<Holder>>,
    /// In order, each with the number of holdings that have it.
    shapes: Vec<(Shape, usize)>,
    by_link: BTreeMap<Link, BTreeSet<Claim>>,
    by_user: BTreeMap<u32, usize>,
    own_addresses: BTreeMap<(IpAddr, Link), usize>,
    groups: BTreeMap<(IpAddr, u32), usize>,
    recent: recent::Recent,
}

/// Counts one more or one fewer, and keeps no zero.
fn tally<K: Ord + Copy>(counts: &mut BTreeMap<K, usize>, key: K, step: isize) {
    let count = counts.entry(key).or_default();
    *count = count.saturating_add_signed(step);
    if *count == 0 {
        counts.remove(&key);
    }
}

impl Claims {
    fn insert(&mut self, claim: Claim, holder: Holder) {
        let holders = self.table.entry(claim).or_default();
        holders.reserve_exact(1);
        holders.push(holder);
        self.by_link.entry(holder.link).or_default().insert(claim);
        self.account(&claim, holder, 1);
    }

    fn account(&mut self, claim: &Claim, holder: Holder, step: isize) {
        self.recent.forget();
        let shape = Shape::of(claim);
        match self
            .shapes
            .binary_search_by_key(&shape, |&(known, _)| known)
        {
            Ok(place) if self.shapes[place].1 == 1 && step < 0 => drop(self.shapes.remove(place)),
            Ok(place) => self.shapes[place].1 = self.shapes[place].1.saturating_add_signed(step),
            Err(place) => self.shapes.insert(place, (shape, 1)),
        }
        tally(&mut self.by_user, holder.user, step);
        if holder.own_address {
            tally(&mut self.own_addresses, (claim.address, holder.link), step);
        }
        if claim.joins_group() {
            tally(&mut self.groups, (claim.address, holder.user), step);
        }
    }

    fn holding(&mut self, claim: &Claim, link: Link) -> Option<&mut Holder> {
        let holders = self.table.get_mut(claim)?;
        holders.iter_mut().find(|held| held.link == link)
    }

    /// Takes a title away, if the link had it. The claim ends with the last.
    pub(super) fn give_up(&mut self, claim: &Claim, link: Link, title: Title) -> Option<Holder> {
        let holder = self.holding(claim, link)?;
        std::mem::take(&mut holder.titles[title as usize]).then_some(())?;
        match holder.titles {
            [false, false] => self.remove(claim, link),
            _ => Some(*holder),
        }
    }

    fn remove(&mut self, claim: &Claim, link: Link) -> Option<Holder> {
        let holders = self.table.get_mut(claim)?;
        let holder = holders.extract_if(.., |held| held.link == link).next()?;
        if holders.is_empty() {
            self.table.remove(claim);
        }
        self.by_link.get_mut(&link).map(|own| own.remove(claim));
        self.account(claim, holder, -1);
        Some(holder)
    }

    pub(super) fn remove_all(&mut self, link: Link) {
        for claim in self.by_link.remove(&link).unwrap_or_default() {
            self.remove(&claim, link);
        }
    }

    /// The claims that cover `tuple`, the most specific first. Wildcards cover the addresses that
    /// are `the_hosts`, and not what the kernel routes.
    #[inline]
    pub(super) fn covering(
        &self,
        tuple: &Tuple,
        the_hosts: bool,
    ) -> impl Iterator<Item = Found<'_>> {
        self.shapes.iter().filter_map(move |&(shape, _)| {
            if shape.ipv4 != tuple.local.is_ipv4() || (shape.wildcard && !the_hosts) {
                return None;
            }
            let holders = self.table.get(&shape.around(tuple))?;
            let scope = shape.scope;
            (the_hosts || holders[0].own_address).then_some(Found { holders, scope })
        })
    }

    /// The links that have asked for a packet to a group, some more than once.
    pub(super) fn members(&self, tuple: &Tuple) -> impl Iterator<Item = Link> {
        let mut taken = false;
        let wanted = self.covering(tuple, true).filter(move |found| {
            taken |= found.scope != Scope::Rest;
            found.scope != Scope::Rest || !taken
        });
        wanted.flat_map(|found| found.holders.iter().map(|holder| holder.link))
    }

    /// The claim that was `found` for `tuple`.
    pub(super) fn claim_of(&self, tuple: &Tuple, found: Found<'_>) -> Option<Claim> {
        let mut candidates = self.shapes.iter().map(|(shape, _)| shape.around(tuple));
        let is_it = |holders: &Vec<Holder>| std::ptr::eq(&holders[..], found.holders);
        candidates.find(|claim| self.table.get(claim).is_some_and(is_it))
    }

    /// Whether one of the first few claims of `link` on the port covers the address.
    pub(super) fn has_port(&self, link: Link, claim: &Claim, the_hosts: bool) -> bool {
        let first = Claim {
            remote: None,
            address: std::net::Ipv4Addr::UNSPECIFIED.into(),
            ..*claim
        };
        let own = self.by_link.get(&link).into_iter();
        own.flat_map(|own| own.range(first..).take(8)).any(|held| {
            (held.protocol, held.port) == (claim.protocol, claim.port)
                && (held.address == claim.address
                    || (the_hosts && held.address == shape::wildcard(claim.address)))
        })
    }

    /// The links that have claimed `address` as their own.
    pub(super) fn owners(&self, address: IpAddr) -> impl Iterator<Item = Link> {
        self.own_addresses
            .range((address, Link::Nic)..)
            .map_while(move |(&(owned, link), _)| (owned == address).then_some(link))
    }

    /// The addresses that `link` has claimed as its own.
    pub(super) fn addresses_of(&self, link: Link) -> impl Iterator<Item = IpAddr> {
        self.own_addresses
            .keys()
            .filter_map(move |&(address, owner)| (owner == link).then_some(address))
    }

    /// The ports that `link` has claimed, some more than once.
    pub(super) fn ports_of(&self, link: Link) -> impl Iterator<Item = u16> {
        let claims = self.by_link.get(&link).into_iter().flatten();
        claims.filter_map(|claim| claim.port)
    }

    /// The multicast groups that endpoints have joined, some more than once.
    pub fn groups(&self) -> impl Iterator<Item = IpAddr> {
        self.groups.keys().map(|&(group, _)| group)
    }

    /// The claims in order, from the one after `after`.
    pub fn after(&self, after: Option<Claim>) -> impl Iterator<Item = (Claim, &[Holder])> {
        let start = after.map_or(Bound::Unbounded, Bound::Excluded);
        self.table
            .range((start, Bound::Unbounded))
            .map(|(claim, holders)| (*claim, &holders[..]))
    }

    /// How many claims one link has.
    pub fn count_of(&self, link: Link) -> usize {
        self.by_link.get(&link).map_or(0, BTreeSet::len)
    }

    /// How many claims there are.
    pub fn count(&self) -> usize {
        self.table.len()
    }
}
