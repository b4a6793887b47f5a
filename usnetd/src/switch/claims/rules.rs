//! Which claims are valid, which need root, which exclude each other, and how many there may be.

use std::cmp::{Ordering, Reverse};
use std::collections::BTreeMap;
use std::net::IpAddr;

use usnet_control::{Claim, Code, Protocol, Refusal, Remote};
use usnet_packet::{Cidr, is_peer, wildcard};

use super::holder::Holder;
use super::shape::{Peers, Shape, Shapes, first_on_port, is_same_port};
use crate::switch::Link;

const MAX_CLAIMS: usize = 524_288;
const MAX_CLAIMS_PER_USER: usize = 65_536;
const MAX_SHARERS: usize = 256;
/// A group counts once for each user that has joined it.
const MAX_GROUPS: usize = 256;
const MAX_GROUPS_PER_USER: usize = 64;

/// Why an endpoint does not get a claim.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ClaimError {
    /// This link has a claim, a grant or a flow that conflicts with it.
    Conflict(Link),
    /// It is invalid, needs root, or exceeds a limit.
    Refused(Refusal),
}

impl ClaimError {
    fn refused(code: Code, claim: &Claim, why: &str) -> Self {
        Self::Refused(Refusal::new(code, format_args!("{claim}: {why}")))
    }
}

/// Checks that the claim makes sense, and that `user` may make such a claim. Root is needed where
/// the kernel would require a raw socket, and for prefixes, which make every lookup longer.
pub(super) fn check(claim: &Claim, user: u32) -> Result<(), ClaimError> {
    let invalid = |why| Err(ClaimError::refused(Code::Invalid, claim, why));
    let denied = |why| Err(ClaimError::refused(Code::Denied, claim, why));
    let ports = [claim.port, claim.remote.and_then(|remote| remote.port)];
    let is_impossible = |Remote { address, port }| {
        address.network().is_ipv4() != claim.address.is_ipv4()
            || match address.is_single() {
                true => !is_peer(address.network()),
                false => port.is_some(),
            }
    };
    if ports.contains(&Some(0)) {
        invalid("port 0 cannot be claimed")
    } else if ports != [None; 2] && !claim.protocol.has_ports() {
        invalid("that protocol has no ports")
    } else if claim.joins_group() && claim.protocol == Protocol::TCP {
        invalid("TCP has no multicast")
    } else if !(claim.address.is_unspecified() || claim.joins_group() || is_peer(claim.address)) {
        invalid("no packet from the wire is delivered to that address")
    } else if claim.remote.is_some_and(is_impossible) {
        invalid("no peer of that IP version has that address")
    } else if user == 0 {
        Ok(())
    } else if claim.port.is_none() {
        denied("only root may claim a whole protocol")
    } else if ![Protocol::TCP, Protocol::UDP].contains(&claim.protocol) {
        denied("only root may claim ports of that protocol")
    } else if claim.remote.is_some_and(|peer| !peer.address.is_single()) {
        denied("only root may narrow a claim to a prefix")
    } else {
        Ok(())
    }
}

/// Whether two [nested](nested_claims) claims exclude each other. The narrower one may take peers from
/// the wider one if it is root's or the same user's. Equal claims must both be shared. A claim with a
/// shadow socket goes before a grant for the kernel, which stays behind it. Any claim goes before a grant
/// for the relay.
pub(super) fn conflict(
    (claim, holder): (&Claim, &Holder),
    (held, rival): (&Claim, &Holder),
) -> bool {
    let covers = |wide: &Claim, narrow: &Claim, narrow_holder: &Holder| {
        wide.address == wildcard(narrow.address) && !narrow_holder.owns_address
    };
    let addresses_overlap =
        held.address == claim.address || covers(held, claim, holder) || covers(claim, held, rival);
    let may_coexist = match Shape::of(claim).peers.cmp(&Shape::of(held).peers) {
        _ if holder.has_shadow && rival.link == Link::Kernel => true,
        _ if rival.link == Link::Relay => true,
        Ordering::Less => holder.user == rival.user || holder.user == 0,
        Ordering::Greater => holder.user == rival.user || rival.user == 0,
        Ordering::Equal => holder.shares_with(rival),
    };
    let is_multicast = claim.joins_group() || held.joins_group();
    rival.link != holder.link && addresses_overlap && !may_coexist && !is_multicast
}

/// The claims on the same port whose peers include those of `claim`, or are included in them.
/// A claim on a multicast group conflicts with nothing, so for that there is no search.
pub(super) fn nested_claims<'a>(
    table: &'a BTreeMap<Claim, Vec<Holder>>,
    shapes: &Shapes,
    claim: &Claim,
) -> impl Iterator<Item = (Claim, &'a Holder)> {
    let starting_at = move |remote| {
        let first = Claim {
            remote,
            ..first_on_port(claim)
        };
        let rest = table.range(first..);
        rest.take_while(move |(held, _)| is_same_port(held, claim) && !claim.joins_group())
    };
    let peers = Shape::of(claim).peers;
    // In the table's order, a prefix is directly followed by all that it includes.
    let is_included = move |held: &Claim| match (peers, claim.remote, held.remote) {
        (Peers::Prefix(Reverse(bits)), Some(ours), Some(theirs)) => {
            Cidr::new(theirs.address.network(), bits) == ours.address
        }
        _ => peers == Peers::All || held.remote == claim.remote,
    };
    let narrower = starting_at(claim.remote).take_while(move |(held, _)| is_included(held));
    let wider_remotes = shapes.iter().filter_map(move |shape| {
        let peer = claim.remote.filter(|_| shape.peers > peers)?;
        Some(shape.peers.containing(peer.address.network(), 0))
    });
    let wider = wider_remotes.flat_map(move |remote| {
        starting_at(remote).take_while(move |(held, _)| held.remote == remote)
    });
    let all = narrower.chain(wider);
    all.flat_map(|(&held, holders)| holders.iter().map(move |holder| (held, holder)))
}

/// Adds `step` to a count, and removes the entry at zero.
pub(super) fn adjust_count<K: Ord + Copy>(counts: &mut BTreeMap<K, usize>, key: K, step: isize) {
    let count = counts.entry(key).or_default();
    *count = count.saturating_add_signed(step);
    if *count == 0 {
        counts.remove(&key);
    }
}

/// The number of claims of each user, in all and on each group.
#[derive(Debug, Default)]
pub(super) struct Quota {
    by_user: BTreeMap<u32, usize>,
    pub(super) by_group: BTreeMap<(IpAddr, u32), usize>,
}

impl Quota {
    pub(super) fn adjust(&mut self, claim: &Claim, user: u32, step: isize) {
        adjust_count(&mut self.by_user, user, step);
        if claim.joins_group() {
            adjust_count(&mut self.by_group, (claim.address, user), step);
        }
    }

    /// Checks that one more claim fits, if there are `total` already. Root has no per-user limits.
    pub(super) fn check(
        &self,
        claim: &Claim,
        user: u32,
        total: usize,
        sharers: usize,
    ) -> Result<(), ClaimError> {
        let own_claims = self.by_user.get(&user).copied().unwrap_or(0);
        let own_groups = || self.by_group.keys().filter(|key| key.1 == user).count();
        let is_new_group =
            claim.joins_group() && !self.by_group.contains_key(&(claim.address, user));
        let why = if total >= MAX_CLAIMS || (user != 0 && own_claims >= MAX_CLAIMS_PER_USER) {
            format!("at most {MAX_CLAIMS_PER_USER} claims for a user and {MAX_CLAIMS} in all")
        } else if sharers >= MAX_SHARERS {
            format!("at most {MAX_SHARERS} endpoints share a claim")
        } else if is_new_group
            && (self.by_group.len() >= MAX_GROUPS
                || (user != 0 && own_groups() >= MAX_GROUPS_PER_USER))
        {
            format!("at most {MAX_GROUPS_PER_USER} groups for a user and {MAX_GROUPS} in all")
        } else {
            return Ok(());
        };
        Err(ClaimError::refused(Code::Limit, claim, &why))
    }
}
