//! Whether a claim is granted: its sense, the claimant's rights, its rivals and the limits.

use std::cmp::Reverse;
use std::net::Ipv4Addr;

use usnet_control::{Claim, Code, Protocol, Refusal, Remote};
use usnet_packet::{Cidr, is_peer};

use super::shape::{Peers, Shape, wildcard};
use super::{Claims, Grants, Holder, Link};

/// The most claims on one interface, and of one user other than root.
const MAX_CLAIMS: usize = 524_288;
const MAX_CLAIMS_EACH: usize = 65_536;
/// The most endpoints that have one claim together.
const MAX_SHARERS: usize = 64;
/// The most multicast groups on one interface, counted for each user, and of one user.
const MAX_GROUPS: usize = 256;
const MAX_GROUPS_EACH: usize = 64;

/// Why a claim was not granted.
#[derive(Debug, PartialEq, Eq)]
pub enum ClaimError {
    /// This link has a claim that overlaps it.
    Conflict(Link),
    /// Anything else.
    Refused(Refusal),
}

fn nonsense(claim: &Claim) -> Option<&'static str> {
    let ports = [claim.port, claim.remote.and_then(|remote| remote.port)];
    let impossible = |Remote { address, port }| {
        address.network().is_ipv4() != claim.address.is_ipv4()
            || match address.is_single() {
                true => !is_peer(address.network()),
                false => port.is_some(),
            }
    };
    Some(if ports.contains(&Some(0)) {
        "port 0 cannot be claimed"
    } else if ports != [None; 2] && !claim.protocol.has_ports() {
        "that protocol has no ports"
    } else if claim.joins_group() && claim.protocol == Protocol::TCP {
        "TCP has no groups"
    } else if !(claim.address.is_unspecified() || claim.joins_group() || is_peer(claim.address)) {
        "no packet from the wire is delivered to that address"
    } else if claim.remote.is_some_and(impossible) {
        "no peer of that IP version has that address"
    } else {
        return None;
    })
}

/// What the kernel would take a raw socket for, or what makes every look-up longer.
fn for_root(claim: &Claim) -> Option<&'static str> {
    Some(if claim.port.is_none() {
        "only root may claim a whole protocol"
    } else if ![Protocol::TCP, Protocol::UDP].contains(&claim.protocol) {
        "only root may claim ports of that protocol"
    } else if claim.remote.is_some_and(|peer| !peer.address.is_single()) {
        "only root may narrow a claim to a prefix"
    } else {
        return None;
    })
}

/// Whether two claims on one port, of which the peers of one include the other's, exclude each other.
/// A narrower one may lie within a wider one if it is the same user's, or root's.
fn clash((claim, holder): (&Claim, &Holder), (held, rival): (&Claim, &Holder)) -> bool {
    let covers = |any: &Claim, one: &Claim, its: &Holder| {
        any.address == wildcard(one.address) && !its.own_address
    };
    let overlap =
        held.address == claim.address || covers(held, claim, holder) || covers(claim, held, rival);
    let same_user = holder.user == rival.user;
    let allowed = match Shape::of(claim).peers.cmp(&Shape::of(held).peers) {
        std::cmp::Ordering::Less => same_user || holder.user == 0,
        std::cmp::Ordering::Greater => same_user || rival.user == 0,
        std::cmp::Ordering::Equal => same_user && holder.share.and(rival.share).is_some(),
    };
    rival.link != holder.link && overlap && !allowed && !held.joins_group()
}

impl Claims {
    /// Enters a claim, unless the link has it already.
    pub(in crate::switch) fn add(
        &mut self,
        claim: Claim,
        mut holder: Holder,
    ) -> Result<(), ClaimError> {
        let refuse = |code, why: &str| {
            Err(ClaimError::Refused(Refusal::new(
                code,
                format_args!("{claim}: {why}"),
            )))
        };
        if let Some(why) = nonsense(&claim) {
            return refuse(Code::Invalid, why);
        }
        if let Some(why) = for_root(&claim).filter(|_| holder.user != 0) {
            return refuse(Code::Denied, why);
        }
        let others = self.table.get(&claim).map_or(&[][..], Vec::as_slice);
        if others.iter().any(|held| held.link == holder.link) {
            return Ok(());
        }
        if let Some(rival) = self.rival(&claim, &holder, false) {
            return Err(ClaimError::Conflict(rival));
        }
        if let Some(why) = self.limit(&claim, holder.user, others.len()) {
            return refuse(Code::Limit, &why);
        }
        // Endpoints of one process come with one number. No process has one this high.
        while holder.share.is_some() && others.iter().any(|other| other.share == holder.share) {
            holder.share = holder.share.map(|share| share.wrapping_add(1 << 24));
        }
        self.insert(claim, holder);
        Ok(())
    }

    fn limit(&self, claim: &Claim, user: u32, others: usize) -> Option<String> {
        let own = self.by_user.get(&user).copied().unwrap_or(0);
        let own_groups = || self.groups.keys().filter(|key| key.1 == user).count();
        let new_group = claim.joins_group() && !self.groups.contains_key(&(claim.address, user));
        Some(
            if self.table.len() >= MAX_CLAIMS || (user != 0 && own >= MAX_CLAIMS_EACH) {
                format!("at most {MAX_CLAIMS_EACH} claims for a user and {MAX_CLAIMS} in all")
            } else if others >= MAX_SHARERS {
                format!("at most {MAX_SHARERS} endpoints share a claim")
            } else if new_group
                && (self.groups.len() >= MAX_GROUPS
                    || (user != 0 && own_groups() >= MAX_GROUPS_EACH))
            {
                format!("at most {MAX_GROUPS_EACH} groups for a user and {MAX_GROUPS} in all")
            } else {
                return None;
            },
        )
    }

    /// A claim that stands in the way of one of `grants`, and its holder.
    pub fn conflict_with(&self, grants: &Grants) -> Option<(Claim, Link)> {
        let claims = self.table.iter().filter(|(claim, _)| !claim.joins_group());
        let mut holdings = claims.flat_map(|(claim, all)| all.iter().map(move |it| (claim, it)));
        let clashes = |&(claim, holder): &(&Claim, &Holder)| {
            (grants.around(claim)).any(|(held, rival)| clash((claim, holder), (&held, rival)))
        };
        let (claim, holder) = holdings.find(clashes)?;
        Some((*claim, holder.link))
    }

    /// Another link whose claim or grant on the same port stands in the way. With `foreign`, only another
    /// user's does.
    pub(in crate::switch) fn rival(
        &self,
        claim: &Claim,
        holder: &Holder,
        foreign: bool,
    ) -> Option<Link> {
        if claim.joins_group() {
            return None;
        }
        let from = |remote| {
            let first = Claim {
                remote,
                address: Ipv4Addr::UNSPECIFIED.into(),
                ..*claim
            };
            self.table
                .range(first..)
                .take_while(|(held, _)| (held.protocol, held.port) == (claim.protocol, claim.port))
        };
        let ours = Shape::of(claim).peers;
        // In the table's order, all that a prefix includes follows it.
        let included = |held: &Claim| match (ours, claim.remote, held.remote) {
            (Peers::Prefix(Reverse(bits)), Some(ours), Some(theirs)) => {
                Cidr::new(theirs.address.network(), bits) == ours.address
            }
            _ => ours == Peers::All || held.remote == claim.remote,
        };
        let within = from(claim.remote).take_while(|(held, _)| included(held));
        let wider = self.shapes.iter().filter_map(|(shape, _)| {
            let peer = claim.remote.filter(|_| shape.peers > ours)?;
            Some(shape.peers.around(peer.address.network(), 0))
        });
        let around = wider
            .flat_map(|remote| from(remote).take_while(move |(held, _)| held.remote == remote));
        let claimed = within.chain(around);
        let claimed = claimed.flat_map(|(&held, all)| all.iter().map(move |rival| (held, rival)));
        let (_, rival) = claimed
            .chain(self.grants.around(claim))
            .find(|(held, rival)| {
                !(foreign && rival.user == holder.user) && clash((claim, holder), (held, rival))
            })?;
        Some(rival.link)
    }
}
