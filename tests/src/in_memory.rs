//! The switch between shared rings, with no kernel on the frames' path.

use std::net::SocketAddr;
use std::sync::Arc;

use usnet_devices::control::{Claim, Protocol};
use usnet_devices::os::Poller;
use usnet_devices::os::network::Addresses;
use usnet_devices::packet::TcpFlags;
use usnet_devices::queue::{Batch, Capabilities, Queues};
use usnet_devices::testing::{HOST_MAC, Sample};
use usnet_devices::{Offload, Pool, ring};
use usnetd::forwarder::{Carrier, Plane};
use usnetd::switch::{InterfaceId, Link, Rights, Settings, Switch};

/// How many frames [`InMemory::offer`] sends.
pub const BURST: usize = 512;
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

/// What comes from the wire, on so many connections at random.
#[derive(Clone, Copy)]
pub enum Traffic {
    /// For an endpoint's port.
    Claimed(u32),
    /// For the kernel, which has made the connections. Their checksums and windows are checked.
    Tracked(u32),
}

/// A plane, and the far ends of its NIC link and of the link that the frames are for.
pub struct InMemory {
    plane: Plane,
    wire: Queues,
    receiver: Queues,
    /// In the order in which they are offered, again and again.
    frames: std::iter::Cycle<std::vec::IntoIter<[u8; 64]>>,
    batch: Batch,
    pool: Pool,
}

fn channel() -> (Queues, Queues) {
    let link = Capabilities::offloading(1500);
    let (near, layout, descriptors) = ring::create(1, link).unwrap();
    (near, ring::open(layout, descriptors, link).unwrap())
}

impl InMemory {
    /// Either way the kernel has a flow, so that each frame pays for a look-up in that table.
    pub fn new(traffic: Traffic) -> Self {
        let ((nic, wire), (host, kernel), (attached, endpoint)) = (channel(), channel(), channel());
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
        let pool = &mut Pool::default();
        let mut connect = |number: u32, port| {
            let peer = SocketAddr::from((
                [203, 0, 113, (1 + number % 250) as u8],
                1 + (number / 250) as u16,
            ));
            let (peer, host) = (peer.to_string(), format!("198.51.100.1:{port}"));
            let inbound = |flags| Sample::tcp(&peer, &host, flags);
            let outbound = |flags| Sample::tcp(&host, &peer, flags).outgoing();
            let handshake = [
                (Link::Host, outbound(TcpFlags::SYN).numbers(0, 0)),
                (
                    Link::Nic,
                    inbound(TcpFlags::SYN | TcpFlags::ACK).numbers(0, 1),
                ),
                (Link::Host, outbound(TcpFlags::ACK).numbers(1, 1)),
            ];
            for (from, segment) in handshake.into_iter().filter(|_| port != 80) {
                plane
                    .switch()
                    .judge(WIRE, from, &mut segment.frame(), 0, pool);
            }
            let data = inbound(TcpFlags::ACK)
                .numbers(1, 1)
                .payload(&[0; 10])
                .frame();
            <[u8; 64]>::try_from(&*data).unwrap()
        };
        connect(0, 40_001);
        let (flows, port, receiver) = match traffic {
            Traffic::Claimed(flows) => (flows, 80, endpoint),
            Traffic::Tracked(flows) => (flows, 40_000, kernel),
        };
        let frames = Vec::from_iter((0..flows).map(|number| connect(number, port)));
        let mut dice = fastrand::Rng::with_seed(1);
        let drawn = (0..4 * frames.len().max(BURST)).map(|_| frames[dice.usize(..frames.len())]);
        Self {
            plane,
            wire,
            receiver,
            frames: Vec::from_iter(drawn).into_iter().cycle(),
            batch: Batch::default(),
            pool: Pool::default(),
        }
    }

    /// Puts a burst of 64-byte frames on the wire.
    pub fn offer(&mut self) {
        for frame in self.frames.by_ref().take(BURST) {
            let copy = self.pool.copy(&frame, Offload::Unverified);
            self.wire.transmit[0].enqueue(copy, &mut self.pool).unwrap();
        }
        self.wire.transmit[0].flush(&mut self.pool);
    }

    /// Has the switch forward all that is waiting.
    pub fn forward(&mut self) {
        self.plane.wake(0);
        while self.plane.round(0) {}
    }

    /// Empties the receiver's ring, and returns how many frames were in it.
    pub fn collect(&mut self) -> usize {
        let mut count = 0;
        loop {
            self.receiver.receive[0]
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
