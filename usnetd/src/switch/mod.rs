//! Decides where each frame goes. The switch is pure: a frame and the time go in, and a
//! [`Verdict`] comes out. The forwarder carries it out.
//!
//! The rules are in `classify/`. [`Switch`] owns the tables that they use, and has the operations
//! that involve several tables. The control thread fills `topology/` and each interface's
//! `claims/`; packets fill `flows/` and `connections/`.

mod claims;
mod classify;
mod connections;
mod explain;
mod firewall;
mod flows;
mod lookups;
mod parking;
mod rate_limit;
mod sequence;
mod table;
mod topology;
mod types;
mod verdict;
mod workers;

use std::sync::Arc;

use usnet_control::{Claim, PacketQuery};
use usnet_packet::{Content, Frame, Mac, Packet, Pool, Rss, Side, Tuple, answer, signal};

pub use claims::{ClaimError, ClaimRow, Claims, Grant, Grants, Holder, Terms};
use classify::{FastPath, Flooder, Fragments, Handover, SlowPath};
use connections::Connections;
pub use connections::{OpenConnection, OwnerStore};
use explain::Predictor;
pub use explain::{Action, Cause, Prediction};
pub use firewall::{Admission, Direction, FirewallEvent, FirewallQuery, Translation};
use flows::{Flow, Flows};
pub use flows::{KernelConnection, MAX_FLOWS};
pub use lookups::{DeviceRoute, Lookup};
use parking::Parking;
use rate_limit::UserLimits;
pub use topology::Rights;
use topology::Topology;
pub use types::{Arrival, EndpointId, EndpointMac, InterfaceId, Link, Seconds, Stack};
pub use verdict::{DropReason, ForwardReason, Verdict};
pub(crate) use workers::MAX_WORKERS;
use workers::WorkerSelector;

/// The Ethernet source of a frame that the switch sends the kernel in the name of an unknown peer.
const ANY_PEERS_MAC: Mac = [2, 0, 0, 0, 0, 0];

/// The operator's settings for the switches of all workers.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct SwitchSettings {
    /// Whether the kernel may send and receive at all. False under `--no-host-rings`.
    pub kernel: bool,
    /// Whether pings and packets for closed ports go unanswered.
    pub silent: bool,
    /// The capacity of the flow table, and of the connection table. The workers share it equally.
    pub flows: usize,
    /// The number of workers.
    pub workers: usize,
}

impl Default for SwitchSettings {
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
    /// Which flows are this worker's.
    pub worker: WorkerSelector,
    /// The host, its interfaces and their endpoints.
    pub topology: Topology,
    /// The tuples that stacks have sent on without a claim, to let the replies in.
    pub flows: Flows,
    /// The endpoints' connections, with their owners and their NAT.
    pub connections: Connections,
    /// The datagrams that are being reassembled.
    pub fragments: Fragments,
    /// The targets of the last [`Verdict::Flood`].
    pub flooder: Flooder,
    /// The connections that wait for their port's next listener.
    pub parking: Parking,
    limits: UserLimits,
}

impl Switch {
    /// The switch of worker 0.
    pub fn new(settings: SwitchSettings) -> Self {
        Self::for_worker(settings, 0, &Rss::default())
    }

    /// A switch without interfaces or addresses.
    pub fn for_worker(settings: SwitchSettings, index: usize, rss: &Rss) -> Self {
        let count = settings.workers;
        Self {
            worker: WorkerSelector { index, count },
            topology: Topology::new(settings.kernel, settings.silent, rss, count),
            flows: Flows::new(settings.flows / count),
            connections: Connections::new(settings.flows / count),
            fragments: Fragments::default(),
            flooder: Flooder::default(),
            parking: Parking::default(),
            limits: UserLimits::default(),
        }
    }

    /// The index of the worker that has a flow.
    pub fn worker_of(&self, tuple: &Tuple) -> usize {
        self.topology.flow_hash(tuple) as usize % self.worker.count
    }

    /// Classifies an untagged frame. The switch may replace the frame, with the datagram that it
    /// completes or with an answer. The verdict is then about the replacement.
    #[inline]
    pub fn classify(&mut self, at: Arrival, frame: &mut Frame, pool: &mut Pool) -> Verdict {
        let fast = self.fast_path(at, frame);
        fast.unwrap_or_else(|| self.slow_path(at, frame, pool))
    }

    /// As [`Self::classify`] for the common frames, which are only forwarded or handed off.
    #[inline(always)]
    pub fn fast_path(&mut self, at: Arrival, frame: &Frame) -> Option<Verdict> {
        let path = FastPath {
            at,
            worker: &self.worker,
            topology: &self.topology,
            flows: &mut self.flows,
            connections: &mut self.connections,
        };
        path.classify(frame)
    }

    /// As [`Self::classify`], without trying the fast path first.
    pub fn slow_path(&mut self, at: Arrival, frame: &mut Frame, pool: &mut Pool) -> Verdict {
        let mut path = SlowPath {
            at,
            worker: &self.worker,
            topology: &mut self.topology,
            flows: &mut self.flows,
            connections: &mut self.connections,
            fragments: &mut self.fragments,
            flooder: &mut self.flooder,
            parking: &mut self.parking,
            limits: &mut self.limits,
            pool,
        };
        path.classify(frame).unwrap_or_else(Verdict::Drop)
    }

    /// Classifies a frame that was [parked](Verdict::Parked), as if it came from the wire.
    pub fn classify_parked(&mut self, at: Arrival, frame: &mut Frame, pool: &mut Pool) -> Verdict {
        let Some((_, tuple)) = signal::parse(frame) else {
            return self.slow_path(at, frame, pool);
        };
        let handover = Handover {
            at,
            topology: &self.topology,
            connections: &mut self.connections,
            parking: &mut self.parking,
        };
        handover.signal(&tuple, frame).unwrap_or_else(Verdict::Drop)
    }

    /// Classifies a frame that has had its [`Verdict::LookUp`].
    pub fn classify_after_lookup(
        &mut self,
        at: Arrival,
        frame: &mut Frame,
        pool: &mut Pool,
    ) -> Verdict {
        let at = Arrival {
            is_looked_up: true,
            ..at
        };
        self.slow_path(at, frame, pool)
    }

    /// Classifies a frame with the tag of a VLAN that the host is not on.
    pub fn classify_unknown_vlan(&self, from: Link) -> Verdict {
        match from == Link::Kernel && !self.topology.kernel_enabled {
            true => Verdict::Drop(DropReason::NoKernel),
            false => classify::unparsable(from, DropReason::Vlan).unwrap_or_else(Verdict::Drop),
        }
    }

    /// Loads the table entries that a batch will need into the CPU's cache.
    #[inline]
    pub fn prefetch(&self, from: Link, frames: &[Frame]) {
        classify::prefetch(&self.flows.table, from, frames);
        if from != Link::Kernel {
            classify::prefetch(&self.connections.table, from, frames);
        }
    }

    /// Predicts the verdict on a packet, ignoring the flows that the user `viewer` may not see.
    pub fn explain(
        &self,
        interface: InterfaceId,
        packet: &PacketQuery,
        viewer: u32,
        now: Seconds,
    ) -> Prediction {
        let predictor = Predictor {
            topology: &self.topology,
            flows: &self.flows,
            connections: &self.connections,
            interface,
            viewer,
            now,
        };
        predictor.predict(packet.into())
    }

    /// Removes an endpoint with its claims and flows. The peers of its TCP connections are reset.
    pub fn detach(&mut self, id: EndpointId, now: Seconds) {
        let interface = self.topology[id].interface;
        if self.topology[interface].may_be_reattaching(id, now) {
            self.connections
                .disown(id, self.topology[id].rights.stack());
        }
        for claim in self.topology[interface].claims.kept_by(Link::Endpoint(id)) {
            self.parking
                .expect(interface, claim, self.topology[id].rights.user, now);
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

    /// Who has which port on an interface.
    pub fn claims(&self, interface: InterfaceId) -> &Claims {
        &self.topology[interface].claims
    }

    /// Replaces the operator's grants. No claim may [conflict](Claims::conflict_with) with them.
    pub fn set_grants(&mut self, interface: InterfaceId, grants: Arc<Grants>, now: Seconds) {
        self.topology[interface].set_grants(grants, now);
        self.connections.reconcile_grants(&self.topology, interface);
    }

    /// Gives an endpoint a claim, if no flow or claim conflicts with it. With several workers, whose
    /// flows differ, call [`Self::conflicting_flow_owner`] on all before [`Self::insert_claim`].
    pub fn claim(&mut self, id: EndpointId, claim: Claim, terms: Terms) -> Result<(), ClaimError> {
        match self.conflicting_flow_owner(id, &claim) {
            Some(owner) => Err(ClaimError::Conflict(owner)),
            None => self.insert_claim(id, claim, terms),
        }
    }

    /// Another user's endpoint with a flow on the claim's port. Its flows would win over the claim.
    pub fn conflicting_flow_owner(&self, id: EndpointId, claim: &Claim) -> Option<Link> {
        let holder = self.topology.holder(id, claim, Terms::default());
        let port = claim.port.filter(|_| holder.takes_host_port(claim))?;
        let mut others = self.topology.others_with_flows(holder.user);
        let owner = others.find(|&other| self.flows.uses_port(other, claim.protocol.0, port));
        owner.map(Link::Endpoint)
    }

    /// Gives an endpoint a claim, if no other claim conflicts with it.
    pub fn insert_claim(
        &mut self,
        id: EndpointId,
        claim: Claim,
        terms: Terms,
    ) -> Result<(), ClaimError> {
        let holder = self.topology.holder(id, &claim, terms);
        let interface = self.topology[id].interface;
        self.topology.add_claim(interface, claim, holder)?;
        self.connections
            .reconcile_claim(&self.topology, interface, &claim);
        self.parking.resume(interface, claim);
        Ok(())
    }

    /// Ends a claim, but not the TCP connections on it. Returns whether the endpoint had it.
    pub fn release(&mut self, id: EndpointId, claim: &Claim) -> bool {
        let interface = self.topology[id].interface;
        let claims = &mut self.topology[interface].claims;
        let was_held = claims.remove(claim, Link::Endpoint(id)).is_some();
        if was_held {
            self.connections
                .reconcile_claim(&self.topology, interface, claim);
        }
        was_held
    }

    /// Follows the release of a shared claim. If the kernel still `has_listener` on its port, and nobody
    /// has claimed that, connections wait for the claim. Otherwise none wait any longer.
    pub fn settle_port(&mut self, id: EndpointId, claim: Claim, has_listener: bool, now: Seconds) {
        let (on, user) = (self.topology[id].interface, self.topology[id].rights.user);
        match has_listener && self.claims(on).holders(&claim).is_empty() {
            true => self.parking.expect(on, claim, user, now),
            false => self.parking.resume(on, claim),
        }
    }

    /// Whether the endpoint is known to hold the claim's address and port already, for any peer.
    pub fn has_port(&self, id: EndpointId, claim: &Claim) -> bool {
        let is_host_address = self.topology.host.has(claim.address);
        let claims = self.claims(self.topology[id].interface);
        claims.has_port(Link::Endpoint(id), claim, is_host_address)
    }

    /// Adds the flow of a [`Verdict::AuthoriseBind`], unless a claim or flow has taken its tuple.
    pub fn add_authorised_flow(&mut self, id: EndpointId, tuple: Tuple, now: Seconds) {
        let (interface, user) = (self.topology[id].interface, self.topology[id].rights.user);
        if self.topology.claim_for(interface, &tuple).is_none()
            && self.flows.find(&tuple, Some(interface), now).is_none()
        {
            let flow = Flow::new(user, Arrival::new(interface, Link::Endpoint(id), now));
            self.flows.add(tuple, flow, now);
        }
    }

    /// Extends the flows of the kernel's connections. With `adopt`, also adds the missing ones.
    pub fn sync_kernel_flows(&mut self, list: &[KernelConnection], adopt: bool, now: Seconds) {
        for connection in list {
            let tuple = &connection.tuple;
            // A program can also bind a service's source port in the kernel, and try the same peer.
            let is_services = || match connection.is_time_wait {
                true => self.connections.find(tuple, now).is_some(),
                false => self.connections.is_in_use(tuple, now),
            };
            // A closed connection may have been relayed, and a flow would then let its peer past the relay.
            let adopt =
                adopt && !connection.is_time_wait && !self.connections.is_relayed(tuple, now);
            if self.worker_of(tuple) == self.worker.index && !is_services() {
                self.flows.sync(connection, adopt, now);
            }
        }
    }

    /// Adds the TCP connections that the previous switch has recorded, each with its owner.
    pub fn restore_connections(&mut self, list: &[(Tuple, Stack)], now: Seconds) {
        for &(tuple, stack) in list {
            if self.worker_of(&tuple) == self.worker.index {
                self.connections.restore(tuple, stack, now);
            }
        }
    }

    /// Adds the connections that an earlier daemon left in conntrack, each as its tuple at the
    /// endpoint and its tuple on the wire.
    pub fn inherit_connections(&mut self, list: &[(Tuple, Tuple)], now: Seconds) {
        for &(tuple, wire) in list {
            if self.worker_of(&tuple) == self.worker.index {
                self.connections.inherit(tuple, wire, now);
            }
        }
    }

    /// Ends the flows and connections of an endpoint whose program has exited.
    pub fn remove_flows(&mut self, id: EndpointId, now: Seconds) {
        self.connections.orphan(id, now);
        self.flows.remove_all(id);
    }

    /// Frees some expired entries, which lookups already ignore. Returns whether any entry is left.
    pub fn sweep(&mut self, now: Seconds) -> bool {
        self.flows.sweep(now);
        self.connections.sweep(now);
        self.limits.sweep(now);
        (self.fragments.sweep(now) | self.parking.sweep(now))
            || self.flows.count() + self.connections.count() > 0
    }

    /// The RSTs for the next connection of a dead endpoint, and where to send them.
    pub fn next_resets(
        &mut self,
        now: Seconds,
        pool: &mut Pool,
    ) -> Option<(InterfaceId, Link, Vec<Frame>)> {
        let (tuple, connection) = self.connections.next_to_reset(now)?;
        let (interface, [source, destination]) = (connection.interface(), connection.macs);
        if !connection.leaves_peer_waiting() {
            // Its numbers are unknown. The kernel's answer to a SYN tells them, and then gets the RST.
            let host_mac = self.topology[interface].host_macs.first();
            let syn = host_mac.map(|&mac| answer::provoke([ANY_PEERS_MAC, mac], &tuple, pool));
            return Some((interface, Link::Kernel, syn.into_iter().collect()));
        }
        let (wire, next_hop) = match self.connections.conntrack.translation(&tuple) {
            Some(nat) => (nat.wire, nat.next_hop.unwrap_or(destination)),
            None => (tuple, destination),
        };
        let reset = |sequence| answer::abort([source, next_hop], &wire, sequence, pool);
        let resets = connection.reset_sequences().map(reset).collect();
        let to = match connection.relay {
            None => self.link_to_peer(interface, next_hop, &wire, now),
            Some(Side::Wire) => Link::Nic,
            Some(Side::Kernel) => Link::Kernel,
        };
        Some((interface, to, resets))
    }

    /// Forwards an endpoint's frame whose claim ended while it was held for the host's firewall.
    pub fn forward_held(&self, at: Arrival, frame: &mut Frame, admission: &Admission) -> Verdict {
        let Ok(packet) = Packet::parse(frame) else {
            return Verdict::Drop(DropReason::Malformed);
        };
        let (Content::Ip(ip), tuple) = (&packet.content, &admission.tuple) else {
            return Verdict::Drop(DropReason::Malformed);
        };
        if let Some(nat) = admission.translation {
            return classify::translate(&self.topology, frame, ip, nat)
                .unwrap_or_else(Verdict::Drop);
        }
        match self.link_to_peer(at.interface, packet.destination_mac, tuple, at.now) {
            // The frame has not been validated for the kernel's stack.
            Link::Kernel if packet.destination_mac != signal::SWITCH_MAC => {
                Verdict::Drop(DropReason::Spoofed)
            }
            to => self.topology.forward(to, tuple, ForwardReason::Outgoing),
        }
    }

    /// Forwards a frame from the wire that was held for an endpoint on a port that is open to the kernel.
    pub fn forward_to_kernel(&self, frame: &Frame) -> Verdict {
        match Packet::parse(frame).map(|packet| packet.content) {
            _ if !self.topology.kernel_enabled => Verdict::Drop(DropReason::NoKernel),
            Ok(Content::Ip(ip)) => match ip.validate(frame) {
                Ok(()) => self
                    .topology
                    .forward(Link::Kernel, &ip.inbound(), ForwardReason::Claim),
                Err(error) => Verdict::Drop(error.into()),
            },
            _ => Verdict::Drop(DropReason::Malformed),
        }
    }

    /// The link of a connection's peer, which may be another stack on this machine.
    fn link_to_peer(&self, on: InterfaceId, mac: Mac, tuple: &Tuple, now: Seconds) -> Link {
        let (interface, peer_tuple) = (&self.topology[on], tuple.reversed());
        let local = match interface.endpoint_with_mac(mac) {
            None if interface.is_host_mac(mac) => {
                let flow_owner = self.flows.peek(&peer_tuple, on, now).map(|flow| flow.owner);
                flow_owner.or_else(|| {
                    self.connections
                        .receiver(&peer_tuple, &self.topology, on, now)
                })
            }
            endpoint => endpoint,
        };
        local.unwrap_or(Link::towards(mac))
    }
}
