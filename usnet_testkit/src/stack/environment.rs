//! What a test host runs on: its interface, kernel, transmit queue and buffer memory.

use std::net::IpAddr;
use std::sync::Arc;

use usnet_devices::queue::{Full, Transmit};
use usnet_packet::host::{Interface, NeighbourState, Route, RouteKind, RouteQuery};
use usnet_packet::{Capabilities, Frame, Mac, Offload, Pool};
use usnet_stack::Instant;
use usnet_stack::ip::{HostAddresses, IpLayer, TransmitQueue};
use usnet_stack::options::{Congestion, Limits};

/// The index of the host's link.
pub const INTERFACE: u32 = 7;

/// The host's link and limits.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    /// The offloads of the transmit queue.
    pub capabilities: Capabilities,
    /// The length of the transmit queue, in frames.
    pub capacity: usize,
    /// The stack's limits.
    pub limits: Limits,
    /// Whether the link leads to a switch, on which other hosts share the listener's port.
    pub has_switch: bool,
    /// For all of its connections.
    pub congestion: Congestion,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            capabilities: Capabilities::plain(1500),
            capacity: 8192,
            limits: Limits::default(),
            has_switch: false,
            congestion: Congestion::default(),
        }
    }
}

/// The host's transmit queue, and whether it leads to a switch.
pub struct Queue(pub Box<dyn Transmit>, pub bool);

impl TransmitQueue for Queue {
    type Wakeups = ();

    fn capabilities(&self) -> Capabilities {
        self.0.capabilities()
    }

    fn takes_signals(&self) -> bool {
        self.1
    }

    fn enqueue(&mut self, frame: Frame, pool: &mut Pool) -> Result<(), Frame> {
        self.0.enqueue(frame, pool).map_err(|Full(frame)| frame)
    }

    fn enqueue_parts(&mut self, parts: [&[u8]; 3], offload: Offload) -> bool {
        let pool = &mut Pool::default();
        (self.0.enqueue(pool.copy(&parts.concat(), offload), pool)).is_ok()
    }

    fn flush(&mut self, pool: &mut Pool, (): &mut ()) -> bool {
        !self.0.flush(pool).unfinished
    }
}

/// The host's interface, with this Ethernet address.
pub fn interface(mac: Mac) -> Interface {
    Interface {
        name: "test".into(),
        index: INTERFACE,
        mac,
        mtu: 1500,
    }
}

/// A kernel with one address, and one route to everywhere.
pub struct Kernel {
    /// The answer to every query. It starts as on-link.
    pub route: Route,
    /// While this is set, the stack's queries wait.
    pub is_stalled: bool,
    /// How many queries it has answered.
    pub lookups: usize,
}

impl Kernel {
    /// The address is on [`INTERFACE`].
    pub fn new(address: IpAddr) -> Self {
        let route = Route {
            kind: RouteKind::Forward,
            device: INTERFACE,
            stacked_on: None,
            may_reach_sibling: false,
            source: address,
            gateway: None,
            mtu: usize::MAX,
            advertised_mss: None,
            hop_limit: 64,
        };
        Self {
            route,
            is_stalled: false,
            lookups: 0,
        }
    }

    /// Tells a stack of the address and of the `permanent` neighbours, and that the routes have changed.
    pub fn configure<Q: TransmitQueue>(
        &self,
        now: Instant,
        ip: &mut IpLayer<Q>,
        permanent: &[(IpAddr, Mac)],
    ) {
        let mut host = HostAddresses::default();
        host.all.own.push((self.route.source, INTERFACE));
        ip.set_host_addresses(&Arc::new(host));
        ip.routes.clear();
        ip.forget_neighbours();
        for &(address, mac) in permanent {
            ip.set_neighbour(now, (INTERFACE, address), NeighbourState::Permanent(mac));
        }
    }

    /// Gives a stack the answer to one query.
    pub fn look_up<Q: TransmitQueue>(
        &mut self,
        now: Instant,
        ip: &mut IpLayer<Q>,
        query: RouteQuery,
    ) {
        self.lookups += 1;
        ip.set_route(now, ip.routes.key(query), Ok(self.route));
    }

    /// Answers the stack's waiting queries.
    pub fn answer<Q: TransmitQueue>(&mut self, now: Instant, ip: &mut IpLayer<Q>) {
        if !self.is_stalled {
            for query in ip.routes.take_queries() {
                self.look_up(now, ip, query);
            }
            ip.resume_routed_flows();
        }
    }
}
