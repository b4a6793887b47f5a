//! Who has which port.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::Bound;

use usnet_devices::control::{Claim, Code, Protocol, Refusal, Remote};
use usnet_devices::packet::{Tuple, is_peer};

use super::Link;

/// The most claims on one interface, and for one endpoint of a user other than root.
const MAX_CLAIMS: usize = 524_288;
const MAX_CLAIMS_EACH: usize = 32_768;

/// Who has a claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holder {
    /// An endpoint, or the kernel.
    pub link: Link,
    /// The user that the kernel vouched for when it attached; root for what the operator set up.
    pub user: u32,
}

/// Why a claim was not granted.
#[derive(Debug, PartialEq, Eq)]
pub enum Denied {
    /// This link has a claim that overlaps it.
    Held(Link),
    /// Anything else.
    Refused(Refusal),
}

/// The claims on one interface. The table is ordered, so no peer can aim at a hash.
#[derive(Debug, Default)]
pub struct Claims {
    table: BTreeMap<Claim, Holder>,
    counts: BTreeMap<Link, usize>,
    /// How many claims there are of each [`rank`], so that a look-up skips those with none.
    ranks: [usize; 6],
    /// The host's, sorted. Wildcards cover these only, and not what the kernel routes.
    addresses: Vec<IpAddr>,
}

/// How specific a claim is; the lowest wins.
fn rank(claim: &Claim) -> usize {
    3 * usize::from(claim.port.is_none())
        + claim
            .remote
            .map_or(2, |remote| remote.port.is_none().into())
}

fn wildcard(like: IpAddr) -> IpAddr {
    match like {
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    }
}

fn fault(claim: &Claim, user: u32) -> Option<&'static str> {
    let ports = [claim.port, claim.remote.and_then(|remote| remote.port)];
    Some(if ports.contains(&Some(0)) {
        "port 0 cannot be claimed"
    } else if ports != [None; 2] && !claim.protocol.has_ports() {
        "only TCP and UDP have ports"
    } else if claim.port.is_none() && user != 0 {
        "only root may claim a whole protocol"
    } else if !claim.address.is_unspecified() && !is_peer(claim.address) {
        "no packet from the wire is delivered to that address"
    } else if claim.remote.is_some_and(|remote| {
        !is_peer(remote.address) || remote.address.is_ipv4() != claim.address.is_ipv4()
    }) {
        "no peer of that IP version has that address"
    } else {
        return None;
    })
}

impl Claims {
    /// Sets the host's addresses.
    pub fn set_addresses(&mut self, addresses: &[IpAddr]) {
        self.addresses = addresses.to_vec();
        self.addresses.sort();
    }

    /// The host's addresses.
    pub fn addresses(&self) -> &[IpAddr] {
        &self.addresses
    }

    #[inline]
    pub(super) fn is_ours(&self, address: IpAddr) -> bool {
        self.addresses.binary_search(&address).is_ok()
    }

    /// Grants a claim. Asking again for one that the link has changes nothing.
    pub fn add(&mut self, claim: Claim, holder: Holder) -> Result<(), Denied> {
        let refuse = |code, why: &str| {
            Denied::Refused(Refusal {
                code,
                message: format!("{claim}: {why}"),
            })
        };
        if let Some(fault) = fault(&claim, holder.user) {
            return Err(refuse(Code::Invalid, fault));
        }
        if let Some(rival) = self.rival(&claim, holder) {
            return Err(Denied::Held(rival));
        }
        if self.table.contains_key(&claim) {
            return Ok(());
        }
        let count = self.counts.entry(holder.link).or_default();
        if (*count >= MAX_CLAIMS_EACH && holder.user != 0) || self.table.len() >= MAX_CLAIMS {
            let why =
                format!("at most {MAX_CLAIMS_EACH} claims for an endpoint and {MAX_CLAIMS} in all");
            return Err(refuse(Code::Limit, &why));
        }
        *count += 1;
        self.ranks[rank(&claim)] += 1;
        self.table.insert(claim, holder);
        Ok(())
    }

    /// Another link whose claim on the same port stands in the way. Equal claims never share it.
    /// A narrower one may lie within a wider one if it is the same user's, or root's.
    fn rival(&self, claim: &Claim, holder: Holder) -> Option<Link> {
        // Root may use an address that is not the host's, which no wildcard covers.
        let covers = |any: &Claim, one: &Claim, user| {
            any.address == wildcard(one.address) && (user != 0 || self.is_ours(one.address))
        };
        let clashes = |(held, rival): (&Claim, &Holder)| {
            let overlap = held.address == claim.address
                || covers(held, claim, holder.user)
                || covers(claim, held, rival.user);
            let inner = if rank(claim) < rank(held) {
                holder.user
            } else {
                rival.user
            };
            let allowed = held.remote != claim.remote && (rival.user == holder.user || inner == 0);
            (rival.link != holder.link && overlap && !allowed).then_some(rival.link)
        };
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
        let Some(remote) = claim.remote else {
            return from(None).find_map(clashes);
        };
        let wide = from(None).take_while(|(held, _)| held.remote.is_none());
        let for_peer = |port| from(Some(Remote { port, ..remote }));
        let is_for = |held: &Claim, port| {
            held.remote.is_some_and(|other| {
                other.address == remote.address && (remote.port.is_none() || other.port == port)
            })
        };
        let [all_ports, one_port] = [None, remote.port]
            .map(|port| for_peer(port).take_while(move |(held, _)| is_for(held, port)));
        wide.chain(all_ports).chain(one_port).find_map(clashes)
    }

    /// Ends a claim, and says whether the link had it.
    pub fn remove(&mut self, claim: &Claim, link: Link) -> bool {
        let held = self
            .table
            .get(claim)
            .is_some_and(|holder| holder.link == link);
        if held {
            self.table.remove(claim);
            self.counts.entry(link).and_modify(|count| *count -= 1);
            self.ranks[rank(claim)] -= 1;
        }
        held
    }

    pub(super) fn remove_all(&mut self, link: Link) {
        if self.counts.remove(&link).is_some() {
            self.table
                .extract_if(.., |_, holder| holder.link == link)
                .for_each(|(claim, _)| self.ranks[rank(&claim)] -= 1);
        }
    }

    /// The link with the most specific claim that covers `tuple`.
    #[inline]
    pub(super) fn holder(&self, tuple: &Tuple) -> Option<Link> {
        let (protocol, ours) = (Protocol(tuple.protocol), self.is_ours(tuple.local));
        (0..6)
            .filter(|&rank| self.ranks[rank] > 0)
            .find_map(|rank| {
                let port = (rank < 3).then_some(tuple.local_port);
                let remote = (rank % 3 < 2).then(|| Remote {
                    address: tuple.remote,
                    port: (rank % 3 == 0).then_some(tuple.remote_port),
                });
                let find = |address| {
                    self.table.get(&Claim {
                        protocol,
                        port,
                        remote,
                        address,
                    })
                };
                let holder = match ours {
                    true => find(wildcard(tuple.local)).or_else(|| find(tuple.local)),
                    false => find(tuple.local)
                        .filter(|holder| holder.user == 0 && !tuple.local.is_unspecified()),
                };
                holder.map(|holder| holder.link)
            })
    }

    /// The claims in order, from the one after `after`.
    pub fn after(&self, after: Option<Claim>) -> impl Iterator<Item = (Claim, Holder)> {
        let start = after.map_or(Bound::Unbounded, Bound::Excluded);
        self.table
            .range((start, Bound::Unbounded))
            .map(|(claim, holder)| (*claim, *holder))
    }

    /// How many claims there are.
    pub fn count(&self) -> usize {
        self.table.len()
    }
}
