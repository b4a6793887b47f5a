//! Decides where each frame goes. Pure: a frame and the time go in, and a verdict comes out.
//!
//! This file keeps the switch's tables. The modules `judge`, `inbound`, `outbound`, `services`,
//! `groups` and `answers` apply them.

mod addresses;
mod allowance;
mod answers;
mod claiming;
mod claims;
mod connections;
mod endpoint;
mod explain;
mod firewall;
mod flows;
mod groups;
#[cfg(any(test, fuzzing))]
pub mod hostile;
mod inbound;
mod interface;
mod judge;
mod outbound;
mod services;
mod shortcut;
mod table;
mod verdict;
mod workers;

use std::collections::BTreeMap;
use std::net::IpAddr;

use usnet_control::FlowStatus;
use usnet_packet::host::Addresses;
use usnet_packet::{Mac, Reassembly, Tuple};

pub use claims::{ClaimError, ClaimRow, Claims, Grant, Grants, Holder};
use connections::Connections;
pub use connections::OpenConnection;
use endpoint::Endpoint;
pub use endpoint::Rights;
pub use explain::{Action, Cause, Prediction};
pub use firewall::{Admission, Direction, FirewallEvent, FirewallQuery, Translation};
use flows::{Flow, Flows};
pub use flows::{KernelConnection, MAX_FLOWS};
use interface::Interface;
pub use verdict::{DropReason, EndpointId, ForwardReason, InterfaceId, Link, Verdict};
pub use workers::EndpointMac;

/// Time on a clock that never goes back.
pub type Seconds = u32;

/// The most workers. Each needs its own pair of rings in a channel.
pub(crate) const MAX_WORKERS: usize = usnet_devices::channel::ring::MAX_PAIRS;

/// The room for the wire's fragments, and again for the kernel's. Linux gives itself 4 MiB.
const FRAGMENT_ROOM: usize = 16 << 20;

/// What the operator has chosen for the whole switch.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Settings {
    /// Whether the kernel takes part at all.
    pub kernel: bool,
    /// Whether pings and packets for closed ports go unanswered.
    pub silent: bool,
    /// The most flows, and the most connections of services, of all workers together.
    pub flows: usize,
    /// How many workers there are, each with a switch.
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

/// The switch of all interfaces.
#[derive(Debug)]
pub struct Switch {
    settings: Settings,
    /// Its number among the workers.
    worker: usize,
    new_station: Option<EndpointMac>,
    host: addresses::Host,
    /// By number.
    interfaces: Vec<Interface>,
    /// By number; `None` where that is free.
    endpoints: Vec<Option<Endpoint>>,
    flows: Flows,
    connections: Connections,
    firewall: firewall::Firewall,
    /// The wire's, and the kernel's.
    fragments: [Reassembly; 2],
    audience: Vec<Link>,
    /// By user.
    extras: BTreeMap<u32, allowance::Extras>,
}

impl Switch {
    /// A switch with no interfaces, for a host with no addresses yet.
    pub fn new(settings: Settings) -> Self {
        Self::for_worker(settings, 0)
    }

    /// The same, for the worker with this number.
    pub fn for_worker(settings: Settings, worker: usize) -> Self {
        Self {
            settings,
            worker,
            new_station: None,
            host: addresses::Host::default(),
            interfaces: Vec::new(),
            endpoints: Vec::new(),
            flows: Flows::new(settings.flows / settings.workers),
            connections: Connections::new(settings.flows / settings.workers),
            firewall: firewall::Firewall::default(),
            fragments: [(); 2].map(|()| Reassembly::new(FRAGMENT_ROOM)),
            audience: Vec::new(),
            extras: BTreeMap::new(),
        }
    }

    /// Says whether pings and packets for closed ports go unanswered.
    pub fn set_silent(&mut self, silent: bool) {
        self.settings.silent = silent;
    }

    /// Whether the kernel takes part at all.
    pub fn has_kernel(&self) -> bool {
        self.settings.kernel
    }

    /// Sets the host's addresses.
    pub fn set_addresses(&mut self, addresses: Addresses) {
        self.host = addresses::Host::new(addresses);
    }

    /// The host's addresses.
    pub fn addresses(&self) -> &[IpAddr] {
        self.host.all()
    }

    /// Makes an interface one without claims. No endpoint may be attached to it.
    pub fn clear_interface(&mut self, id: InterfaceId) {
        let len = self.interfaces.len().max(id.0 + 1);
        self.interfaces.resize_with(len, Interface::default);
        self.interfaces[id.0] = Interface::default();
    }

    /// Notes that an interface's frames come from now on. `inherited` says that the last daemon on it
    /// was killed.
    pub fn take_over(&mut self, id: InterfaceId, inherited: bool, now: Seconds) {
        self.interfaces[id.0].take_over(inherited, now);
    }

    /// Sets the host's Ethernet addresses on an interface.
    pub fn set_macs(&mut self, id: InterfaceId, macs: Vec<Mac>) {
        self.interfaces[id.0].macs = macs;
    }

    /// Adds an endpoint under the lowest free number.
    pub fn attach(&mut self, interface: InterfaceId, rights: Rights) -> EndpointId {
        let free = self.endpoints.iter().position(Option::is_none);
        let number = free.unwrap_or_else(|| {
            self.endpoints.push(None);
            self.endpoints.len() - 1
        });
        self.endpoints[number] = Some(Endpoint::new(interface, rights));
        let id = EndpointId(number as u16);
        self.interfaces[interface.0].endpoints.push(id);
        id
    }

    #[inline]
    fn endpoint(&self, id: EndpointId) -> &Endpoint {
        let endpoint = self.endpoints[usize::from(id.0)].as_ref();
        endpoint.expect("a number is used only while it is attached")
    }

    /// Makes an endpoint another program's. It keeps its claims and nothing that it has learned.
    pub fn reset_endpoint(&mut self, id: EndpointId, rights: Rights, now: Seconds) {
        let interface = self.endpoint(id).interface;
        self.connections.orphan(id, now);
        self.flows.remove_all(id, None);
        let stations = &mut self.interfaces[interface.0].stations;
        stations.retain(|&(_, owner)| owner != id);
        self.endpoints[usize::from(id.0)] = Some(Endpoint::new(interface, rights));
    }

    /// Ends the flows and connections of an endpoint whose program has gone.
    pub fn remove_flows(&mut self, id: EndpointId, now: Seconds) {
        self.connections.orphan(id, now);
        self.flows.remove_all(id, None);
    }

    /// Says that an interface has gone for now. Its endpoints leave then, and must not be taken for dead.
    pub fn suspend_interface(&mut self, interface: InterfaceId, now: Seconds) {
        if let Some(interface) = self.interfaces.get_mut(interface.0) {
            interface.expect_reattaching(now);
        }
    }

    /// Removes an endpoint with all that it had. The peers of its TCP connections are reset.
    pub fn detach(&mut self, id: EndpointId, now: Seconds) {
        let interface = self.endpoint(id).interface;
        match self.interfaces[interface.0].may_be_reattaching(id, now) {
            true => self.connections.disown(id),
            false => self.connections.orphan(id, now),
        }
        self.interfaces[interface.0].remove(id, now);
        self.flows.remove_all(id, None);
        self.endpoints[usize::from(id.0)] = None;
    }

    /// The rights of each endpoint on an interface.
    pub fn endpoints(&self, interface: InterfaceId) -> impl Iterator<Item = &Rights> {
        let ids = self.interfaces[interface.0].endpoints.iter();
        ids.map(|&id| &self.endpoint(id).rights)
    }

    /// Who has which port on an interface.
    pub fn claims(&self, interface: InterfaceId) -> &Claims {
        &self.interfaces[interface.0].claims
    }

    /// Lets an endpoint have the flow for which the verdict was [`Verdict::AuthoriseBind`], if it is still free.
    pub fn add_authorised_flow(&mut self, id: EndpointId, tuple: Tuple, now: Seconds) {
        let Endpoint {
            interface, rights, ..
        } = self.endpoint(id);
        let flow = Flow::new(Link::Endpoint(id), rights.user, *interface, now);
        if self.lookup(*interface, &tuple).is_none()
            && self.flows.find(&tuple, *interface, now).is_none()
        {
            self.flows.add(tuple, flow, now);
        }
    }

    /// Keeps the flows of these connections alive, and with `adopt` makes those that are missing.
    pub fn sync_kernel_flows(
        &mut self,
        connections: &[KernelConnection],
        adopt: bool,
        now: Seconds,
    ) {
        for connection in connections {
            if self.worker_of(&connection.tuple) == self.worker {
                self.flows.vouch(connection, adopt, now);
            }
        }
    }

    /// Enters the connections of services that conntrack has kept from an earlier switch: each as the
    /// service knows it, and as it is on the wire.
    pub fn inherit_connections(&mut self, connections: &[(Tuple, Tuple)], now: Seconds) {
        for &(tuple, wire) in connections {
            if self.worker_of(&tuple) == self.worker {
                self.inherit(tuple, wire, now);
            }
        }
    }

    /// How many connections and UDP flows of services are known.
    pub fn connection_count(&self) -> usize {
        self.connections.table().len()
    }

    /// The flows in the table.
    pub fn flows(&self) -> impl Iterator<Item = &Tuple> {
        self.flows.tuples()
    }

    /// Some of the flows that `viewer` may see, and where the next page starts if there is one.
    pub fn flow_page(
        &self,
        from: usize,
        viewer: u32,
        now: Seconds,
    ) -> (Vec<FlowStatus>, Option<usize>) {
        self.flows.page(from, viewer, now)
    }

    /// How many flows there are.
    pub fn flow_count(&self) -> usize {
        self.flows.len()
    }

    /// Frees some room of what has expired, which stops counting whether or not this is called.
    /// Returns whether anything is left that may expire.
    pub fn sweep(&mut self, now: Seconds) -> bool {
        self.flows.sweep(now);
        self.connections.sweep(now);
        self.extras.retain(|_, extras| extras.counts(now));
        let mut waiting = 0;
        for table in self.fragment_tables() {
            table.expire(now);
            waiting += table.memory();
        }
        waiting + self.flows.len() + self.connection_count() > 0
    }

    /// How many of an interface's fragments have been given up since the last call.
    pub fn take_abandoned(&mut self, interface: InterfaceId) -> u64 {
        let tables = self.fragment_tables();
        tables
            .map(|table| table.take_abandoned(interface.0 as u16))
            .sum()
    }

    fn fragment_tables(&mut self) -> impl Iterator<Item = &mut Reassembly> {
        let endpoints = self.endpoints.iter_mut().flatten();
        endpoints
            .map(|endpoint| &mut endpoint.fragments)
            .chain(&mut self.fragments)
    }

    /// The links that the last [`Verdict::Flood`] is for.
    pub fn flood_targets(&self) -> &[Link] {
        &self.audience
    }

    /// Counts work that an endpoint's frame causes beyond its own forwarding, unless its user has
    /// caused too much of that kind.
    fn charge(
        &mut self,
        at: judge::Arrival,
        extra: allowance::Extra,
        amount: usize,
    ) -> Result<(), DropReason> {
        let Link::Endpoint(sender) = at.from else {
            return Ok(());
        };
        let user = self.endpoint(sender).rights.user;
        let allowed = user == 0
            || self
                .extras
                .entry(user)
                .or_default()
                .take(extra, amount, at.now);
        allowed.then_some(()).ok_or(DropReason::RateLimit)
    }

    /// The most specific claim that covers a unicast tuple.
    #[inline]
    fn lookup(&self, interface: InterfaceId, tuple: &Tuple) -> Option<claims::Found<'_>> {
        let claims = &self.interfaces[interface.0].claims;
        claims.covering(tuple, self.host.has(tuple.local)).next()
    }
}

#[cfg(test)]
mod tests;
