//! What a test host runs on: its interface, routing tables, transmit queue and buffer memory.

use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use usnet_devices::queue::{Full, Transmit};
use usnet_packet::host::{Addresses, Interface, Route, StaticNeighbour};
use usnet_packet::{Capabilities, Frame, Mac, Pool, wildcard};
use usnet_stack::ip::{HostTables, TransmitQueue};
use usnet_stack::memory::{Allocator, Pages, Usage};
use usnet_stack::options::Limits;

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
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            capabilities: Capabilities::plain(1500),
            capacity: 8192,
            limits: Limits::default(),
            has_switch: false,
        }
    }
}

/// The host's transmit queue, and whether it leads to a switch.
pub struct Queue(pub(super) Box<dyn Transmit>, pub(super) bool);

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

    fn flush(&mut self, pool: &mut Pool, (): &mut ()) -> bool {
        !self.0.flush(pool).unfinished
    }
}

#[derive(Default)]
pub(super) struct Mapped(Mutex<Usage>);

impl Allocator for Mapped {
    fn allocate(&self, len: usize) -> Option<Pages> {
        Some(Box::new(usnet_sys::Pages::map_anon(len).ok()?))
    }

    fn with_usage(&self, update: &mut dyn FnMut(&mut Usage)) {
        update(&mut self.0.lock());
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

/// Tables with one `address` and a default route, which is on-link unless there is a `gateway`.
pub fn host_tables(
    address: IpAddr,
    gateway: Option<IpAddr>,
    permanent: &[(IpAddr, Mac)],
) -> Arc<HostTables> {
    let interface = INTERFACE;
    let neighbour = |&(address, mac)| StaticNeighbour {
        interface,
        address,
        mac,
    };
    Arc::new(HostTables {
        addresses: Addresses {
            own: vec![address],
            ..Addresses::default()
        },
        routes: vec![Route {
            network: wildcard(address),
            prefix_len: 0,
            interface,
            gateway,
            metric: 0,
        }],
        neighbours: permanent.iter().map(neighbour).collect(),
    })
}
