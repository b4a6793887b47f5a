//! Two hosts, a simulated path each way between them, and checked streams over it.

use std::collections::BTreeMap;

use usnet_packet::{ECN_MASK, ETHERNET_HEADER_LEN, checksum, protocol};
use usnet_testkit::frames::repair_checksum;

use super::*;

/// More than any test gets through.
pub(super) const ENDLESS: usize = usize::MAX;

/// What happens to packets in one direction.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Conditions {
    pub(super) delay: Duration,
    /// Bits a second, and the longest that a packet may queue for them before it is dropped.
    pub(super) bottleneck: Option<(u64, Duration)>,
    /// A packet that would queue for longer than this gets a congestion mark, if it allows one.
    pub(super) marks_after: Option<Duration>,
    /// Probabilities for each packet. A reordered one is delayed by up to a quarter more.
    pub(super) loss: f64,
    pub(super) duplication: f64,
    pub(super) reordering: f64,
    /// The MTU of a link on the way, and whether its router sends ICMP errors.
    pub(super) narrow: Option<(u16, bool)>,
    /// The kinds of TCP option that a middlebox strips from SYNs.
    pub(super) stripped: &'static [u8],
}

#[derive(Default)]
pub(super) struct Pipe {
    pub(super) conditions: Conditions,
    /// By their time of arrival, and then of sending.
    travelling: BTreeMap<(Instant, u64), Frame>,
    count: u64,
    free_at: Option<Instant>,
    /// The bytes of payload sent, and the largest payload that has passed the MTU check.
    pub(super) offered: usize,
    pub(super) largest: usize,
    /// How many packets were too big, and how many the bottleneck has dropped or marked.
    pub(super) too_big: usize,
    pub(super) overflows: usize,
    pub(super) marks: usize,
    /// How long the latest packet has queued.
    pub(super) queueing: Duration,
}

impl Pipe {
    /// Returns the ICMP error that a router sends back, if any.
    fn send(&mut self, now: Instant, frame: Frame, random: &mut fastrand::Rng) -> Option<Frame> {
        let (conditions, mut seen) = (self.conditions, SentSegment::new(frame));
        self.offered += seen.len;
        if let Some((mtu, sends_icmp)) = conditions
            .narrow
            .filter(|&(mtu, _)| seen.frame.len() - ETHERNET_HEADER_LEN > mtu.into())
        {
            let mut error = Sample::too_big(parse_ip(&seen.frame).destination, &seen.frame, mtu);
            error.macs = (
                seen.frame[..6].try_into().unwrap(),
                seen.frame[6..12].try_into().unwrap(),
            );
            self.too_big += 1;
            return sends_icmp.then(|| error.frame());
        }
        self.largest = self.largest.max(seen.len);
        if seen.flags & SYN != 0 {
            strip(&mut seen.frame, conditions.stripped);
        }
        let mut leaves = now;
        if let Some((rate, queue)) = conditions.bottleneck {
            let start = self.free_at.map_or(now, |free_at| free_at.max(now));
            self.queueing = start - now;
            if self.queueing > queue {
                self.overflows += 1;
                return None;
            }
            if conditions.marks_after.is_some_and(|it| self.queueing > it) {
                self.marks += usize::from(mark(&mut seen.frame));
            }
            leaves = *self
                .free_at
                .insert(start + Duration::from_micros(seen.frame.len() as u64 * 8_000_000 / rate));
        }
        let copy = (random.f64() < conditions.duplication)
            .then(|| Pool::default().copy(&seen.frame, seen.frame.offload));
        for frame in [seen.frame].into_iter().chain(copy) {
            let late = if random.f64() < conditions.reordering {
                conditions.delay * random.u32(1..=8) / 32
            } else {
                Duration::ZERO
            };
            if random.f64() >= conditions.loss {
                self.arrive_at(leaves + conditions.delay + late, frame);
            }
        }
        None
    }

    fn arrive_at(&mut self, time: Instant, frame: Frame) {
        self.count += 1;
        self.travelling.insert((time, self.count), frame);
    }
}

/// Sets "congestion experienced", and returns whether the packet allows that.
fn mark(frame: &mut Frame) -> bool {
    let ip = parse_ip(frame);
    let is_capable = ip.traffic_class(frame) & ECN_MASK != 0;
    let header = &mut frame[ETHERNET_HEADER_LEN..];
    if is_capable && ip.source.is_ipv4() {
        header[1] |= ECN_MASK;
        header[10..12].fill(0);
        let sum = !checksum::sum(&header[..20]);
        header[10..12].copy_from_slice(&sum.to_be_bytes());
    } else if is_capable {
        header[1] |= ECN_MASK << 4;
    }
    is_capable
}

fn strip(frame: &mut Frame, kinds: &[u8]) {
    let start = parse_ip(frame).segment().start;
    let mut at = start + 20;
    while let Some(&[kind @ 2..=u8::MAX, len]) = frame.get(at..at + 2) {
        if kinds.contains(&kind) {
            frame[at..][..len.into()].fill(1);
        }
        at += usize::from(len);
    }
    repair_checksum(frame, start, 16, protocol::TCP);
}

/// One end of a connection: a program that writes so much, and checks all that it reads.
#[derive(Default)]
pub(super) struct End {
    pub(super) socket: Option<Rc<Socket>>,
    pub(super) to_write: usize,
    pub(super) written: usize,
    pub(super) read: usize,
    /// While this is set, it does not read.
    pub(super) paused: bool,
    pub(super) keeps_open: bool,
    finished: bool,
    at_end: bool,
}

impl End {
    fn work(&mut self, host: &Host, buffer: &mut [u8]) {
        let Some(socket) = self
            .socket
            .as_ref()
            .filter(|socket| host.connected(socket).map(Result::unwrap).is_some())
        else {
            return;
        };
        while self.written < self.to_write {
            match host
                .write(socket, pattern(self.written, self.to_write - self.written))
                .unwrap()
            {
                0 => break,
                len => self.written += len,
            }
        }
        if self.written == self.to_write
            && !self.keeps_open
            && !std::mem::replace(&mut self.finished, true)
        {
            host.shutdown_write(socket);
        }
        while let Some(len) = (!self.paused && !self.at_end)
            .then(|| host.read_into(socket, buffer))
            .flatten()
            .map(Result::unwrap)
        {
            assert!(
                buffer[..len] == *pattern(self.read, len),
                "a wrong byte after {}",
                self.read
            );
            (self.read, self.at_end) = (self.read + len, len == 0);
        }
        if self.finished && self.at_end {
            host.close(self.socket.take().unwrap());
        }
    }
}

/// In each pair, the server comes first and the client second.
pub(super) struct Network {
    pub(super) hosts: [Host; 2],
    /// The path from each host to the other.
    pub(super) pipes: [Pipe; 2],
    pub(super) connections: Vec<[End; 2]>,
    random: fastrand::Rng,
    buffer: Vec<u8>,
}

impl Network {
    pub(super) fn new(
        [server, client]: [&str; 2],
        setup: Setup,
        conditions: Conditions,
        seed: u64,
    ) -> Self {
        Self {
            hosts: [
                Host::new([server, client], [HOST_MAC, PEER_MAC], setup),
                Host::new([client, server], [PEER_MAC, HOST_MAC], setup),
            ],
            pipes: [(); 2].map(|()| Pipe {
                conditions,
                ..Pipe::default()
            }),
            connections: Vec::new(),
            random: fastrand::Rng::with_seed(seed),
            buffer: vec![0; CHUNK],
        }
    }

    /// Opens a connection on which each end writes so many bytes.
    pub(super) fn connect(&mut self, lens: [usize; 2]) -> &mut [End; 2] {
        let mut ends = lens.map(|to_write| End {
            to_write,
            ..End::default()
        });
        ends[1].socket = self.hosts[1].connect(&[self.connections.len() as u16 + 1]);
        self.connections.push_mut(ends)
    }

    /// Does what is due now, and returns when more is.
    fn step(&mut self) -> Option<Instant> {
        let now = self.hosts[0].now;
        for side in 0..2 {
            let arrived = self.pipes[1 - side]
                .travelling
                .extract_if(..=(now, u64::MAX), |_, _| true);
            self.hosts[side].deliver(arrived.map(|(_, frame)| frame));
        }
        while let Some(socket) = self.hosts[0].accept() {
            let index = usize::from(socket.path.tuple.remote_port) - 1;
            self.connections[index][0].socket = Some(socket);
        }
        let mut deadlines = Vec::new();
        for (side, host) in self.hosts.iter_mut().enumerate() {
            host.run_timers();
            self.connections
                .iter_mut()
                .for_each(|ends| ends[side].work(host, &mut self.buffer));
            deadlines.extend(host.run_timers());
            for frame in host.take_sent() {
                if let Some(error) = self.pipes[side].send(now, frame, &mut self.random) {
                    self.pipes[1 - side].arrive_at(now + self.pipes[side].conditions.delay, error);
                }
            }
        }
        deadlines.extend(
            self.pipes
                .iter()
                .filter_map(|pipe| Some(pipe.travelling.first_key_value()?.0.0)),
        );
        deadlines.into_iter().min()
    }

    /// Runs until `done`, but for no longer than `time`, and returns how long that was.
    pub(super) fn run_until(
        &mut self,
        time: Duration,
        mut done: impl FnMut(&Self) -> bool,
    ) -> Duration {
        let start = self.hosts[0].now;
        loop {
            let next = self
                .step()
                .map_or(start + time, |next| next.min(start + time));
            if done(self) || self.hosts[0].now == start + time {
                return self.hosts[0].now - start;
            }
            self.hosts.iter_mut().for_each(|host| host.now = next);
        }
    }

    pub(super) fn run(&mut self, seconds: u64) {
        self.run_until(Duration::from_secs(seconds), |_| false);
    }

    /// The bits a second that each connection's client reads in the next so many seconds.
    pub(super) fn rates(&mut self, seconds: u64) -> Vec<f64> {
        let before = Vec::from_iter(self.connections.iter().map(|ends| ends[1].read));
        self.run(seconds);
        let read =
            (self.connections.iter().zip(before)).map(|(ends, before)| ends[1].read - before);
        read.map(|bytes| bytes as f64 * 8.0 / seconds as f64)
            .collect()
    }

    /// Runs until every stream has been read to its end, and returns how long that took.
    pub(super) fn complete(&mut self) -> Duration {
        let is_complete =
            |network: &Self| network.connections.iter().flatten().all(|end| end.at_end);
        let took = self.run_until(Duration::from_secs(3600), is_complete);
        for [server, client] in &self.connections {
            assert_eq!(
                (server.read, client.read),
                (client.to_write, server.to_write),
                "after {took}"
            );
        }
        assert!(is_complete(self));
        took
    }
}

pub(super) fn delay(milliseconds: u64) -> Conditions {
    Conditions {
        delay: Duration::from_millis(milliseconds),
        ..Conditions::default()
    }
}
