//! A forwarder's workers between shared rings, with no kernel on the frames' path.

use std::hash::{BuildHasherDefault, DefaultHasher};
use std::net::SocketAddr;
use std::time::Duration;

use usnet_control::{Claim, Protocol};
use usnet_devices::channel::ring;
use usnet_devices::queue::{BusyPoll, Queues, Receive, Transmit};
use usnet_packet::host::Addresses;
use usnet_packet::{Batch, Capabilities, Offload, Pool, Rss, TcpFlags};
use usnet_testkit::frames::{HOST_MAC, Sample, parse_ip};
use usnetd::dataplane::{Activity, InterfaceConfig, Worker, WorkerQueues};
use usnetd::switch::{Arrival, InterfaceId, Link, Rights, Switch, SwitchSettings};

/// How many frames [`InMemory::offer`] sends.
pub const BURST: usize = 512;
/// The only interface.
pub const WIRE: InterfaceId = InterfaceId(0);

/// A switch for a host that has 198.51.100.1 and 2001:db8::1.
pub fn switch() -> Switch {
    switch_of(0, 1)
}

fn switch_of(worker: usize, workers: usize) -> Switch {
    let mut switch = Switch::for_worker(
        SwitchSettings {
            workers,
            ..SwitchSettings::default()
        },
        worker,
        &Rss::even(BuildHasherDefault::<DefaultHasher>::new()),
    );
    switch.topology.clear_interface(WIRE);
    switch.topology[WIRE].host_macs = vec![HOST_MAC];
    switch.topology.host.replace(Addresses {
        own: crate::rig::SERVER.map(|address| (address, 0)).into(),
        ..Addresses::default()
    });
    switch
}

/// The incoming traffic, spread randomly over this many connections.
#[derive(Clone, Copy)]
pub enum Traffic {
    /// For an endpoint's port. The switch tracks the connections, but checks no checksum or window.
    Claimed(u32),
    /// For connections that the kernel opened. The switch checks checksums and windows.
    Tracked(u32),
}

/// One worker, and the far ends of its NIC link and of the link that the frames are for.
pub struct InMemory {
    worker: Worker,
    wire: Box<dyn Transmit>,
    receiver: Box<dyn Receive>,
    /// The frames to offer, repeated endlessly.
    frames: std::iter::Cycle<std::vec::IntoIter<[u8; 64]>>,
    batch: Batch,
    pool: Pool,
}

/// Each worker's queues of a link, and the link's far end.
fn channel(workers: usize) -> (Vec<WorkerQueues>, Queues) {
    let link = Capabilities::offloading(1500);
    let (near, layout, descriptors) = ring::create(workers, link).unwrap();
    (
        WorkerQueues::distribute(near, 0, workers),
        ring::open(layout, descriptors, link).unwrap(),
    )
}

/// Plays a handshake that `owner` begins, and returns an incoming data segment of that connection.
fn connect(switch: &mut Switch, number: u32, (owner, port): (Link, u16)) -> [u8; 64] {
    let peer = SocketAddr::from((
        [203, 0, 113, (1 + number % 250) as u8],
        1 + (number / 250) as u16,
    ));
    let (peer, host) = (peer.to_string(), format!("198.51.100.1:{port}"));
    let inbound = |flags| Sample::tcp(&peer, &host, flags);
    let outbound = |flags| Sample::tcp(&host, &peer, flags).outgoing();
    let handshake = [
        (owner, outbound(TcpFlags::SYN).numbers(0, 0)),
        (
            Link::Nic,
            inbound(TcpFlags::SYN | TcpFlags::ACK).numbers(0, 1),
        ),
        (owner, outbound(TcpFlags::ACK).numbers(1, 1)),
    ];
    for (from, segment) in handshake {
        switch.classify(
            Arrival::new(WIRE, from, 0),
            &mut segment.frame(),
            &mut Pool::default(),
        );
    }
    let data = inbound(TcpFlags::ACK)
        .numbers(1, 1)
        .payload(&[0; 10])
        .frame();
    (*data).try_into().unwrap()
}

impl InMemory {
    /// A single worker.
    pub fn new(traffic: Traffic) -> Self {
        Self::workers(1, traffic, true).remove(0)
    }

    /// `count` workers, each with a queue of each link. If the NIC `steers`, each worker receives
    /// only its own flows; otherwise it receives any, and hands the others off.
    pub fn workers(count: usize, traffic: Traffic, steers: bool) -> Vec<Self> {
        let switches = (0..count).map(|number| switch_of(number, count));
        let never = BusyPoll::new(Duration::ZERO);
        let workers = Worker::new_group(switches, never, None).unwrap();
        let [
            (mut nic, mut wire),
            (mut host, kernel),
            (mut attached, endpoint),
        ] = [count; 3].map(channel);
        let (flows, mut receiver) = match traffic {
            Traffic::Claimed(flows) => (flows, endpoint),
            Traffic::Tracked(flows) => (flows, kernel),
        };
        let connect_queues = |(number, mut worker): (usize, Worker)| {
            let config = InterfaceConfig {
                nic: WIRE,
                vlan: None,
                index: 1,
                mtu: 1500,
            };
            worker.set_interface(WIRE, Some(config));
            let id = worker.attach(WIRE, Rights::of(0), None);
            for (link, queues) in [
                (Link::Nic, &mut nic),
                (Link::Kernel, &mut host),
                (Link::Endpoint(id), &mut attached),
            ] {
                worker.add_queues(WIRE, link, queues.remove(0)).unwrap();
            }
            let (switch, claim) = (
                worker.switch(),
                Claim::port(Protocol::TCP, [0; 4].into(), 80),
            );
            switch.claim(id, claim, Default::default()).unwrap();
            let end = match traffic {
                Traffic::Claimed(_) => (Link::Endpoint(id), 80),
                Traffic::Tracked(_) => (Link::Kernel, 40_000),
            };
            let mut frames = Vec::from_iter((0..flows).map(|number| connect(switch, number, end)));
            frames
                .retain(|frame| !steers || switch.worker_of(&parse_ip(frame).inbound()) == number);
            let mut random = fastrand::Rng::with_seed(1);
            let drawn =
                (0..4 * frames.len().max(BURST)).map(|_| frames[random.usize(..frames.len())]);
            Self {
                worker,
                wire: wire.transmit.remove(0),
                receiver: receiver.receive.remove(0),
                frames: Vec::from_iter(drawn).into_iter().cycle(),
                batch: Batch::default(),
                pool: Pool::default(),
            }
        };
        workers
            .into_iter()
            .enumerate()
            .map(connect_queues)
            .collect()
    }

    /// Puts a burst of 64-byte frames on the wire.
    pub fn offer(&mut self) {
        for frame in self.frames.by_ref().take(BURST) {
            let copy = self.pool.copy(&frame, Offload::Unverified);
            self.wire.enqueue(copy, &mut self.pool).unwrap();
        }
        self.wire.flush(&mut self.pool);
    }

    /// Has the switch forward all that is waiting.
    pub fn forward(&mut self) {
        self.worker.wake(0);
        while self.worker.poll(Duration::ZERO) != Activity::Idle {}
    }

    /// Empties the receiver's ring, and returns how many frames were in it.
    pub fn collect(&mut self) -> usize {
        let mut count = 0;
        loop {
            self.receiver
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
