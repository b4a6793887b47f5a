//! One interface (a NIC, or a VLAN on one): its MAC addresses, endpoints and claims.
//!
//! For a few seconds after the switch takes an interface over, endpoints are still attaching and
//! the kernel's connections are still being reported. During this *grace period* a packet without
//! a flow or claim may yet have an owner, so the switch is slow to answer it with a RST.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;

use usnet_packet::{Dhcp, Mac};

use crate::switch::rate_limit::AnswerLimit;
use crate::switch::{Claims, EndpointId, Grants, Link, Seconds, Stack};

const GRACE_PERIOD: Seconds = 5;
/// How long a DHCP request lets replies in. Clients retransmit sooner.
const DHCP_TIMEOUT: Seconds = 60;
/// How long the addresses of a dead endpoint are remembered.
const ORPHANED_TIMEOUT: Seconds = 600;
/// The capacity of an [`ExpiringSet`].
const MAX_REMEMBERED: usize = 256;

/// An address or port that belonged to one endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OwnAddress {
    Ip(IpAddr),
    Mac(Mac),
    /// Recorded only during the grace period. After it, every closed port gets RSTs.
    Port(u16),
}

/// Items with their expiry times, newest first. When it is full, the oldest is evicted.
#[derive(Debug)]
struct ExpiringSet<T>(VecDeque<(T, Seconds)>);

impl<T> Default for ExpiringSet<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T: PartialEq> ExpiringSet<T> {
    fn insert(&mut self, item: T, expires: Seconds) {
        self.0.retain(|(known, _)| *known != item);
        self.0.truncate(MAX_REMEMBERED - 1);
        self.0.push_front((item, expires));
    }

    fn contains(&self, item: &T, now: Seconds) -> bool {
        let mut live = self.0.iter().take_while(|(_, expires)| *expires > now);
        live.any(|(known, _)| known == item)
    }
}

#[derive(Debug, Default)]
pub struct Interface {
    /// The kernel's ifindex.
    pub index: u32,
    pub host_macs: Vec<Mac>,
    /// At most one for each endpoint.
    endpoint_macs: Vec<(Mac, EndpointId)>,
    /// Without the relays' endpoints, which get nothing but their connections' segments.
    pub endpoints: Vec<EndpointId>,
    /// The endpoint on each side of the relay that gets new connections.
    pub relay: [Option<EndpointId>; 2],
    /// The latest endpoint of each stack that has named itself.
    pub(crate) stacks: BTreeMap<Stack, EndpointId>,
    pub(crate) claims: Claims,
    pub(crate) answer_limit: AnswerLimit,
    grace_period_start: Seconds,
    /// The endpoints that were attached when the grace period started.
    earlier_endpoints: Vec<EndpointId>,
    /// Whether the interface was taken over from an earlier daemon or forwarder, as after a crash
    /// or a restart.
    inherited: bool,
    /// When the operator last closed a port to the kernel.
    last_revocation: Option<Seconds>,
    /// The transactions of the kernel's DHCP client.
    dhcp_requests: ExpiringSet<(u32, bool)>,
    /// The addresses and ports of dead endpoints, so that their peers get RSTs.
    orphaned: ExpiringSet<OwnAddress>,
}

impl Interface {
    #[inline(always)]
    pub(crate) fn is_host_mac(&self, mac: Mac) -> bool {
        self.host_macs.contains(&mac)
    }

    /// The endpoint that has `mac` as its own. The endpoint keeps it even if the host gets it too.
    #[inline]
    pub(crate) fn endpoint_with_mac(&self, mac: Mac) -> Option<Link> {
        let entry = self.endpoint_macs.iter().find(|(known, _)| *known == mac);
        entry.map(|&(_, owner)| Link::Endpoint(owner))
    }

    /// Whether the host has `mac`, and no endpoint has it as its own.
    #[inline(always)]
    pub(crate) fn is_only_host_mac(&self, mac: Mac) -> bool {
        self.is_host_mac(mac) && self.endpoint_with_mac(mac).is_none()
    }

    /// Whether a frame for `mac` stays on this machine.
    #[inline(always)]
    pub(crate) fn is_local_mac(&self, mac: Mac) -> bool {
        self.is_host_mac(mac) || self.endpoint_with_mac(mac).is_some()
    }

    /// Gives an endpoint its own MAC address, in place of any that it had.
    pub(crate) fn set_endpoint_mac(&mut self, id: EndpointId, mac: Mac) {
        (self.endpoint_macs).retain(|&(known, owner)| owner != id && known != mac);
        self.endpoint_macs.push((mac, id));
    }

    pub(super) fn remove_endpoint_mac(&mut self, id: EndpointId) {
        self.endpoint_macs.retain(|&(_, owner)| owner != id);
    }

    pub(crate) fn endpoints_with_own_mac(&self) -> impl Iterator<Item = EndpointId> {
        self.endpoint_macs.iter().map(|&(_, owner)| owner)
    }

    pub(super) fn detach(&mut self, id: EndpointId, now: Seconds) {
        let link = Link::Endpoint(id);
        if !self.may_be_reattaching(id, now) {
            let in_grace_period = self.in_grace_period(now);
            let macs = self.endpoint_macs.iter().filter(|(_, owner)| *owner == id);
            let ips = self.claims.addresses_of(link).map(OwnAddress::Ip);
            let ports = self.claims.ports_of(link).filter(|_| in_grace_period);
            let all = macs.map(|&(mac, _)| OwnAddress::Mac(mac)).chain(ips);
            for address in all.chain(ports.map(OwnAddress::Port)).take(MAX_REMEMBERED) {
                (self.orphaned).insert(address, now.saturating_add(ORPHANED_TIMEOUT));
            }
        }
        self.claims.remove_all(link);
        self.remove_endpoint_mac(id);
        self.endpoints.retain(|&other| other != id);
        self.stacks.retain(|_, other| *other != id);
        self.relay = self.relay.map(|relay| relay.filter(|&other| other != id));
        self.earlier_endpoints.retain(|&other| other != id);
    }

    /// Whether an endpoint that had this address has died recently.
    pub(crate) fn is_orphaned(&self, address: OwnAddress, now: Seconds) -> bool {
        self.orphaned.contains(&address, now)
    }

    pub(crate) fn set_grants(&mut self, grants: Arc<Grants>, now: Seconds) {
        if self.claims.set_grants(grants) {
            self.last_revocation = Some(now);
        }
    }

    /// Whether a port was just closed to the kernel. The kernel's connections on an open port have
    /// no flows, and must not be reset before the supervisor has reported them.
    pub(crate) fn awaits_kernel_flows(&self, now: Seconds) -> bool {
        (self.last_revocation).is_some_and(|time| now <= time.saturating_add(GRACE_PERIOD))
    }

    /// Notes that the interface's frames come to the switch from now on.
    pub fn take_over(&mut self, inherited: bool, now: Seconds) {
        self.inherited = inherited;
        self.orphaned.0.clear();
        self.start_grace_period(now);
    }

    pub(super) fn start_grace_period(&mut self, now: Seconds) {
        self.grace_period_start = now;
        self.earlier_endpoints.clone_from(&self.endpoints);
    }

    pub(crate) fn in_grace_period(&self, now: Seconds) -> bool {
        now <= self.grace_period_start.saturating_add(GRACE_PERIOD)
    }

    /// Whether the grace period is still in its first second.
    pub(crate) fn has_just_started(&self, now: Seconds) -> bool {
        now <= self.grace_period_start
    }

    /// Whether the endpoints from before a crash or a restart may yet claim their ports again.
    pub(crate) fn is_recovering(&self, now: Seconds) -> bool {
        self.inherited && self.in_grace_period(now)
    }

    /// Whether an endpoint that detaches now may do so only to attach again.
    pub(crate) fn may_be_reattaching(&self, id: EndpointId, now: Seconds) -> bool {
        self.in_grace_period(now) && self.earlier_endpoints.contains(&id)
    }

    pub(crate) fn note_dhcp_request(&mut self, request: Dhcp, now: Seconds) {
        (self.dhcp_requests).insert(request.transaction, now.saturating_add(DHCP_TIMEOUT));
    }

    /// Whether `reply` answers a recent request. The request stays open, for other servers' replies.
    pub(crate) fn expects_dhcp_reply(&self, reply: Dhcp, now: Seconds) -> bool {
        !reply.is_request && self.dhcp_requests.contains(&reply.transaction, now)
    }
}
