//! The switch between shared rings, with no kernel on the frames' path.

use std::sync::Arc;

use usnet_devices::control::{Claim, Protocol};
use usnet_devices::os::Poller;
use usnet_devices::os::network::Addresses;
use usnet_devices::packet::TcpFlags;
use usnet_devices::queue::{Batch, Capabilities, Queues};
use usnet_devices::testing::{HOST_MAC, Sample};
use usnet_devices::{Frame, Pool, ring};
use usnetd::forwarder::{Carrier, Plane};
use usnetd::switch::{InterfaceId, Link, Rights, Settings, Switch};

/// How many frames [`InMemory::offer`] sends.
pub const BURST: usize = 512;
const FLOWS: u16 = 8;
/// The one interface.
pub const WIRE: InterfaceId = InterfaceId(0);

/// A switch for a host that has 198.51.100.1 and 2001:db8::1.
pub fn switch() -> Switch {
    let mut switch = Switch::new(Settings::default());
    switch.clear_interface(WIRE);
    switch.set_macs(WIRE, vec![HOST_MAC]);
    switch.set_addresses(Addresses {
        own: crate::rig::SERVER.into(),
        ..Addresses::default()
    });
    switch
}

/// A plane, and the far ends of its NIC link and of one endpoint's channel.
pub struct InMemory {
    plane: Plane,
    wire: Queues,
    endpoint: Queues,
    frames: Vec<Frame>,
    batch: Batch,
    pool: Pool,
}

fn channel() -> (Queues, Queues) {
    let link = Capabilities::offloading(1500);
    let (near, layout, descriptors) = ring::create(1, link).unwrap();
    (near, ring::open(layout, descriptors, link).unwrap())
}

impl Default for InMemory {
    fn default() -> Self {
        let ((nic, wire), (host, _), (attached, endpoint)) = (channel(), channel(), channel());
        let mut plane = Plane::new(switch(), Arc::new(Poller::new().unwrap()), None);
        let carrier = Carrier {
            nic: WIRE,
            vlan: None,
            mtu: 1500,
        };
        plane.set_carrier(WIRE, Some(carrier));
        plane.add(WIRE, Link::Nic, nic).unwrap();
        plane.add(WIRE, Link::Host, host).unwrap();
        let id = plane.attach(WIRE, attached, Rights::of(0), None).unwrap();
        let claim = Claim::port(Protocol::TCP, [0; 4].into(), 80);
        plane.switch().claim(id, claim, false).unwrap();
        // The kernel has a flow too, so that each frame pays for a look-up in that table.
        let mut kernels = Sample::udp("198.51.100.1:53", "198.51.100.2:53")
            .outgoing()
            .frame();
        plane
            .switch()
            .judge(WIRE, Link::Host, &mut kernels, 0, &mut Pool::default());
        let frame = |port| {
            Sample::tcp(
                &format!("198.51.100.2:{port}"),
                "198.51.100.1:80",
                TcpFlags::ACK,
            )
            .payload(&[0; 10])
            .frame()
        };
        let frames = (1..=FLOWS).map(frame).collect();
        Self {
            plane,
            wire,
            endpoint,
            frames,
            batch: Batch::default(),
            pool: Pool::default(),
        }
    }
}

impl InMemory {
    /// Puts a burst of 64-byte frames on the wire.
    pub fn offer(&mut self) {
        for frame in self.frames.iter().cycle().take(BURST) {
            let copy = self.pool.copy(frame, frame.offload);
            self.wire.transmit[0].enqueue(copy, &mut self.pool).unwrap();
        }
        self.wire.transmit[0].flush(&mut self.pool);
    }

    /// Has the switch forward all that is waiting.
    pub fn forward(&mut self) {
        self.plane.wake(0);
        while self.plane.round(0) {}
    }

    /// Empties the endpoint's ring, and returns how many frames were in it.
    pub fn collect(&mut self) -> usize {
        let mut count = 0;
        loop {
            self.endpoint.receive[0]
                .dequeue(&mut self.batch, &mut self.pool)
                .unwrap();
            if self.batch.is_empty() {
                return count;
            }
            count += self.batch.len();
            self.batch
                .drain()
                .for_each(|frame| self.pool.recycle(frame));
        }
    }
}
