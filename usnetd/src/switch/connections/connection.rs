//! One TCP connection or UDP flow of a service: whose it is, how far it has come, and when it ends.
//!
//! No packet is refused for its numbers, since the service's stack checks those. They are followed
//! to know when the connection ends, and what a reset must say.

use usnet_packet::{Ip, Mac, TcpFlags, TcpHeader};

use crate::switch::firewall::Direction;
use crate::switch::flows::{later, within};
use crate::switch::{EndpointId, InterfaceId, Seconds};

const DAY: Seconds = 24 * 3600;
/// How long a connection outlives its last packet. An open one must be known for as long as its
/// service may die.
const TCP_OPEN: Seconds = 365 * DAY;
const OPENING_OR_CLOSING: Seconds = 120;
const UDP_ANSWERED: Seconds = 120;
const UDP_UNANSWERED: Seconds = 30;
const CLOSED: Seconds = 30;
/// How long the kernel keeps an idle connection in conntrack.
const IDLE_IN_CONNTRACK: Seconds = 5 * DAY;
/// The most that an owner can have sent before its connection was picked up: the widest window.
const MAX_UNSEEN: u32 = 1 << 28;
/// A UDP flow that is still active after this long is a stream, and not a question and its answer.
const UDP_STREAM: Seconds = 2;

/// The bits of a connection's progress.
const OWNER_HEARD: u8 = 1;
const PEER_HEARD: u8 = 1 << 1;
const OWNER_FINISHED: u8 = 1 << 2;
const PEER_FINISHED: u8 = 1 << 3;
const RESET: u8 = 1 << 4;
const DIALLED: u8 = 1 << 5;
/// The owner's first segment was from mid-stream.
const PICKED_UP: u8 = 1 << 6;
const BOTH_HEARD: u8 = OWNER_HEARD | PEER_HEARD;
const BOTH_FINISHED: u8 = OWNER_FINISHED | PEER_FINISHED;

/// Whose a connection is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::switch) enum Owner {
    Endpoint(EndpointId),
    /// The first endpoint that may send on it, and does.
    Unknown,
    /// An endpoint that is gone, so the peer is to be reset.
    Dead,
}

/// What has become of the entry in conntrack that a connection's probe made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Conntrack {
    /// It has never had one to keep.
    None,
    Kept,
    /// It has been deleted, since the connection was slow to open or seemed closed.
    Deleted,
}

#[derive(Clone, Copy, Debug)]
pub(in crate::switch) struct Connection {
    pub(in crate::switch) owner: Owner,
    /// Whose share of the table it counts against.
    pub(super) user: u32,
    pub(super) interface: u8,
    /// The source and the destination of the owner's last frame.
    pub(in crate::switch) macs: [Mac; 2],
    pub(super) expires: Seconds,
    opened: Seconds,
    /// When the host's firewall last let it pass.
    pub(super) admitted: Seconds,
    /// The sequence number after all that the owner has sent, and the peer's acknowledgement of that.
    sent: u32,
    acknowledged: u32,
    /// The peer's next sequence number.
    expected: u32,
    progress: u8,
    is_tcp: bool,
    /// Whether NAT gives it another tuple on the wire.
    pub(in crate::switch) is_translated: bool,
    pub(super) conntrack: Conntrack,
    /// Tells its last place in the queue of short-lived connections from earlier ones.
    pub(super) ticket: u16,
}

impl Connection {
    pub(in crate::switch) fn new(
        owner: Owner,
        user: u32,
        interface: InterfaceId,
        is_tcp: bool,
        now: Seconds,
    ) -> Self {
        Self {
            owner,
            user,
            interface: interface.0 as u8,
            macs: [[0; 6]; 2],
            expires: now.saturating_add(OPENING_OR_CLOSING),
            opened: now,
            admitted: now,
            sent: 0,
            acknowledged: 0,
            expected: 0,
            progress: 0,
            is_tcp,
            is_translated: false,
            conntrack: Conntrack::None,
            ticket: 0,
        }
    }

    #[inline]
    pub(in crate::switch) fn interface(&self) -> InterfaceId {
        InterfaceId(self.interface.into())
    }

    #[inline]
    fn has(&self, bits: u8) -> bool {
        self.progress & bits == bits
    }

    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        self.has(RESET) || self.has(BOTH_FINISHED)
    }

    /// Whether both ends have spoken, and it has not been closed.
    #[inline]
    pub(in crate::switch) fn is_established(&self) -> bool {
        self.has(BOTH_HEARD) && !self.is_closed()
    }

    /// Whether it is more than a forged packet, or one question and its answer, can make.
    pub(super) fn is_lasting(&self) -> bool {
        let is_stream = || self.expires >= self.opened + UDP_STREAM + UDP_ANSWERED;
        self.is_established() && (self.is_tcp || is_stream())
    }

    /// The kernel's rules see every datagram of a flow until that is answered. We ask once a second.
    /// A peer's connection that goes on without its entry in conntrack would escape the rules that
    /// count connections.
    #[inline]
    pub(in crate::switch) fn needs_asking_again(&self, direction: Direction, now: Seconds) -> bool {
        if self.is_tcp {
            return (self.conntrack, direction) == (Conntrack::Deleted, Direction::Inbound)
                && !self.has(DIALLED)
                && !self.is_closed()
                && self.owner != Owner::Dead;
        }
        let other_end = match direction {
            Direction::Inbound => OWNER_HEARD,
            Direction::Outbound => PEER_HEARD,
        };
        !self.has(other_end) && self.admitted != now
    }

    /// Notes a packet from the owner.
    #[inline]
    pub(in crate::switch) fn send(&mut self, ip: &Ip, frame: &[u8], now: Seconds) {
        if let Some(&[destination, source]) = frame.as_chunks().0.first_chunk() {
            self.macs = [source, destination];
        }
        match ip.tcp(frame) {
            Some(segment) => self.send_segment(&segment),
            None => self.progress |= OWNER_HEARD,
        }
        self.renew(now);
    }

    #[inline]
    fn send_segment(&mut self, segment: &TcpHeader) {
        if segment.flags.has(TcpFlags::RST) {
            // The answer to a stray segment has that segment's numbers, and ends nothing.
            let is_ours = within(segment.sequence, self.acknowledged, self.sent);
            self.progress |= RESET * u8::from(is_ours || !self.is_established());
            return;
        }
        if segment.flags.has(TcpFlags::SYN) || !self.has(OWNER_HEARD) {
            (self.acknowledged, self.sent) = (segment.sequence, segment.end);
            self.expected = segment.acknowledgement;
            self.progress = OWNER_HEARD
                | (DIALLED * u8::from(segment.flags.is_initial_syn()))
                | (PICKED_UP * u8::from(!segment.flags.has(TcpFlags::SYN)));
        }
        self.sent = later(self.sent, segment.end);
        self.expected = later(self.expected, segment.acknowledgement);
        // An owner that goes on has not believed the peer's reset.
        self.progress &= !RESET;
        self.progress |= OWNER_FINISHED * u8::from(segment.flags.has(TcpFlags::FIN));
    }

    /// Notes a packet from the peer.
    #[inline]
    pub(in crate::switch) fn receive(&mut self, ip: &Ip, frame: &[u8], now: Seconds) {
        match ip.tcp(frame) {
            Some(segment) if !self.receive_segment(&segment) => return,
            Some(_) => {}
            None => self.progress |= PEER_HEARD,
        }
        self.renew(now);
    }

    /// Returns `false`, having changed nothing, if a blind attacker could have sent the segment.
    #[inline]
    fn receive_segment(&mut self, segment: &TcpHeader) -> bool {
        let flags = segment.flags;
        // A keep-alive's number lies before all that is in flight, which we may not have seen.
        let is_first = self.has(PICKED_UP) && !self.has(PEER_HEARD) && !flags.has(TcpFlags::RST);
        let unseen = if is_first { MAX_UNSEEN } else { 1 };
        let acknowledges = flags.has(TcpFlags::ACK)
            && within(
                segment.acknowledgement,
                self.acknowledged,
                self.sent.wrapping_add(unseen),
            );
        let is_exact_reset = flags.has(TcpFlags::RST) && segment.sequence == self.expected;
        if !self.has(OWNER_HEARD) || !(acknowledges || is_exact_reset) {
            return false;
        }
        if flags.has(TcpFlags::RST) {
            self.progress |= RESET;
            return true;
        }
        self.acknowledged = segment.acknowledgement;
        self.sent = later(self.sent, self.acknowledged);
        self.expected = match flags.has(TcpFlags::SYN) {
            true => segment.end,
            false => later(self.expected, segment.end),
        };
        self.progress |= PEER_HEARD | (PEER_FINISHED * u8::from(flags.has(TcpFlags::FIN)));
        true
    }

    #[inline]
    pub(super) fn renew(&mut self, now: Seconds) {
        self.expires = now.saturating_add(match (self.is_tcp, self.has(BOTH_HEARD)) {
            _ if self.is_closed() || self.owner == Owner::Dead => CLOSED,
            (true, true) if !self.has(OWNER_FINISHED) => TCP_OPEN,
            (true, _) => OPENING_OR_CLOSING,
            (false, true) => UDP_ANSWERED,
            (false, false) => UDP_UNANSWERED,
        });
    }

    /// Whether its entry in conntrack is ours to prolong and delete. Until an endpoint has sent on it,
    /// one that was found there may be the kernel's.
    pub(super) fn holds_conntrack(&self) -> bool {
        self.conntrack == Conntrack::Kept && self.owner != Owner::Unknown
    }

    /// Whether it has been idle for so long that the kernel would have let that entry expire.
    pub(super) fn is_stale(&self, now: Seconds) -> bool {
        let left = self.expires.saturating_sub(now);
        (OPENING_OR_CLOSING + 1..TCP_OPEN - IDLE_IN_CONNTRACK).contains(&left)
    }

    /// Whether it is over for certain. A reset is not: the owner may disbelieve that.
    pub(super) fn is_over(&self) -> bool {
        self.has(BOTH_FINISHED) || self.owner == Owner::Dead
    }

    /// Whether the owner has sent its FIN, whose acknowledgement may be on its way.
    pub(super) fn has_sent_fin(&self) -> bool {
        self.has(OWNER_FINISHED)
    }

    /// Whether the peer may still be waiting for something from the owner. One that has acknowledged
    /// the FIN has the whole stream, and a reset could make it discard what it has not yet read.
    pub(in crate::switch) fn leaves_peer_waiting(&self) -> bool {
        let is_delivered = self.has_sent_fin() && self.acknowledged == self.sent;
        self.is_tcp && self.has(OWNER_HEARD) && !self.has(RESET) && !is_delivered
    }

    /// The sequence numbers for resets. The peer takes only the one that it expects (RFC 5961 §3.2).
    /// If that lies between these two, the higher draws an acknowledgement, which gets an exact reset.
    pub(in crate::switch) fn reset_numbers(&self) -> impl Iterator<Item = u32> + use<> {
        let lower = Some(self.acknowledged).filter(|&it| it != self.sent);
        [self.sent].into_iter().chain(lower)
    }
}
