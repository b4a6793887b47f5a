//! What the switch knows about one interface: a NIC, or a VLAN on one.

use std::collections::VecDeque;
use std::net::IpAddr;

use usnet_packet::{Dhcp, Mac};

use super::allowance::Answers;
use super::{Claims, EndpointId, Link, Seconds};

/// The most DHCP requests that wait for replies, and how long each does. Clients ask again sooner.
const MAX_REQUESTS: usize = 256;
const REQUEST_LIFE: Seconds = 60;
/// The most addresses of dead endpoints that are remembered, and how long.
const MAX_DEPARTED: usize = 256;
const DEPARTED_LIFE: Seconds = 600;
/// How long connections are given to be adopted, or claimed again.
const SETTLING: Seconds = 5;

/// What an endpoint had to itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Own {
    Ip(IpAddr),
    Ethernet(Mac),
    /// Matters only while the interface is settling.
    Port(u16),
}

/// A short list of facts that each hold for a while. The oldest makes room.
#[derive(Debug)]
struct Recent<T>(VecDeque<(T, Seconds)>);

impl<T> Default for Recent<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T: PartialEq> Recent<T> {
    fn note(&mut self, fact: T, until: Seconds, most: usize) {
        self.0.retain(|(known, _)| *known != fact);
        self.0.truncate(most - 1);
        self.0.push_front((fact, until));
    }

    fn holds(&self, fact: &T, now: Seconds) -> bool {
        self.0
            .iter()
            .take_while(|(_, until)| *until > now)
            .any(|(known, _)| known == fact)
    }
}

#[derive(Debug, Default)]
pub(super) struct Interface {
    /// The host's Ethernet addresses.
    pub(super) macs: Vec<Mac>,
    pub(super) claims: Claims,
    pub(super) endpoints: Vec<EndpointId>,
    /// The endpoints that have an Ethernet address of their own, one each.
    pub(super) stations: Vec<(Mac, EndpointId)>,
    pub(super) answers: Answers,
    /// When the switch took it over.
    pub(super) since: Seconds,
    /// Whether it took over from a switch that did not hand it back.
    pub(super) inherited: bool,
    /// When a port was last closed to the kernel.
    pub(super) revoked: Option<Seconds>,
    /// The endpoints that were there before that. One that leaves soon after may be attaching anew.
    carried_over: Vec<EndpointId>,
    requests: Recent<(u32, bool)>,
    departed: Recent<Own>,
}

impl Interface {
    #[inline]
    pub(super) fn station(&self, mac: Mac) -> Option<Link> {
        let found = self.stations.iter().find(|(known, _)| *known == mac);
        found.map(|&(_, owner)| Link::Endpoint(owner))
    }

    /// Whether it is the host's Ethernet address and no station's.
    #[inline(always)]
    pub(super) fn is_hosts(&self, mac: Mac) -> bool {
        self.macs.contains(&mac) && self.station(mac).is_none()
    }

    pub(super) fn take_over(&mut self, inherited: bool, now: Seconds) {
        self.inherited = inherited;
        self.expect_reattaching(now);
        self.departed = Recent::default();
    }

    pub(super) fn expect_reattaching(&mut self, now: Seconds) {
        self.since = now;
        self.carried_over.clone_from(&self.endpoints);
    }

    /// Notes the kernel's DHCP request.
    pub(super) fn expect_reply(&mut self, request: Dhcp, now: Seconds) {
        let until = now.saturating_add(REQUEST_LIFE);
        self.requests.note(request.transaction, until, MAX_REQUESTS);
    }

    /// Several servers may answer one request, so a reply does not end the wait.
    pub(super) fn expects(&self, reply: Dhcp, now: Seconds) -> bool {
        !reply.is_request && self.requests.holds(&reply.transaction, now)
    }

    /// Whether an endpoint that leaves now may do so only to attach anew.
    pub(super) fn may_be_reattaching(&self, endpoint: EndpointId, now: Seconds) -> bool {
        self.is_settling(now) && self.carried_over.contains(&endpoint)
    }

    /// Takes an endpoint's claims and addresses away.
    pub(super) fn remove(&mut self, endpoint: EndpointId, now: Seconds) {
        let link = Link::Endpoint(endpoint);
        let most = MAX_DEPARTED * usize::from(!self.may_be_reattaching(endpoint, now));
        self.carried_over.retain(|&old| old != endpoint);
        let ports = self.claims.ports_of(link).filter(|_| self.is_settling(now));
        let addresses = self.claims.addresses_of(link).map(Own::Ip);
        let macs = self.stations.iter().filter(|(_, owner)| *owner == endpoint);
        let had = macs.map(|&(mac, _)| Own::Ethernet(mac)).chain(addresses);
        for own in Vec::from_iter(had.chain(ports.map(Own::Port)).take(most)) {
            let until = now.saturating_add(DEPARTED_LIFE);
            self.departed.note(own, until, MAX_DEPARTED);
        }
        self.claims.remove_all(link);
        self.stations.retain(|&(_, owner)| owner != endpoint);
        self.endpoints.retain(|&other| other != endpoint);
    }

    pub(super) fn has_lost(&self, own: Own, now: Seconds) -> bool {
        self.departed.holds(&own, now)
    }

    /// Whether connections may still be on their way to being adopted, or claimed again.
    pub(super) fn is_settling(&self, now: Seconds) -> bool {
        now <= self.since.saturating_add(SETTLING)
    }

    /// Whether the connections on a port that was closed may still be on their way to being adopted.
    pub(super) fn is_adopting(&self, now: Seconds) -> bool {
        self.revoked
            .is_some_and(|at| now <= at.saturating_add(SETTLING))
    }
}
