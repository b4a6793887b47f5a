//! Two workers whose event loops are stepped by hand, so that one can fall behind.

use std::time::Duration;

use usnet_control::{Claim, Protocol};
use usnet_devices::queue::{BusyPoll, Queues, loopback};
use usnet_packet::host::Addresses;
use usnet_packet::{Batch, Capabilities, Frame, Pool};
use usnet_testkit::frames::{HOST_MAC, Sample, parse_ip, reshape};
use usnetd::dataplane::{InterfaceConfig, Worker, WorkerQueues};
use usnetd::switch::{EndpointId, InterfaceId, Link, Rights, Switch, SwitchSettings};

const WIRE: InterfaceId = InterfaceId(0);
const ENDPOINTS: [EndpointId; 2] = [EndpointId(0), EndpointId(1)];
/// More frames than a hand-off queue holds.
const MANY: usize = 5000;

/// Worker 1 owns all queues. Endpoint `n` has claimed UDP port `1000 + n`.
struct Rig {
    workers: Vec<Worker>,
    wire: Queues,
    endpoints: [Queues; 2],
}

impl Rig {
    fn new() -> Self {
        let settings = SwitchSettings {
            workers: 2,
            ..SwitchSettings::default()
        };
        let rss = usnet_packet::Rss::even(std::hash::RandomState::new());
        let switches = (0..2).map(|number| Switch::for_worker(settings, number, &rss));
        let never = BusyPoll::new(Duration::ZERO);
        let mut workers = Worker::new_group(switches, never, None).unwrap();
        for worker in &mut workers {
            let switch = worker.switch();
            switch.topology.clear_interface(WIRE);
            switch.topology[WIRE].host_macs = vec![HOST_MAC];
            switch.topology.host.replace(Addresses {
                own: vec![([198, 51, 100, 1].into(), 0)],
                ..Addresses::default()
            });
            let config = InterfaceConfig {
                index: 1,
                nic: WIRE,
                vlan: None,
                mtu: 1500,
            };
            worker.set_interface(WIRE, Some(config));
            for port in [1000, 1001] {
                let id = worker.attach(WIRE, Rights::of(0), None);
                let claim = Claim::port(Protocol::UDP, [0; 4].into(), port);
                worker
                    .switch()
                    .claim(id, claim, Default::default())
                    .unwrap();
            }
        }
        let mut join = |link| {
            let [(to, from_far), (to_far, from)] =
                [(); 2].map(|()| loopback(Capabilities::plain(1500), 2 * MANY).unwrap());
            let [near, far] = [(from, to), (from_far, to_far)].map(|(receive, transmit)| Queues {
                receive: vec![receive],
                transmit: vec![transmit],
            });
            for (worker, queues) in workers.iter_mut().zip(WorkerQueues::distribute(near, 1, 2)) {
                worker.add_queues(WIRE, link, queues).unwrap();
            }
            far
        };
        let (wire, endpoints) = (join(Link::Nic), ENDPOINTS.map(Link::Endpoint).map(join));
        Self {
            workers,
            wire,
            endpoints,
        }
    }

    /// A datagram from `endpoint`, in a flow that belongs to `worker`.
    fn datagram(&mut self, endpoint: usize, worker: usize, payload: &[u8]) -> Frame {
        let own = format!("198.51.100.1:{}", 1000 + endpoint);
        let to = |port| Sample::udp(&own, &format!("198.51.100.2:{port}")).outgoing();
        let mut frames = (1..).map(|port: u16| to(port).payload(payload).frame());
        let switch = self.workers[0].switch();
        let is_owned = |frame: &Frame| switch.worker_of(&parse_ip(frame).outbound()) == worker;
        frames.find(is_owned).unwrap()
    }

    fn send(&mut self, endpoint: usize, frame: &Frame, times: usize) {
        let (queue, pool) = (
            &mut self.endpoints[endpoint].transmit[0],
            &mut Pool::default(),
        );
        for _ in 0..times {
            queue
                .enqueue(pool.copy(frame, frame.offload), pool)
                .unwrap();
        }
    }

    fn run(&mut self, numbers: &[usize], milliseconds: u64) {
        (0..3).for_each(|token| self.workers[1].wake(token));
        for &worker in numbers.iter().cycle().take(400) {
            self.workers[worker].poll(Duration::from_millis(milliseconds));
        }
    }

    fn taken_from(&mut self, endpoint: usize) -> usize {
        let counters = self.workers[1].link_counters(WIRE, Link::Endpoint(ENDPOINTS[endpoint]));
        counters.frames.received as usize
    }

    fn drops(&mut self, worker: usize) -> Vec<(&'static str, u64)> {
        let counters = self.workers[worker].counters(WIRE);
        counters.drops().filter(|&(_, count)| count > 0).collect()
    }

    /// The lengths of the frames that were sent to the wire.
    fn sent(&mut self) -> Vec<usize> {
        let (mut lengths, mut batch) = (Vec::new(), Batch::default());
        loop {
            let queue = &mut self.wire.receive[0];
            queue.dequeue(&mut batch, &mut Pool::default()).unwrap();
            if batch.is_empty() {
                return lengths;
            }
            lengths.extend(batch.drain().map(|frame| frame.len()));
        }
    }
}

#[test]
fn a_worker_that_is_behind_slows_only_those_who_feed_it_and_they_lose_nothing() {
    let mut rig = Rig::new();
    let [far, near] = [0, 1].map(|number| rig.datagram(number, number, b"?"));
    rig.send(0, &far, MANY);
    rig.run(&[1], 0);
    let held = rig.taken_from(0);
    assert!((1..MANY / 2).contains(&held), "{held}");

    rig.send(1, &near, MANY);
    rig.run(&[1], 0);
    assert_eq!((rig.taken_from(0), rig.sent().len()), (held, MANY));
    rig.run(&[1], 1);
    assert_eq!(rig.taken_from(0), held + Batch::MAX_FRAMES);
    rig.run(&[0, 1], 1);
    assert_eq!(rig.sent().len(), MANY);
}

#[test]
fn a_handoff_queue_is_bounded_and_what_overruns_it_is_counted() {
    let mut rig = Rig::new();
    let far = rig.datagram(0, 0, b"?");
    rig.send(0, &far, MANY);
    (0..100).for_each(|time| rig.run(&[1], time));
    rig.run(&[0, 1], 100);
    assert_eq!(rig.sent().len(), 4096);
    assert_eq!(rig.drops(1), [("overrun", MANY as u64 - 4096)]);
}

#[test]
fn a_drain_stops_for_the_other_worker_before_it_overruns_the_handoff_queue() {
    let mut rig = Rig::new();
    let far = rig.datagram(0, 0, b"?");
    rig.send(0, &far, MANY);
    let mut stops = 0;
    while !rig.workers[1].drain(ENDPOINTS[0], 0) {
        rig.workers.iter_mut().for_each(|worker| worker.catch_up(0));
        stops += 1;
    }
    rig.workers.iter_mut().for_each(|worker| worker.catch_up(0));
    assert_eq!((stops, rig.sent().len()), (2, MANY));
}

#[test]
fn a_datagram_that_is_sent_in_fragments_is_not_overtaken() {
    for worker in [0, 1] {
        let mut rig = Rig::new();
        let [long, short] = [&[1; 2000][..], b"?"].map(|it| rig.datagram(0, worker, it));
        for frame in reshape::fragments(&long, 7, 1480).iter().chain([&short]) {
            rig.send(0, frame, 1);
        }
        rig.run(&[1, 0], 0);
        assert_eq!(rig.sent(), [1514, 562, short.len()]);
    }
}

#[test]
fn frames_handed_off_from_a_detached_endpoint_are_not_taken_for_its_successors() {
    let mut rig = Rig::new();
    let far = rig.datagram(0, 0, b"?");
    rig.send(0, &far, 1);
    rig.run(&[1], 0);
    for worker in &mut rig.workers {
        worker.detach(WIRE, ENDPOINTS[0], 0);
        let id = worker.attach(WIRE, Rights::of(0), None);
        let claim = Claim::port(Protocol::UDP, [0; 4].into(), 1000);
        worker
            .switch()
            .claim(id, claim, Default::default())
            .unwrap();
    }
    rig.run(&[0, 1], 0);
    assert!(rig.sent().is_empty());
    assert_eq!(rig.drops(0), [("link_error", 1)]);
}

#[test]
fn a_backlog_of_handoffs_does_not_starve_the_workers_own_queues() {
    let mut rig = Rig::new();
    let [far, near] = [(0, &b"far"[..]), (1, b"?")].map(|(at, text)| rig.datagram(at, at, text));
    rig.send(0, &far, 2000);
    rig.run(&[1], 0);
    rig.run(&[0], 0);
    rig.send(1, &near, 1);
    rig.run(&[1], 0);
    let sent = rig.sent();
    let place = sent.iter().position(|&len| len == near.len());
    assert_eq!((sent.len(), place), (2001, Some(4 * Batch::MAX_FRAMES)));
}

impl Rig {
    /// Keeps the wire's queue full of frames in a flow of `worker`, and returns how many batches worker 1
    /// takes in one iteration.
    fn batches_from_wire(&mut self, worker: usize, time: Duration) -> usize {
        let to_us =
            |port| Sample::udp(&format!("198.51.100.2:{port}"), "198.51.100.1:1000").frame();
        let switch = self.workers[0].switch();
        let is_owned = |frame: &Frame| switch.worker_of(&parse_ip(frame).inbound()) == worker;
        let (frame, pool) = (
            (1..999).map(to_us).find(is_owned).unwrap(),
            &mut Pool::default(),
        );
        while (self.wire.transmit[0].enqueue(pool.copy(&frame, frame.offload), pool)).is_ok() {}
        let taken = |it: &mut Worker| it.link_counters(WIRE, Link::Nic).frames.received as usize;
        let before = taken(&mut self.workers[1]);
        self.workers[1].poll(time);
        (taken(&mut self.workers[1]) - before) / Batch::MAX_FRAMES
    }
}

#[test]
fn the_wire_gets_longer_turns_for_a_burst_but_not_for_a_flood_or_for_handoffs() {
    let mut rig = Rig::new();
    let turns = Vec::from_iter((0..600).map(|_| rig.batches_from_wire(1, Duration::ZERO)));
    assert_eq!((turns[0], turns[500], turns[599]), (16, 16, 1));
    assert_eq!(rig.batches_from_wire(1, Duration::from_millis(3)), 4);
    assert_eq!(Rig::new().batches_from_wire(0, Duration::ZERO), 1);
}
