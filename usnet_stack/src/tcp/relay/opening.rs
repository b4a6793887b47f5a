//! A relayed connection during its two handshakes.
//!
//! The *caller* has sent the first SYN, and the *callee* gets ours. Each step of one handshake causes the
//! same step of the other. So the caller gets a SYN-ACK only if the callee has sent one, and the callee
//! gets its ACK only from a caller that has proved its address. Only the two ends retransmit.

use nix::errno::Errno;
use smoltcp::time::{Duration, Instant};
use smoltcp::wire::TcpControl;
use usnet_packet::{Content, IcmpError, IcmpErrorKind, Packet, Side, Tuple, answer};

use super::links::{Hop, Links};
use crate::ip::{OutgoingSegment, TransmitQueue};
use crate::options::IpSettings;
use crate::segment::{self, Header, Segment};
use crate::tcp::handshake::{Handshake, SynOptions, SynTimer};
use crate::tcp::info::{TcpInfo, TcpState};

/// How long an opening lasts after the caller's latest SYN. Linux waits at most 64 s between two.
pub(super) const TIMEOUT: Duration = Duration::from_secs(75);
/// How often a peer can make us repeat a segment to the kernel. Linux sends at most 11 SYNs.
const MAX_REPEATS: u8 = 12;
/// The window in our SYNs.
pub(super) const SYN_WINDOW: usize = u16::MAX as usize;

/// What a segment has done to an opening.
#[expect(clippy::large_enum_variant, reason = "it is only returned")]
pub(super) enum Progress {
    Pending,
    /// The caller has repeated its SYN.
    Repeated,
    Failed,
    /// Each leg's handshake, and the callee's SYN-ACK.
    Complete([Handshake; 2], Header),
}

pub(super) struct Opening {
    pub(super) caller: Side,
    pub(super) tuples: [Tuple; 2],
    pub(super) hops: [Hop; 2],
    /// The caller's SYN.
    pub(super) call: SynOptions,
    /// Our SYN on each side.
    ours: [SynOptions; 2],
    /// When each was sent.
    timers: [SynTimer; 2],
    /// The callee's SYN-ACK.
    answer: Option<Header>,
    repeats: u8,
}

/// The options of a SYN from one side. The kernel's leg never has SACK, whoever offers it.
pub(super) fn options_of(side: Side, tuple: &Tuple, syn: &Header) -> SynOptions {
    let mut options = SynOptions::from_syn(syn, tuple.local.is_ipv4());
    options.sack &= side == Side::Wire;
    options
}

impl Opening {
    /// Sends our SYN to the callee. `tuple` and `syn` are from the caller's side.
    pub(super) fn start<Q: TransmitQueue>(
        now: Instant,
        links: &mut Links<Q>,
        (caller, arrival): (Side, Hop),
        (tuple, syn): (Tuple, &Header),
        ours: [SynOptions; 2],
    ) -> Self {
        let mut this = Self {
            caller,
            tuples: Side::BOTH.map(|it| {
                if it == caller {
                    tuple
                } else {
                    tuple.reversed()
                }
            }),
            hops: arrival.for_both_sides(caller),
            call: options_of(caller, &tuple, syn),
            ours,
            timers: [SynTimer::started(now); 2],
            answer: None,
            repeats: 0,
        };
        this.take_mss(caller, this.call);
        this.send_syn(links);
        this
    }

    /// The kernel's MSS follows its route to the peer, so the peer is offered no more than that.
    fn take_mss(&mut self, from: Side, syn: SynOptions) {
        if from == Side::Kernel {
            self.ours[Side::Wire].mss = self.ours[Side::Wire].mss.min(syn.mss);
        }
    }

    fn send<Q: TransmitQueue>(&self, links: &mut Links<Q>, side: Side, header: &Header) {
        links.send_header(side, &self.hops[side], &self.tuples[side], header);
    }

    fn send_syn<Q: TransmitQueue>(&self, links: &mut Links<Q>) {
        let callee = self.caller.other();
        self.send(links, callee, &self.ours[callee].syn(None, SYN_WINDOW));
    }

    fn send_syn_ack<Q: TransmitQueue>(&self, links: &mut Links<Q>) {
        let syn_ack = self.ours[self.caller].syn(Some(&self.call), SYN_WINDOW);
        self.send(links, self.caller, &syn_ack);
    }

    /// Whether a repeated segment from one side may be repeated on the other.
    fn may_repeat(&mut self, from: Side) -> bool {
        self.timers[from.other()].retransmitted = true;
        self.repeats = self.repeats.saturating_add((from == Side::Wire).into());
        from == Side::Kernel || self.repeats <= MAX_REPEATS
    }

    fn handshake(&self, side: Side, remote: SynOptions) -> Handshake {
        Handshake {
            local: self.ours[side],
            remote,
            timer: self.timers[side],
        }
    }

    pub(super) fn receive<Q: TransmitQueue>(
        &mut self,
        now: Instant,
        links: &mut Links<Q>,
        (side, arrival): (Side, Hop),
        segment: &Segment<'_>,
    ) -> Progress {
        if side == Side::Kernel {
            self.hops[Side::Wire] = arrival;
        }
        match side == self.caller {
            true => self.receive_from_caller(links, segment),
            false => self.receive_from_callee(now, links, segment),
        }
    }

    fn receive_from_caller<Q: TransmitQueue>(
        &mut self,
        links: &mut Links<Q>,
        segment: &Segment<'_>,
    ) -> Progress {
        let (side, header) = (self.caller, &segment.header);
        let handshake = self.handshake(side, self.call);
        match (header.control, header.ack_number, self.answer) {
            // If the caller has started over, it resets us when it sees the old SYN-ACK.
            (TcpControl::Syn, None, Some(_)) => {
                self.timers[side].retransmitted = true;
                self.send_syn_ack(links);
            }
            (TcpControl::Syn, None, None) if self.may_repeat(side) => {
                self.call = options_of(side, &self.tuples[side], header);
                self.ours[side.other()].ecn &= self.call.ecn;
                self.send_syn(links);
                return Progress::Repeated;
            }
            (TcpControl::Rst, ..) if header.seq_number == self.call.isn + 1 => {
                self.reset_callee(links);
                return Progress::Failed;
            }
            (TcpControl::Rst | TcpControl::Syn, ..) | (_, None, _) => {}
            (_, Some(ack), Some(answer)) if ack == handshake.local.isn + 1 => {
                if handshake.is_in_window(header.seq_number) {
                    let callee = side.other();
                    let mut both = [handshake; 2];
                    both[callee] =
                        self.handshake(callee, options_of(callee, &self.tuples[side], &answer));
                    return Progress::Complete(both, answer);
                }
            }
            // Until the callee has answered, the port may be a filtered one, which is silent.
            (_, _, None) => {}
            _ => (segment.reset_reply().iter()).for_each(|reset| self.send(links, side, reset)),
        }
        Progress::Pending
    }

    fn receive_from_callee<Q: TransmitQueue>(
        &mut self,
        now: Instant,
        links: &mut Links<Q>,
        segment: &Segment<'_>,
    ) -> Progress {
        let (side, header) = (self.caller.other(), &segment.header);
        let acks_our_syn = header.ack_number.map(|it| it == self.ours[side].isn + 1);
        let follows_answer = self
            .answer
            .is_some_and(|it| header.seq_number == it.seq_number + 1);
        match (header.control, acks_our_syn) {
            (TcpControl::Rst, _) if acks_our_syn == Some(true) || follows_answer => {
                self.reset_caller(links);
                return Progress::Failed;
            }
            (TcpControl::Syn, Some(true)) if self.answer.is_none() => {
                self.take_mss(side, options_of(side, &self.tuples[side], header));
                (self.answer, self.timers[self.caller]) = (Some(*header), SynTimer::started(now));
                self.send_syn_ack(links);
            }
            (TcpControl::Syn, Some(true)) if self.may_repeat(side) => {
                self.answer = Some(*header);
                self.send_syn_ack(links);
            }
            // The callee has an old connection on this tuple, usually in TIME-WAIT. Our RST ends that,
            // so the next SYN will succeed.
            (_, Some(false)) if let Some(reset) = segment.reset_reply() => {
                self.send(links, side, &reset);
                if self.answer.is_none() && self.may_repeat(Side::Wire) {
                    self.timers[side].retransmitted = true;
                    self.send_syn(links);
                }
            }
            _ => {}
        }
        Progress::Pending
    }

    /// Refuses the caller's SYN, or ends its handshake.
    pub(super) fn reset_caller<Q: TransmitQueue>(&self, links: &mut Links<Q>) {
        let (sequence, ack) = (self.ours[self.caller].isn + 1, self.call.isn + 1);
        let reset = segment::header(TcpControl::Rst, sequence, Some(ack));
        self.send(links, self.caller, &reset);
    }

    /// Ends the callee's handshake, if it has answered.
    pub(super) fn reset_callee<Q: TransmitQueue>(&self, links: &mut Links<Q>) {
        let callee = self.caller.other();
        let reset = segment::header(TcpControl::Rst, self.ours[callee].isn + 1, None);
        if self.answer.is_some() {
            self.send(links, callee, &reset);
        }
    }

    /// If the error says that our SYN cannot be delivered, sends the caller an error of our own with the
    /// same meaning, and returns `true`.
    pub(super) fn pass_icmp_error<Q: TransmitQueue>(
        &self,
        links: &mut Links<Q>,
        side: Side,
        error: &IcmpError,
    ) -> bool {
        let is_about_our_syn = side != self.caller
            && self.answer.is_none()
            && error.sequence as i32 == self.ours[side].isn.0;
        let (IcmpErrorKind::Undeliverable(errno), true) = (error.kind, is_about_our_syn) else {
            return false;
        };
        let (hop, tuple) = (self.hops[self.caller], self.tuples[self.caller]);
        let syn = segment::header(TcpControl::Syn, self.call.isn, None);
        let syn = OutgoingSegment::empty(&syn, IpSettings::default());
        let quoted = links.build(&hop.reversed(), &tuple.reversed(), &syn).join();
        if let Ok(
            packet @ Packet {
                content: Content::Ip(ip),
                ..
            },
        ) = Packet::parse(&quoted)
        {
            let kind = unreachable(errno, tuple.local.is_ipv4());
            let error = answer::error(&packet, &ip, &quoted, kind, &mut links.pool);
            links.send_frame(self.caller, &hop, error);
        }
        links.pool.recycle(quoted);
        true
    }

    pub(super) fn info(&self) -> TcpInfo {
        let state = match self.caller {
            Side::Wire => TcpState::SynReceived,
            Side::Kernel => TcpState::SynSent,
        };
        TcpInfo {
            state,
            ..TcpInfo::default()
        }
    }
}

/// The type and code of the "destination unreachable" that Linux reports as `errno`.
fn unreachable(errno: Errno, is_ipv4: bool) -> [u8; 2] {
    match (is_ipv4, errno) {
        (true, Errno::ENETUNREACH) => [3, 0],
        (true, Errno::ENOPROTOOPT) => [3, 2],
        (true, Errno::ECONNREFUSED) => [3, 3],
        (true, Errno::EHOSTDOWN) => [3, 7],
        (true, _) => [3, 1],
        (false, Errno::ENETUNREACH) => [1, 0],
        (false, Errno::EACCES) => [1, 1],
        (false, Errno::ECONNREFUSED) => [1, 4],
        (false, _) => [1, 3],
    }
}
