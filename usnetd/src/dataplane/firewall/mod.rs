//! Asks the host's firewall about new flows, without the kernel seeing any packet of a peer's.
//!
//! For an inbound flow the worker gives the kernel a probe, as if from the wire. If a raw socket gets
//! it, the input rules have let it pass. For an outbound flow the supervisor sends the probe, and it has
//! passed the output rules if it comes to the switch. Either way the probe shows what NAT does. The
//! supervisor also checks the routes and IPsec policies, where there are any that forbid something.

mod answers;
mod link;
mod questions;
mod review;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use crate::host::probe_socket::ProbeSocket;
use usnet_packet::probe::{Kind, Probe};
use usnet_packet::{ETHERNET_HEADER_LEN, Tuple, write_ethernet_header};
use usnet_packet::{Frame, Offload, Pool};
use usnet_sys::Poller;

use super::outlet::Outlets;
use super::sack::Label;
use crate::ipc::firewall::{FlowCheck, Request, Rules};
use crate::switch::MAX_WORKERS;
use crate::switch::{Admission, Direction, FirewallQuery, Link, Switch};
pub(super) use answers::Sighted;
use link::SupervisorLink;
pub(super) use questions::Question;
use questions::{Questions, SERIALS};
use review::Review;

/// The poller's tokens from here up are for the supervisor's socket, and then for the raw sockets.
pub(super) const FIRST_TOKEN: u64 = u64::MAX - 64;
/// How many questions of each direction are asked in a round. A question costs as much as some dozen
/// frames, so a flood of them leaves the open connections their share.
const QUESTIONS_A_ROUND: usize = 16;
const DIRECTIONS: [Direction; 2] = [Direction::Inbound, Direction::Outbound];

/// A question's direction and serial number.
type QuestionId = (Direction, u32);

/// What the host's firewall has said.
#[derive(Clone, Copy, Debug)]
pub(super) enum Outcome {
    Admitted(Admission),
    /// A rule has dropped the probe, or the kernel could not be asked.
    Dropped,
    /// A rule has answered it with a reset.
    Reset,
    /// A rule has answered it with an ICMP error of this type and code.
    Error([u8; 2]),
    /// A route or an IPsec policy forbids the flow.
    Forbidden,
}

/// One worker's dealings with the host's firewall.
pub(super) struct Firewall {
    /// The secret first half of this worker's tokens.
    key: u32,
    worker: usize,
    /// Whether the kernel's packets reach the switch. Otherwise it cannot find its neighbours, and no
    /// outbound probe leaves it.
    has_kernel: bool,
    rules: Rules,
    supervisor: SupervisorLink,
    probe_sockets: Vec<(ProbeSocket, OwnedFd)>,
    /// A bit for each of the poller's tokens that may have something to read.
    readable: u64,
    /// By direction.
    questions: [Questions; 2],
    review: Review,
    /// The questions that are answered, and whose frames are still to be dealt with.
    pub(super) decided: Vec<(Question, Outcome)>,
}

impl Firewall {
    pub(super) fn new(
        key: u32,
        switch: &Switch,
        supervisor: OwnedFd,
        probe_sockets: Vec<(ProbeSocket, OwnedFd)>,
        poller: &Poller,
    ) -> io::Result<Self> {
        let sockets = [&supervisor]
            .into_iter()
            .chain(probe_sockets.iter().map(|it| &it.1));
        for (token, socket) in (FIRST_TOKEN..).zip(sockets) {
            poller.watch(socket.as_fd(), token)?;
        }
        Ok(Self {
            key,
            worker: switch.worker(),
            has_kernel: switch.has_kernel(),
            rules: Rules::UNKNOWN,
            supervisor: SupervisorLink::new(supervisor),
            probe_sockets,
            readable: 1,
            questions: Default::default(),
            review: Review::default(),
            decided: Vec::new(),
        })
    }

    pub(super) fn wake(&mut self, token: u64) {
        self.readable |= 1 << (token - FIRST_TOKEN);
    }

    /// Queues a question. Gives it back if there is no room.
    pub(super) fn ask(&mut self, question: Question) -> Option<Question> {
        self.questions[question.query.direction as usize].add(question)
    }

    /// Gives back the inbound frames that are held for a flow, other than a SYN.
    pub(super) fn release(&mut self, tuple: Tuple) -> Option<(Label, Vec<Frame>)> {
        let questions = &mut self.questions[Direction::Inbound as usize];
        [Kind::Ack, Kind::Udp]
            .into_iter()
            .find_map(|kind| questions.take_frames(questions.serial_of(tuple, kind)?))
    }

    pub(super) fn forget(&mut self, wire: Tuple) {
        self.supervisor.request(Request::DeleteConntrack(wire));
    }

    pub(super) fn refresh(&mut self, wire: Tuple) {
        self.supervisor.request(Request::RefreshConntrack(wire));
    }

    /// After the key come the serial number, the direction, and the worker's number.
    fn token(&self, (direction, serial): QuestionId) -> u64 {
        let rest = (u64::from(serial) * 2 + direction as u64) * MAX_WORKERS as u64;
        u64::from(self.key) << 32 | rest | self.worker as u64
    }

    fn question_with(&mut self, token: u64) -> Option<(QuestionId, &mut Question)> {
        (token >> 32 == u64::from(self.key)).then_some(())?;
        let rest = token as u32 / MAX_WORKERS as u32;
        let (direction, serial) = (DIRECTIONS[rest as usize % 2], rest / 2 % SERIALS);
        let question = self.questions[direction as usize].get_mut(serial)?;
        Some(((direction, serial), question))
    }

    fn decide(&mut self, (direction, serial): QuestionId, outcome: Outcome) {
        let questions = &mut self.questions[direction as usize];
        let question = match outcome {
            Outcome::Admitted(_) => questions.take_admitted(serial),
            _ => questions.take(serial),
        };
        self.decided.extend(question.map(|it| (it, outcome)));
    }

    /// Asks the next questions, and sends the supervisor what has gathered. While that is behind they
    /// wait, since nobody would take their probes' entries out of conntrack.
    pub(super) fn send_questions(
        &mut self,
        switch: &Switch,
        outlets: &mut Outlets,
        pool: &mut Pool,
        time: Duration,
    ) {
        let count = QUESTIONS_A_ROUND * usize::from(self.supervisor.keeps_up());
        for direction in DIRECTIONS {
            for _ in 0..count {
                let Some(serial) = self.questions[direction as usize].next_to_ask(time) else {
                    break;
                };
                self.send_question((direction, serial), outlets, pool);
            }
        }
        self.review
            .step(switch, outlets, &mut self.supervisor, time);
        self.supervisor.flush(time);
    }

    fn send_question(&mut self, id: QuestionId, outlets: &mut Outlets, pool: &mut Pool) {
        let (token, has_filters, (direction, serial)) = (self.token(id), self.rules.filters, id);
        let Some(question) = self.questions[direction as usize].get_mut(serial) else {
            return;
        };
        match direction {
            _ if self.supervisor.is_broken() => self.decide(id, Outcome::Dropped),
            Direction::Inbound if has_filters => {
                question.awaits_probe = true;
                let (probe, tuple) = (inbound_probe(question, token, pool), question.query.tuple);
                outlets.send(question.label.lane, Link::Host, 0, probe, pool);
                // A TAP's write runs the rules, so the answer is usually there, and saves a round.
                if let Some(place) = self.probe_sockets.iter().position(|it| it.0.is_for(&tuple)) {
                    self.read_witness(place, 1, outlets);
                }
            }
            Direction::Inbound => self
                .supervisor
                .request(check(question, token, None, outlets)),
            Direction::Outbound => {
                question.awaits_probe = has_filters && self.has_kernel;
                question.seen = (has_filters && !self.has_kernel).then_some(question.query.tuple);
                let probe = has_filters.then_some(question.query.kind);
                self.supervisor
                    .request(check(question, token, probe, outlets));
            }
        }
    }

    /// When the next round must come at the latest.
    pub(super) fn deadline(&self) -> Option<Duration> {
        let is_busy = self.readable != 0
            || (self.questions.iter().any(Questions::has_unasked) && self.supervisor.keeps_up())
            || (self.review.is_under_way() && self.supervisor.has_time_to_spare());
        let timeouts = self.questions.iter().filter_map(Questions::deadline);
        timeouts
            .chain(self.supervisor.deadline())
            .chain(is_busy.then_some(Duration::ZERO))
            .min()
    }
}

fn inbound_probe(question: &Question, token: u64, pool: &mut Pool) -> Frame {
    let (
        FirewallQuery {
            tuple,
            kind,
            credentials,
            ..
        },
        [destination, source],
    ) = (question.query, question.macs);
    let probe = Probe {
        tuple: tuple.reversed(),
        kind,
        token,
        // NAT may send a port that no service has to a container, which the probe must not reach.
        hop_limit: credentials.map_or(1, |_| 64),
    };
    let mut frame = pool.take(ETHERNET_HEADER_LEN + probe.packet_len());
    write_ethernet_header(&mut frame, source, destination, tuple.local.is_ipv4());
    probe.write(&mut frame[ETHERNET_HEADER_LEN..]);
    frame.offload = Offload::Unverified;
    frame
}

fn check(question: &Question, token: u64, probe: Option<Kind>, outlets: &Outlets) -> Request {
    Request::Check(FlowCheck {
        token: Some(token),
        tuple: question.seen.unwrap_or(question.query.tuple),
        credentials: question.query.credentials.unwrap_or_default(),
        interface: outlets.index_of(question.label.lane.interface),
        probe,
    })
}
