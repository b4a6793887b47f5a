//! What the switch connects: the host, its interfaces, and the endpoints attached to those. The *host*
//! is the machine, whose addresses and firewall all stacks share. The *kernel* is one of those stacks.

mod addresses;
mod interface;

use std::net::IpAddr;
use std::ops::{Index, IndexMut, RangeInclusive};

use usnet_control::Claim;
use usnet_packet::host::DEFAULT_EPHEMERAL_PORTS;
use usnet_packet::probe::Kind;
use usnet_packet::{Cidr, Rss, Side, Steering, Tuple, is_peer};

use super::claims::{ClaimError, Holder, Match, Scope, Terms};
use super::lookups::ConfirmedRoutes;
use super::{
    Arrival, Direction, EndpointId, EndpointMac, FirewallQuery, ForwardReason, InterfaceId, Link,
    Seconds, Stack, Verdict,
};
use addresses::HostAddresses;
pub(crate) use interface::{Interface, OwnAddress};

/// Linux's `overflowgid`, which stands for an unknown group.
const NO_GROUP: u32 = 65_534;

#[derive(Debug)]
pub struct Endpoint {
    pub(crate) interface: InterfaceId,
    pub(crate) rights: Rights,
}

/// Who owns an endpoint, and what it may do besides claiming ports on the host's addresses.
#[derive(Clone, Debug)]
pub struct Rights {
    /// The uid, as the kernel reported it. Root may use any IP or MAC address that is free.
    pub user: u32,
    /// The gid, for the host's output rules.
    pub group: u32,
    /// The pid, or 0.
    pub process: u32,
    /// Whether it may send from unclaimed ports. That starts a flow, as it does for the kernel.
    pub learns_flows: bool,
    /// The IP addresses that the operator lets it use as its own. For a named stack, those that it has
    /// declared.
    pub addresses: Vec<Cidr>,
    /// The number by which its stack has named itself. With one, it exchanges signals with the
    /// switch, and may connect from ephemeral ports without a claim.
    pub stack_id: Option<u64>,
    /// Set for a relay's endpoint. It may send on the connections that it is given, and nothing else.
    pub relay: Option<Side>,
}

impl Rights {
    /// The default rights of an endpoint of this user.
    pub fn of(user: u32) -> Self {
        Self {
            user,
            group: NO_GROUP,
            process: 0,
            learns_flows: false,
            addresses: Vec::new(),
            stack_id: None,
            relay: None,
        }
    }

    pub(crate) fn stack(&self) -> Option<Stack> {
        // An earlier daemon's relay may have had another user.
        let (user, relay) = (self.relay.map_or(self.user, |_| 0), self.relay);
        self.stack_id.map(|id| Stack { user, id, relay })
    }

    /// Whether the endpoint may use an address that is not the host's. If a named stack binds any other
    /// such address, it waits for the host to get that, as with `ip_nonlocal_bind`.
    pub fn may_own(&self, address: IpAddr) -> bool {
        (self.user == 0 && self.stack_id.is_none())
            || self.addresses.iter().any(|range| range.contains(&address))
    }
}

/// Indexed by [`InterfaceId`] and by [`EndpointId`].
#[derive(Debug)]
pub struct Topology {
    /// Whether the kernel may send and receive at all.
    pub(crate) kernel_enabled: bool,
    /// Whether the host has any firewall rule that could matter. If not, nothing is asked.
    pub has_firewall: bool,
    /// Whether pings and packets for closed ports go unanswered.
    pub is_silent: bool,
    /// Whether the connections that the kernel begins go through the relay.
    pub relays_outgoing: bool,
    /// The IP addresses that the kernel and the endpoints share.
    pub host: HostAddresses,
    /// The host's `ip_local_port_range`.
    pub ephemeral_ports: RangeInclusive<u16>,
    /// The other devices by which endpoints may send.
    pub routes: ConfirmedRoutes,
    /// Whether there are several workers, or a link has ever had several queues. Until then nothing is hashed.
    pub has_several_queues: bool,
    steering: Steering,
    interfaces: Vec<Interface>,
    endpoints: Vec<Option<Endpoint>>,
    /// An endpoint's MAC address that this worker has learned, and not yet announced to the others.
    pub(crate) learned_mac: Option<EndpointMac>,
}

impl Topology {
    pub(crate) fn new(kernel_enabled: bool, is_silent: bool, rss: &Rss, workers: usize) -> Self {
        Self {
            kernel_enabled,
            has_firewall: false,
            is_silent,
            has_several_queues: workers > 1,
            steering: Steering::new(rss),
            relays_outgoing: false,
            host: HostAddresses::default(),
            ephemeral_ports: DEFAULT_EPHEMERAL_PORTS,
            routes: ConfirmedRoutes::default(),
            interfaces: Vec::new(),
            endpoints: Vec::new(),
            learned_mac: None,
        }
    }

    /// Selects a flow's worker and queues. It is the same for the reversed tuple, and follows the NIC's choice
    /// for the packets that are addressed to the host.
    #[inline(always)]
    pub(crate) fn flow_hash(&self, tuple: &Tuple) -> u32 {
        match self.has_several_queues {
            true => self.steer(*tuple),
            false => 0,
        }
    }

    #[inline(always)]
    fn steer(&self, tuple: Tuple) -> u32 {
        let is_reversed = match (self.host.has(tuple.local), self.host.has(tuple.remote)) {
            (local, remote) if local != remote => remote,
            _ => (tuple.local, tuple.local_port) > (tuple.remote, tuple.remote_port),
        };
        self.steering
            .queue(&if is_reversed { tuple.reversed() } else { tuple })
    }

    /// The verdict that forwards a frame of the flow with this tuple.
    #[inline]
    pub(super) fn forward(&self, to: Link, tuple: &Tuple, reason: ForwardReason) -> Verdict {
        let hash = self.flow_hash(tuple);
        Verdict::Forward { to, hash, reason }
    }

    /// Whether the address is the host's, or that of an endpoint on the interface.
    pub(crate) fn is_local(&self, interface: InterfaceId, address: IpAddr) -> bool {
        self.host.has(address) || self[interface].claims.owners(address).next().is_some()
    }

    /// Notes that an interface has disappeared. Its endpoints will detach, but are not dead.
    pub fn suspend_interface(&mut self, id: InterfaceId, now: Seconds) {
        if let Some(interface) = self.interfaces.get_mut(id.0) {
            interface.start_grace_period(now);
        }
    }

    /// Creates an interface, or empties one. No endpoint may be attached to it.
    pub fn clear_interface(&mut self, id: InterfaceId) {
        let len = self.interfaces.len().max(id.0 + 1);
        self.interfaces.resize_with(len, Interface::default);
        self[id] = Interface::default();
    }

    /// Adds an endpoint under the lowest free number.
    pub fn attach(&mut self, interface: InterfaceId, rights: Rights) -> EndpointId {
        let free = self.endpoints.iter().position(Option::is_none);
        let index = free.unwrap_or_else(|| {
            self.endpoints.push(None);
            self.endpoints.len() - 1
        });
        let id = EndpointId(index as u16);
        self[interface].stacks.extend(rights.stack().zip(Some(id)));
        (self[interface].endpoints).extend(rights.relay.is_none().then_some(id));
        self.endpoints[index] = Some(Endpoint { interface, rights });
        id
    }

    pub(crate) fn detach(&mut self, id: EndpointId, now: Seconds) {
        let interface = self[id].interface;
        self[interface].detach(id, now);
        self.endpoints[usize::from(id.0)] = None;
    }

    pub(crate) fn reset_endpoint(&mut self, id: EndpointId, rights: Rights) {
        let interface = self[id].interface;
        self[interface].remove_endpoint_mac(id);
        self.endpoints[usize::from(id.0)] = Some(Endpoint { interface, rights });
    }

    /// The endpoints of other users than `user` that may have flows.
    pub(crate) fn others_with_flows(&self, user: u32) -> impl Iterator<Item = EndpointId> {
        let is_other = move |it: &Endpoint| it.rights.learns_flows && it.rights.user != user;
        let numbered = (0..).map(EndpointId).zip(&self.endpoints);
        numbered.filter_map(move |(id, slot)| slot.as_ref().is_some_and(is_other).then_some(id))
    }

    /// The user whose limits a link's frames count against: root, unless it is an endpoint.
    pub(crate) fn user_of(&self, link: Link) -> u32 {
        match link {
            Link::Endpoint(id) => self[id].rights.user,
            _ => 0,
        }
    }

    /// The most specific claim that covers a unicast tuple. But a service's claim on the port goes before
    /// any grant for the relay.
    #[inline]
    pub(crate) fn claim_for(&self, interface: InterfaceId, tuple: &Tuple) -> Option<Match<'_>> {
        let mut all = (self[interface].claims).covering(tuple, self.host.has(tuple.local));
        let first = all.next()?;
        let is_services = |it: &Match<'_>| {
            it.shape.scope == Scope::Port && matches!(it.holders[0].link, Link::Endpoint(_))
        };
        match first.is_relayed() {
            true => all.find(is_services).or(Some(first)),
            false => Some(first),
        }
    }

    /// The link that gets a new flow with this tuple, according to the claims.
    pub(crate) fn receiver(&self, interface: InterfaceId, tuple: &Tuple) -> Option<Link> {
        Some(self.claim_for(interface, tuple)?.pick(tuple).link)
    }

    /// As [`Self::receiver`], if `at.from` had no claim. Only links that `is_eligible` count.
    pub(crate) fn successor(
        &self,
        at: Arrival,
        tuple: &Tuple,
        is_eligible: impl Fn(Link) -> bool,
    ) -> Option<Link> {
        let is_candidate = |link| link != at.from && is_eligible(link);
        let mut claims = self[at.interface]
            .claims
            .covering(tuple, self.host.has(tuple.local));
        let kernel = || {
            self.is_open_to_kernel(at.interface, tuple)
                .then_some(Link::Kernel)
        };
        let found = claims.find_map(|claim| claim.pick_among(tuple, is_candidate));
        found
            .map(|it| it.link)
            .or_else(|| kernel().filter(|&it| is_candidate(it)))
    }

    /// Whether the operator has opened this very port to the kernel, whoever has claimed it since.
    #[inline]
    pub(crate) fn is_open_to_kernel(&self, interface: InterfaceId, tuple: &Tuple) -> bool {
        self[interface].claims.grants_kernel(tuple) && self.host.has(tuple.local)
    }

    /// Whether `holder` has a port that is also open to the kernel, which may still have connections there.
    #[inline]
    pub(crate) fn hides_kernel(
        &self,
        interface: InterfaceId,
        holder: &Holder,
        tuple: &Tuple,
    ) -> bool {
        holder.has_shadow && self.is_open_to_kernel(interface, tuple)
    }

    /// The query about a new flow, which `endpoint` sends or would receive. `None` if the host's
    /// rules do not apply: an endpoint with its own IP address counts as another host, and traffic
    /// between the host's addresses as loopback traffic.
    pub(crate) fn firewall_query(
        &self,
        tuple: Tuple,
        direction: Direction,
        kind: Kind,
        endpoint: Option<Link>,
    ) -> Option<FirewallQuery> {
        let is_for_group = direction == Direction::Inbound && self.host.is_group(tuple.local);
        let applies = self.has_firewall
            && (self.host.has(tuple.local) || is_for_group)
            && (!self.host.has(tuple.remote) || self.host.is_remote(tuple.remote));
        let rights = match endpoint {
            Some(Link::Endpoint(id)) if applies => Some(&self[id].rights),
            _ => None,
        };
        applies.then(|| FirewallQuery {
            tuple,
            direction,
            kind,
            credentials: rights.map(|rights| (rights.user, rights.group)),
            sender_verified: false,
            is_open_to_kernel: false,
        })
    }

    /// Builds the [`Holder`] for a claim that an endpoint asks for.
    pub(crate) fn holder(&self, id: EndpointId, claim: &Claim, terms: Terms) -> Holder {
        let (rights, address) = (&self[id].rights, claim.address);
        Holder {
            link: Link::Endpoint(id),
            user: rights.user,
            share_key: terms.shared.then_some(rights.process),
            has_shadow: terms.has_shadow,
            keeps_port: terms.keeps_port && terms.has_shadow,
            owns_address: is_peer(address) && !self.host.has(address) && rights.may_own(address),
        }
    }

    pub(crate) fn add_claim(
        &mut self,
        on: InterfaceId,
        claim: Claim,
        holder: Holder,
    ) -> Result<(), ClaimError> {
        // All interfaces share the host's addresses, so another user's claim on any of them counts.
        for (index, other) in self.interfaces.iter().enumerate() {
            if index != on.0
                && holder.takes_host_port(&claim)
                && let mut rivals = other.claims.conflicts(&claim, &holder)
                && let Some(rival) = rivals.find(|rival| rival.user != holder.user)
            {
                return Err(ClaimError::Conflict(rival.link));
            }
        }
        self[on].claims.add(claim, holder)
    }
}

impl Index<InterfaceId> for Topology {
    type Output = Interface;

    #[inline(always)]
    fn index(&self, id: InterfaceId) -> &Interface {
        &self.interfaces[id.0]
    }
}

impl IndexMut<InterfaceId> for Topology {
    fn index_mut(&mut self, id: InterfaceId) -> &mut Interface {
        &mut self.interfaces[id.0]
    }
}

impl Index<EndpointId> for Topology {
    type Output = Endpoint;

    #[inline]
    fn index(&self, id: EndpointId) -> &Endpoint {
        let endpoint = self.endpoints[usize::from(id.0)].as_ref();
        endpoint.expect("an id is used only while its endpoint is attached")
    }
}
