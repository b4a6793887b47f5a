//! Sends a worker's probes and flow checks, and turns what comes back into decisions.

use std::collections::VecDeque;
use std::iter::{self, zip};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;
use std::{io, mem};

use usnet_packet::host::NextHop;
use usnet_packet::probe::{Kind, ProbeResult};
use usnet_packet::{Frame, Tuple};
use usnet_sys::Poller;

use super::lookups::Lookups;
use super::query::{Decision, Denial, PendingQuery, ProbeState, SeenAt};
use super::queue::{QueryQueue, SERIALS};
use super::supervisor_client::{ConnectionScan, RequestQueue};
use crate::dataplane::meta::LinkRef;
use crate::dataplane::transmit::Transmitter;
use crate::host::probe_socket::ProbeSocket;
use crate::ipc::firewall::{Reply, Request, Rules};
use crate::switch::Direction::{self, Inbound, Outbound};
use crate::switch::{Link, Lookup, MAX_WORKERS, Seconds, Switch};

/// The epoll token of the supervisor's socket. Those of the probe sockets follow it.
pub(crate) const FIRST_TOKEN: u64 = u64::MAX - 64;
/// How many queries of each direction are sent in one iteration of the event loop. A query costs as
/// much as forwarding dozens of frames, so without a limit a SYN flood would starve open connections.
const QUERIES_PER_ITERATION: usize = 16;
/// How many packets are read from each probe socket in one iteration.
const READS_PER_ITERATION: usize = 4 * QUERIES_PER_ITERATION;

/// A query's direction and serial number.
type QueryId = (Direction, u32);
type Sockets = Vec<(ProbeSocket, OwnedFd)>;

/// One worker's client of the host's firewall.
pub(crate) struct HostFirewall {
    rules: Rules,
    /// The secret upper half of this worker's tokens, which keeps others from forging results.
    key: u32,
    worker: usize,
    /// Indexed by direction.
    queues: [QueryQueue; 2],
    decided: VecDeque<(PendingQuery, Decision)>,
    pub(crate) lookups: Lookups,
    supervisor: RequestQueue,
    probe_sockets: Sockets,
    /// Bit `n` is set if the socket with the token `FIRST_TOKEN + n` may be readable.
    readable: u64,
    scan: ConnectionScan,
}

impl HostFirewall {
    pub(crate) fn new(key: u32, worker: usize, supervisor: OwnedFd, sockets: Sockets) -> Self {
        Self {
            rules: Rules::UNKNOWN,
            key,
            worker,
            queues: Default::default(),
            decided: VecDeque::new(),
            lookups: Lookups::default(),
            supervisor: RequestQueue::new(supervisor),
            probe_sockets: sockets,
            readable: 1,
            scan: ConnectionScan::default(),
        }
    }

    pub(crate) fn register(&self, poller: &Poller) -> io::Result<()> {
        let probe_sockets = self.probe_sockets.iter().map(|(_, fd)| fd);
        let all = iter::once(&self.supervisor.socket).chain(probe_sockets);
        zip(FIRST_TOKEN.., all).try_for_each(|(token, fd)| poller.watch(fd.as_fd(), token))
    }

    pub(crate) fn wake(&mut self, token: u64) {
        self.readable |= 1 << (token - FIRST_TOKEN);
    }

    /// The token that a query's probe and flow check carry. From the highest bits down, it holds the
    /// key, the serial number, the direction and the worker's number.
    fn token(&self, (direction, serial): QueryId) -> u64 {
        let id = u64::from(serial) * 2 + direction as u64;
        u64::from(self.key) << 32 | (id * MAX_WORKERS as u64) | self.worker as u64
    }

    fn parse_token(&self, token: u64) -> Option<QueryId> {
        let id = token as u32 / MAX_WORKERS as u32;
        let direction = [Inbound, Outbound][id as usize % 2];
        (token >> 32 == u64::from(self.key)).then_some((direction, id / 2 % SERIALS))
    }

    /// Holds a query's frames until it is decided. Gives the query back if there is no room.
    pub(crate) fn hold(&mut self, pending: PendingQuery) -> Option<PendingQuery> {
        self.queues[pending.query.direction as usize].push(pending)
    }

    /// Takes back the inbound frames that are held for a flow, except for SYNs.
    pub(crate) fn take_held_replies(&mut self, tuple: Tuple) -> Option<(LinkRef, Vec<Frame>)> {
        let queue = &mut self.queues[Inbound as usize];
        let mut kinds = [Kind::Ack, Kind::Udp].into_iter();
        kinds.find_map(|kind| queue.take_frames(queue.find(tuple, kind)?))
    }

    /// Holds a frame until the supervisor has made the lookup.
    pub(crate) fn look_up(&mut self, lookup: Lookup, origin: LinkRef, frame: Frame) {
        if self.lookups.hold(lookup, origin, frame) {
            self.supervisor.push(Request::LookUp(lookup));
        }
    }

    /// The request is dropped if the supervisor is behind, since the service repeats it.
    pub(crate) fn resolve(&mut self, hop: NextHop) {
        if !self.supervisor.is_half_backlogged() {
            self.supervisor.push(Request::Resolve(hop));
        }
    }

    pub(crate) fn delete_conntrack(&mut self, wire: Tuple) {
        self.supervisor.push(Request::DeleteConntrack(wire));
    }

    pub(crate) fn refresh_conntrack(&mut self, wire: Tuple) {
        self.supervisor.push(Request::RefreshConntrack(wire));
    }

    /// Sends the next queries, and the requests for the supervisor. While the supervisor has a backlog,
    /// queries wait, because nothing would delete the conntrack entries that their probes create.
    pub(crate) fn send(&mut self, switch: &Switch, tx: &mut Transmitter, time: Duration) {
        let count = QUERIES_PER_ITERATION * usize::from(!self.supervisor.is_backlogged());
        for direction in [Inbound, Outbound] {
            for _ in 0..count {
                let next = self.queues[direction as usize].next_to_send(time);
                let Some(serial) = next else { break };
                self.send_query((direction, serial), switch.topology.kernel_enabled, tx);
            }
        }
        self.scan.step(switch, tx, &mut self.supervisor, time);
        self.supervisor.flush(time);
    }

    fn send_query(&mut self, id: QueryId, kernel_enabled: bool, tx: &mut Transmitter) {
        let (token, (direction, serial)) = (self.token(id), id);
        let Some(pending) = self.queues[direction as usize].get_mut(serial) else {
            return;
        };
        let query = pending.query;
        match direction {
            _ if self.supervisor.is_closed => self.decide(id, Err(Denial::Dropped)),
            _ if !self.rules.filters => self.supervisor.push(pending.flow_check(token, None, tx)),
            Inbound => {
                pending.probe = ProbeState::InFlight;
                let probe = pending.inbound_probe(token, &mut tx.pool);
                tx.send(pending.origin.meta, (Link::Kernel, 0), probe);
                // The write to a TAP runs the rules synchronously, so the result is usually ready.
                // Reading it now saves an iteration.
                let mut sockets = self.probe_sockets.iter();
                if let Some(index) = sockets.position(|(socket, _)| socket.is_for(&query.tuple)) {
                    self.read_probe_socket(index, 1, tx);
                }
            }
            Outbound => {
                // A kernel that is cut off from the wire cannot resolve neighbours, so its probe never
                // reaches the switch. The supervisor's reply then decides alone.
                pending.probe = match kernel_enabled {
                    true => ProbeState::InFlight,
                    false => ProbeState::Passed(query.tuple),
                };
                let check = pending.flow_check(token, Some(query.kind), tx);
                self.supervisor.push(check);
            }
        }
    }

    /// Reads the supervisor's replies and the probe sockets, and denies queries that have timed out.
    pub(crate) fn receive(&mut self, switch: &mut Switch, tx: &Transmitter, time: Duration) {
        let readable = mem::take(&mut self.readable);
        while readable & 1 != 0
            && let Some(replies) = self.supervisor.receive()
        {
            for reply in replies {
                self.handle_reply(reply, switch, time.as_secs() as Seconds);
            }
        }
        for index in 0..self.probe_sockets.len() {
            let bit = 2 << index;
            if readable & bit != 0 && self.read_probe_socket(index, READS_PER_ITERATION, tx) {
                self.readable |= bit;
            }
        }
        for queue in &mut self.queues {
            while let Some(failed) = queue.take_failed(time) {
                self.decided.push_back((failed, Err(Denial::Dropped)));
            }
        }
    }

    fn handle_reply(&mut self, reply: Reply, switch: &mut Switch, now: Seconds) {
        match reply {
            Reply::Rules(rules) => {
                if mem::replace(&mut self.rules, rules).route_changes != rules.route_changes {
                    self.scan.is_check_due = true;
                }
                switch.topology.has_firewall = rules.filters || rules.routes;
            }
            Reply::Socket(tuple, connection) => {
                switch.sync_kernel_flows(connection.as_slice(), true, now);
                self.lookups.finish(Lookup::Socket(tuple));
            }
            Reply::Route(route, is_confirmed) => {
                if is_confirmed {
                    switch.topology.routes.confirm(&route, now);
                }
                self.lookups.finish(Lookup::Route(route));
            }
            Reply::Disconnect(tuple) => switch.connections.ban(&tuple, now),
            Reply::Passed(token) | Reply::Dropped(token) | Reply::Forbidden(token) => {
                let Some(id @ (direction, serial)) = self.parse_token(token) else {
                    return;
                };
                let decision = match (reply, self.queues[direction as usize].get_mut(serial)) {
                    (Reply::Passed(_), Some(it)) if it.probe != ProbeState::InFlight => {
                        Ok(it.admission(None))
                    }
                    // A rule that rejects TCP also drops the probe, so wait for its RST or ICMP error.
                    (Reply::Dropped(_), Some(it)) if it.query.kind == Kind::Udp => {
                        Err(Denial::Dropped)
                    }
                    (Reply::Forbidden(_), _) => Err(Denial::Forbidden),
                    _ => return,
                };
                self.decide(id, decision);
            }
        }
    }

    /// Reads at most `count` packets. Returns whether the socket may have more.
    fn read_probe_socket(&mut self, index: usize, count: usize, tx: &Transmitter) -> bool {
        for _ in 0..count {
            let (socket, fd) = &self.probe_sockets[index];
            match socket.receive(fd.as_fd()) {
                Ok(Some(result)) => self.handle_result(result, SeenAt::RawSocket, tx),
                Ok(None) => {}
                Err(_) => return false,
            }
        }
        true
    }

    /// The query that a packet from the kernel is about.
    fn identify(&self, result: ProbeResult, seen_at: SeenAt) -> Option<QueryId> {
        let tuple = match result {
            ProbeResult::Probe { token, .. }
            | ProbeResult::EchoReply { token }
            | ProbeResult::Error { token, .. } => return self.parse_token(token),
            ProbeResult::Reset(tuple) | ProbeResult::SynAck(tuple) => tuple,
        };
        // A TCP response has no token. The kernel sends its response to an inbound probe towards the
        // wire, and loops its response to an outbound probe back.
        let (direction, tuple) = match seen_at {
            SeenAt::Egress(_) => (Inbound, tuple),
            SeenAt::RawSocket => (Outbound, tuple.reversed()),
        };
        let find = |kind| self.queues[direction as usize].find(tuple, kind);
        Some((direction, find(Kind::Syn).or_else(|| find(Kind::Ack))?))
    }

    pub(crate) fn handle_result(&mut self, result: ProbeResult, at: SeenAt, tx: &Transmitter) {
        if let Some(id @ (direction, serial)) = self.identify(result, at)
            && let token = self.token(id)
            && let Some(pending) = self.queues[direction as usize].get_mut(serial)
            && let Some(decision) = pending.handle_result(result, at)
        {
            // The kernel delivers an inbound probe even if the route to its source is a reject route.
            if decision.is_ok() && direction == Inbound && self.rules.routes {
                self.supervisor.push(pending.flow_check(token, None, tx));
            } else {
                self.decide(id, decision);
            }
        }
    }

    fn decide(&mut self, (direction, serial): QueryId, decision: Decision) {
        let pending = match decision {
            Ok(_) => self.queues[direction as usize].take_admitted(serial),
            Err(_) => self.queues[direction as usize].take(serial),
        };
        self.decided.extend(pending.map(|it| (it, decision)));
    }

    #[inline]
    pub(crate) fn has_decisions(&self) -> bool {
        !self.decided.is_empty() || self.lookups.has_ready()
    }

    /// Takes the next decided query, and deletes its probe's conntrack entry unless the flow needs it.
    pub(crate) fn next_decision(&mut self, switch: &Switch) -> Option<(PendingQuery, Decision)> {
        let (pending, decision) = self.decided.pop_front()?;
        if let Some(observer) = &pending.observer {
            let _ = observer.send(decision);
        }
        let mut decision = decision.and_then(|it| pending.forbid_dnat_to_kernel(it, switch));
        let query = pending.query;
        match (&mut decision, pending.probe) {
            // A TCP connection keeps its entry, for rules that count connections and for the next
            // daemon. An outbound UDP flow keeps it so that NAT gives its port to no other flow.
            (Ok(admission), _) => {
                let holds_port = query.direction == Outbound && admission.translation.is_some();
                if admission.in_conntrack && query.kind != Kind::Syn && !holds_port {
                    admission.in_conntrack = false;
                    self.delete_conntrack(admission.wire_tuple());
                }
            }
            (Err(_), ProbeState::Passed(_)) => self.delete_conntrack(query.tuple),
            (Err(_), _) => {}
        }
        Some((pending, decision))
    }

    /// When [`Self::receive`] and [`Self::send`] must run again at the latest.
    pub(crate) fn deadline(&self) -> Option<Duration> {
        let queues = &self.queues;
        let has_work = self.readable != 0
            || self.lookups.has_ready()
            || (queues.iter().any(|it| it.has_unsent()) && !self.supervisor.is_backlogged())
            || (self.scan.is_active() && self.supervisor.is_nearly_empty());
        let own = [has_work.then_some(Duration::ZERO), self.supervisor.deadline];
        let timeouts = queues.iter().map(|queue| queue.deadline());
        timeouts.chain(own).flatten().min()
    }
}
