//! Decides where each frame goes. The switch is pure: a frame and the time go in, and a
//! [`Verdict`] comes out. The forwarder carries it out.
//!
//! The rules are in `classify/`. [`Switch`] owns the tables that they use:
//!
//! | Table | Holds | Filled by |
//! |---|---|---|
//! | `topology/` | The host's addresses, the interfaces and their endpoints | The control thread |
//! | `claims/` | Who has which port on one interface | The control thread |
//! | `flows/` | Tuples that a stack has sent on without a claim, to let the replies in | Packets |
//! | `connections/` | Tuples on an endpoint's claim, with their owner and their NAT | Packets |

mod claims;
mod classify;
mod connections;
mod explain;
mod firewall;
mod flows;
mod rate_limit;
mod sequence;
mod table;
mod topology;
mod types;
mod verdict;
mod workers;

use std::net::IpAddr;
use std::sync::Arc;

use usnet_control::{Claim, FlowStatus, PacketQuery};
use usnet_packet::host::Addresses;
use usnet_packet::probe::Kind;
use usnet_packet::{Frame, Mac, Pool, Tuple};

pub use claims::{ClaimError, ClaimRow, Claims, Grant, Grants, Holder};
use classify::{
    Arrival, FastPath, Flooder, Fragments, HostFirewall, Responder, Services, SlowPath,
};
use connections::Connections;
pub use connections::OpenConnection;
use explain::Explainer;
pub use explain::{Action, Cause, Prediction};
pub use firewall::{Admission, Direction, FirewallEvent, FirewallQuery, Translation};
use flows::{Flow, Flows};
pub use flows::{KernelConnection, MAX_FLOWS};
use rate_limit::UserLimits;
pub use topology::Rights;
use topology::Topology;
pub use types::{EndpointId, EndpointMac, InterfaceId, Link, Seconds};
pub use verdict::{DropReason, ForwardReason, Verdict};
pub(crate) use workers::MAX_WORKERS;
use workers::Worker;

/// The operator's settings for the switches of all workers.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Settings {
    /// Whether the kernel may send and receive at all. False under `--no-host-rings`.
    pub kernel: bool,
    /// Whether pings and packets for closed ports go unanswered.
    pub silent: bool,
    /// The capacity of the flow table, and of the connection table. The workers share it equally.
    pub flows: usize,
    /// The number of workers.
    pub workers: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            kernel: true,
            silent: false,
            flows: MAX_FLOWS,
            workers: 1,
        }
    }
}

/// One worker's switch, for all interfaces.
#[derive(Debug)]
pub struct Switch {
    worker: Worker,
    topology: Topology,
    flows: Flows,
    connections: Connections,
    firewall: HostFirewall,
    fragments: Fragments,
    flooder: Flooder,
    responder: Responder,
    limits: UserLimits,
}

impl Switch {
    /// The switch of worker 0.
    pub fn new(settings: Settings) -> Self {
        Self::for_worker(settings, 0)
    }

    /// A switch without interfaces or addresses.
    pub fn for_worker(settings: Settings, index: usize) -> Self {
        let count = settings.workers;
        Self {
            worker: Worker { index, count },
            topology: Topology::new(settings.kernel),
            flows: Flows::new(settings.flows / count),
            connections: Connections::new(settings.flows / count),
            firewall: HostFirewall::default(),
            fragments: Fragments::default(),
            flooder: Flooder::default(),
            responder: Responder::new(settings.silent),
            limits: UserLimits::default(),
        }
    }

    // Frames

    /// Classifies an untagged frame. The switch may replace the frame, with the datagram that it
    /// completes or with an answer. The verdict is then about the replacement.
    #[inline]
    pub fn classify(
        &mut self,
        interface: InterfaceId,
        from: Link,
        frame: &mut Frame,
        now: Seconds,
        pool: &mut Pool,
    ) -> Verdict {
        let fast = self.fast_path(interface, from, frame, now);
        fast.unwrap_or_else(|| self.slow_path(interface, from, frame, now, pool))
    }

    /// As [`Self::classify`] for the common frames, which are only forwarded or handed off.
    #[inline(always)]
    pub fn fast_path(
        &mut self,
        interface: InterfaceId,
        from: Link,
        frame: &Frame,
        now: Seconds,
    ) -> Option<Verdict> {
        let path = FastPath {
            at: Arrival::new(interface, from, now),
            worker: &self.worker,
            topology: &self.topology,
            firewall: &self.firewall,
            flows: &mut self.flows,
            connections: &mut self.connections,
        };
        path.classify(frame)
    }

    /// As [`Self::classify`], without trying the fast path first.
    pub fn slow_path(
        &mut self,
        interface: InterfaceId,
        from: Link,
        frame: &mut Frame,
        now: Seconds,
        pool: &mut Pool,
    ) -> Verdict {
        let mut path = SlowPath {
            at: Arrival::new(interface, from, now),
            worker: &self.worker,
            topology: &mut self.topology,
            flows: &mut self.flows,
            services: Services::new(&mut self.connections, &mut self.firewall),
            fragments: &mut self.fragments,
            flooder: &mut self.flooder,
            responder: &mut self.responder,
            limits: &mut self.limits,
            pool,
        };
        path.classify(frame).unwrap_or_else(Verdict::Drop)
    }

    /// Classifies a frame with the tag of a VLAN that the host is not on.
    pub fn classify_unknown_vlan(&self, from: Link) -> Verdict {
        match from == Link::Host && !self.has_kernel() {
            true => Verdict::Drop(DropReason::NoKernel),
            false => classify::unparsable(from, DropReason::Vlan).unwrap_or_else(Verdict::Drop),
        }
    }

    /// Loads the table entries that a batch will need into the CPU's cache.
    #[inline]
    pub fn prefetch(&self, from: Link, frames: &[Frame]) {
        classify::prefetch(self.flows.table(), from, frames);
        if from != Link::Host {
            classify::prefetch(self.connections.table(), from, frames);
        }
    }

    /// The links that the last [`Verdict::Flood`] is for.
    pub fn flood_targets(&self) -> &[Link] {
        self.flooder.targets()
    }

    /// How many of an interface's fragments have timed out or been evicted since the last call.
    pub fn take_abandoned(&mut self, interface: InterfaceId) -> u64 {
        self.fragments.take_abandoned(interface)
    }

    /// Predicts the verdict on a packet, ignoring the flows that the user `viewer` may not see.
    pub fn explain(
        &self,
        interface: InterfaceId,
        packet: &PacketQuery,
        viewer: u32,
        now: Seconds,
    ) -> Prediction {
        let explainer = Explainer {
            topology: &self.topology,
            flows: &self.flows,
            silent: self.responder.is_silent(),
            interface,
            viewer,
            now,
        };
        explainer.predict(packet.into())
    }

    // The host and its interfaces

    /// This worker's index.
    pub fn worker(&self) -> usize {
        self.worker.index
    }

    /// The index of the worker that owns a flow.
    pub fn worker_of(&self, tuple: &Tuple) -> usize {
        self.worker.owner_of(tuple)
    }

    /// See [`Settings::kernel`].
    pub fn has_kernel(&self) -> bool {
        self.topology.has_kernel()
    }

    /// See [`Settings::silent`].
    pub fn set_silent(&mut self, silent: bool) {
        self.responder.set_silent(silent);
    }

    /// The host's IP addresses.
    pub fn addresses(&self) -> &[IpAddr] {
        self.topology.host().all()
    }

    /// Replaces the host's IP addresses.
    pub fn set_addresses(&mut self, addresses: Addresses) {
        self.topology.set_addresses(addresses);
    }

    /// Replaces the host's MAC addresses on an interface.
    pub fn set_macs(&mut self, id: InterfaceId, macs: Vec<Mac>) {
        self.topology[id].set_host_macs(macs);
    }

    /// Creates an interface, or empties one. No endpoint may be attached to it.
    pub fn clear_interface(&mut self, id: InterfaceId) {
        self.topology.clear_interface(id);
        self.responder.reset_limit(id);
    }

    /// Notes that an interface's frames come to the switch from now on, and starts its grace
    /// period. `after_crash` says that the last daemon on it was killed.
    pub fn take_over(&mut self, id: InterfaceId, after_crash: bool, now: Seconds) {
        self.topology[id].take_over(after_crash, now);
    }

    /// Notes that an interface has disappeared. Its endpoints will detach, but are not dead.
    pub fn suspend_interface(&mut self, id: InterfaceId, now: Seconds) {
        if self.topology.has_interface(id) {
            self.topology[id].start_grace_period(now);
        }
    }

    // Endpoints

    /// Adds an endpoint under the lowest free number.
    pub fn attach(&mut self, interface: InterfaceId, rights: Rights) -> EndpointId {
        self.topology.attach(interface, rights)
    }

    /// Removes an endpoint with its claims and flows. The peers of its TCP connections are reset.
    pub fn detach(&mut self, id: EndpointId, now: Seconds) {
        if self.topology[self.topology[id].interface].may_be_reattaching(id, now) {
            self.connections.disown(id);
        }
        self.remove_flows(id, now);
        self.fragments.remove(id);
        self.topology.detach(id, now);
    }

    /// Gives an endpoint to another program. It keeps its claims, and nothing else.
    pub fn reset_endpoint(&mut self, id: EndpointId, rights: Rights, now: Seconds) {
        self.remove_flows(id, now);
        self.fragments.remove(id);
        self.topology.reset_endpoint(id, rights);
    }

    /// The rights of each endpoint on an interface.
    pub fn endpoints(&self, interface: InterfaceId) -> impl Iterator<Item = &Rights> {
        let ids = self.topology[interface].endpoints();
        ids.map(|id| &self.topology[id].rights)
    }

    /// The MAC address learned since the last call, which the other workers must add too.
    #[inline]
    pub fn take_learned_mac(&mut self) -> Option<EndpointMac> {
        self.topology.take_learned_mac()
    }

    /// Gives an attached endpoint its own MAC address, in place of any that it had.
    pub fn add_endpoint_mac(&mut self, (interface, mac, owner): EndpointMac) {
        self.topology[interface].set_endpoint_mac(owner, mac);
    }

    // Claims

    /// Who has which port on an interface.
    pub fn claims(&self, interface: InterfaceId) -> &Claims {
        self.topology[interface].claims()
    }

    /// Replaces the operator's grants. No claim may [conflict](Claims::conflict_with) with them.
    pub fn set_grants(&mut self, interface: InterfaceId, grants: Arc<Grants>, now: Seconds) {
        self.topology[interface].set_grants(grants, now);
        self.connections.reconcile(&self.topology, interface, None);
    }

    /// Gives an endpoint a claim, if no flow or claim conflicts with it. With several workers, do
    /// the two steps separately: each has different flows, and all must get the same claims.
    pub fn claim(&mut self, id: EndpointId, claim: Claim, shared: bool) -> Result<(), ClaimError> {
        match self.conflicting_flow_owner(id, &claim) {
            Some(owner) => Err(ClaimError::Conflict(owner)),
            None => self.insert_claim(id, claim, shared),
        }
    }

    /// Another user's endpoint with a flow on the claim's port. Its flows would win over the claim.
    pub fn conflicting_flow_owner(&self, id: EndpointId, claim: &Claim) -> Option<Link> {
        let holder = self.topology.holder(id, claim, false);
        let port = claim.port.filter(|_| holder.takes_host_port(claim))?;
        let mut others = self.topology.endpoints_of_other_users(holder.user);
        let owner = others.find(|&other| self.flows.uses_port(other, claim.protocol.0, port));
        owner.map(Link::Endpoint)
    }

    /// Gives an endpoint a claim, if no other claim conflicts with it.
    pub fn insert_claim(
        &mut self,
        id: EndpointId,
        claim: Claim,
        shared: bool,
    ) -> Result<(), ClaimError> {
        self.topology.add_claim(id, claim, shared)?;
        let interface = self.topology[id].interface;
        (self.connections).reconcile(&self.topology, interface, Some(&claim));
        Ok(())
    }

    /// Ends a claim. Returns whether the endpoint had it.
    pub fn release(&mut self, id: EndpointId, claim: &Claim) -> bool {
        let interface = self.topology[id].interface;
        let was_held = (self.topology[interface].claims_mut()).remove(claim, Link::Endpoint(id));
        if was_held {
            (self.connections).reconcile(&self.topology, interface, Some(claim));
        }
        was_held
    }

    /// Whether the endpoint is known to hold the claim's address and port already, for any peer.
    pub fn has_port(&self, id: EndpointId, claim: &Claim) -> bool {
        let is_host_address = self.topology.host().has(claim.address);
        let claims = self.claims(self.topology[id].interface);
        claims.has_port(Link::Endpoint(id), claim, is_host_address)
    }

    /// Whether a claim would send a new flow with this tuple to the kernel.
    pub fn is_open_to_kernel(&self, interface: InterfaceId, tuple: &Tuple) -> bool {
        self.topology.receiver(interface, tuple) == Some(Link::Host)
    }

    // Flows and connections

    /// Adds the flow of a [`Verdict::AuthoriseBind`], unless a claim or flow has taken its tuple.
    pub fn add_authorised_flow(&mut self, id: EndpointId, tuple: Tuple, now: Seconds) {
        let (interface, user) = (self.topology[id].interface, self.topology[id].rights.user);
        if self.topology.claim_for(interface, &tuple).is_none()
            && self.flows.find(&tuple, Some(interface), now).is_none()
        {
            let flow = Flow::new(Link::Endpoint(id), user, interface, now);
            self.flows.add(tuple, flow, now);
        }
    }

    /// Extends the flows of the kernel's connections. With `adopt`, also adds the missing ones.
    pub fn sync_kernel_flows(&mut self, list: &[KernelConnection], adopt: bool, now: Seconds) {
        for connection in list {
            if self.worker_of(&connection.tuple) == self.worker() {
                self.flows.sync(connection, adopt, now);
            }
        }
    }

    /// Adds the connections that an earlier daemon left in conntrack, each as its tuple at the
    /// endpoint and its tuple on the wire.
    pub fn inherit_connections(&mut self, list: &[(Tuple, Tuple)], now: Seconds) {
        for &(tuple, wire) in list {
            if self.worker_of(&tuple) == self.worker() {
                self.connections.inherit(tuple, wire, now);
            }
        }
    }

    /// Ends the flows and connections of an endpoint whose program has exited.
    pub fn remove_flows(&mut self, id: EndpointId, now: Seconds) {
        self.connections.orphan(id, now);
        self.flows.remove_all(id);
    }

    /// Removes a connection, so that the host's firewall is asked about its next packet.
    pub fn remove_connection(&mut self, tuple: &Tuple, now: Seconds) {
        if let Some(slot) = self.connections.find(tuple, now) {
            self.connections.remove(slot);
        }
    }

    /// Whether a live endpoint has an established connection with this tuple.
    pub fn has_connection(&self, tuple: &Tuple, now: Seconds) -> bool {
        self.connections.is_live(tuple, now)
    }

    /// The tuples in the flow table.
    pub fn flows(&self) -> impl Iterator<Item = &Tuple> {
        self.flows.table().iter().map(|(_, tuple, _)| tuple)
    }

    /// The number of flows, including expired ones that have not been swept.
    pub fn flow_count(&self) -> usize {
        self.flows.table().len()
    }

    /// The same for connections.
    pub fn connection_count(&self) -> usize {
        self.connections.table().len()
    }

    /// One page of the flows that the user `viewer` may see, and where the next page starts.
    pub fn flow_page(
        &self,
        start: usize,
        viewer: u32,
        now: Seconds,
    ) -> (Vec<FlowStatus>, Option<usize>) {
        self.flows.page(start, viewer, now)
    }

    /// The open connections in `count` slots from `start` on. `None` beyond the table's end.
    pub fn connection_page(
        &self,
        start: usize,
        count: usize,
        now: Seconds,
    ) -> Option<Vec<OpenConnection>> {
        self.connections.page(start, count, now)
    }

    /// Frees some expired entries; lookups ignore them anyway. Returns whether any entry is left.
    pub fn sweep(&mut self, now: Seconds) -> bool {
        self.flows.sweep(now);
        self.connections.sweep(now);
        self.limits.sweep(now);
        self.fragments.sweep(now) || self.flow_count() + self.connection_count() > 0
    }

    /// Whether [`Self::next_resets`] may return any.
    #[inline]
    pub fn has_resets_due(&self, now: Seconds) -> bool {
        self.connections.has_resets_due(now)
    }

    /// The RSTs for the next connection of a dead endpoint, and where to send them.
    pub fn next_resets(
        &mut self,
        now: Seconds,
        pool: &mut Pool,
    ) -> Option<(InterfaceId, Link, Vec<Frame>)> {
        classify::next_resets(
            &self.topology,
            &self.flows,
            &mut self.connections,
            now,
            pool,
        )
    }

    // The host's firewall

    /// Says whether the host has any rules. While it has none, nothing is asked.
    pub fn set_firewall_active(&mut self, active: bool) {
        self.firewall.set_active(active);
    }

    /// The events that this switch has produced. The caller empties the list.
    #[inline]
    pub fn firewall_events(&mut self) -> &mut Vec<FirewallEvent> {
        self.connections.events()
    }

    /// Applies an event that is addressed to this worker.
    pub fn handle_firewall_event(&mut self, event: FirewallEvent) {
        self.firewall.handle(event, self.connections.events());
    }

    /// Ends the permission of the last [`FirewallEvent::Admit`].
    #[inline]
    pub fn end_admission(&mut self) {
        self.firewall.end_admission(self.connections.events());
    }

    /// The query that the first packet of a flow would cause, unless the flow is established.
    pub fn query_for_new_flow(
        &self,
        tuple: Tuple,
        direction: Direction,
        kind: Kind,
        service: Option<Link>,
        now: Seconds,
    ) -> Option<FirewallQuery> {
        let known = self.connections.find(&tuple, now);
        if known.is_some_and(|slot| self.connections[slot].is_established()) {
            return None;
        }
        (self.firewall).new_query(&self.topology, tuple, direction, kind, service)
    }

    /// Forwards an endpoint's frame whose claim ended while it was held for the host's firewall.
    pub fn forward_held(
        &self,
        interface: InterfaceId,
        frame: &mut Frame,
        admission: &Admission,
        now: Seconds,
    ) -> Verdict {
        classify::forward_held(
            &self.topology,
            &self.flows,
            interface,
            frame,
            admission,
            now,
        )
        .unwrap_or_else(Verdict::Drop)
    }
}
