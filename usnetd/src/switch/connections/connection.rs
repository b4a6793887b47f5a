//! One TCP connection or UDP flow of an endpoint: its owner, its state and its timeout.
//!
//! No packet is dropped for its sequence numbers; the endpoint's stack checks those. They are
//! tracked to know when the connection ends, and which number a RST must have.

use usnet_packet::{Ip, Mac, Side, TcpFlags, TcpHeader, Tuple, protocol};

use super::owners::Owner;
use crate::switch::sequence::{later, within};
use crate::switch::{Arrival, Direction, InterfaceId, Seconds};

const DAY: Seconds = 24 * 3600;
/// An idle connection must stay known, even a half-closed one: it may have no claim to fall back on.
const ESTABLISHED_TIMEOUT: Seconds = 365 * DAY;
/// Also how long a connection from the previous switch waits for its owner to send.
const OPENING_TIMEOUT: Seconds = 120;
/// While both ends have closed, and the owner's data is unacknowledged. It is above TCP's longest RTO.
const LAST_ACK_TIMEOUT: Seconds = 150;
const UDP_ANSWERED_TIMEOUT: Seconds = 120;
const UDP_UNANSWERED_TIMEOUT: Seconds = 30;
const CLOSED_TIMEOUT: Seconds = 30;
/// Linux's default `nf_conntrack_tcp_timeout_established`.
const CONNTRACK_TIMEOUT: Seconds = 5 * DAY;
/// A UDP flow that is still active after this long is a stream, not one request and its reply.
const UDP_STREAM_AGE: Seconds = 2;
/// The most data that is assumed to be in flight when a connection is first seen in mid-stream.
const MAX_UNSEEN_BYTES: u32 = 1 << 28;

// The bits of `Connection::flags`.
const OWNER_SEEN: u8 = 1;
const PEER_SEEN: u8 = 1 << 1;
const OWNER_FIN: u8 = 1 << 2;
const PEER_FIN: u8 = 1 << 3;
const RESET: u8 = 1 << 4;
/// The owner has sent the first SYN.
const OUTGOING: u8 = 1 << 5;
/// The first segment seen from the owner was not a SYN.
const PICKED_UP: u8 = 1 << 6;
/// The owner takes it for established: it has sent more than a SYN, or the previous switch says so.
const CONFIRMED: u8 = 1 << 7;
const BOTH_SEEN: u8 = OWNER_SEEN | PEER_SEEN;
const BOTH_FIN: u8 = OWNER_FIN | PEER_FIN;

/// The state of the conntrack entry that the connection's probe has left.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum ConntrackState {
    #[default]
    None,
    Kept,
    /// Deleted because the connection was slow to open, or seemed closed.
    Deleted,
    /// Deleted because a route or an IPsec policy has banned the peer.
    Banned,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Connection {
    pub(crate) owner: Owner,
    /// Whose quota the connection counts against.
    pub(crate) user: u32,
    pub(super) interface: u8,
    /// The source and destination MAC addresses of the owner's last frame.
    pub(crate) macs: [Mac; 2],
    pub(super) expires: Seconds,
    created: Seconds,
    /// When the host's firewall last admitted it.
    pub(super) admitted: Seconds,
    // The owner's sequence variables (RFC 9293 §3.3.1).
    snd_nxt: u32,
    snd_una: u32,
    rcv_nxt: u32,
    flags: u8,
    pub(super) is_tcp: bool,
    /// How often it has been handed over since an owner last sent on it.
    pub(crate) moves: u8,
    /// Whether NAT gives it another tuple on the wire.
    pub(crate) is_translated: bool,
    pub(super) conntrack: ConntrackState,
    /// Set if it is one leg of a relayed connection.
    pub(crate) relay: Option<Side>,
    /// Identifies its latest entry in the queue of short-lived connections.
    pub(super) ticket: u16,
}

impl Connection {
    pub(crate) fn new(tuple: &Tuple, owner: Owner, user: u32, at: Arrival) -> Self {
        Self {
            owner,
            user,
            interface: at.interface.0 as u8,
            expires: at.now.saturating_add(OPENING_TIMEOUT),
            created: at.now,
            admitted: at.now,
            is_tcp: tuple.protocol == protocol::TCP,
            ..Self::default()
        }
    }

    /// Marks it as a connection that the previous switch has recorded.
    pub(super) fn restored(self) -> Self {
        Self {
            flags: CONFIRMED,
            ..self
        }
    }

    /// Starts over for a SYN that its owner has returned.
    pub(crate) fn reopen(&mut self, now: Seconds) {
        (self.flags, self.moves) = (0, self.moves.saturating_add(1));
        self.restart_timeout(now);
    }

    #[inline]
    pub(crate) fn interface(&self) -> InterfaceId {
        InterfaceId(self.interface.into())
    }

    #[inline]
    fn has(&self, flags: u8) -> bool {
        self.flags & flags == flags
    }

    /// Whether an owner has sent on it, to this switch or to the previous one.
    pub(crate) fn has_owner_sent(&self) -> bool {
        self.flags & (OWNER_SEEN | CONFIRMED) != 0
    }

    /// Whether the peer is known to have used this tuple. An owner alone can make no such entry.
    pub(crate) fn was_begun_by_peer(&self) -> bool {
        self.has(PEER_SEEN) || !(self.has_owner_sent() || self.has(RESET))
    }

    pub(crate) fn is_outgoing(&self) -> bool {
        self.has(OUTGOING)
    }

    /// Whether it has been handed over, and waits for its port's next listener.
    pub(crate) fn is_parked(&self) -> bool {
        self.owner == Owner::Unknown && self.moves > 0
    }

    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        self.has(RESET) || self.has(BOTH_FIN)
    }

    /// Whether it is closed for certain. After a RST it is not: the owner may ignore the RST.
    pub(super) fn is_finished(&self) -> bool {
        self.has(BOTH_FIN) || self.owner == Owner::Dead
    }

    /// Whether both ends have sent, and the connection has not been closed.
    #[inline]
    pub(crate) fn is_established(&self) -> bool {
        self.has(BOTH_SEEN) && !self.is_closed()
    }

    /// Whether it is established, and its endpoint has not died.
    pub(crate) fn is_live(&self) -> bool {
        self.is_established() && self.owner != Owner::Dead
    }

    /// Whether it is a restored leg on the kernel's side, on which no relay has sent since.
    pub(super) fn is_unclaimed_kernel_leg(&self) -> bool {
        self.relay == Some(Side::Kernel) && self.flags == CONFIRMED && self.owner != Owner::Dead
    }

    /// Whether it is a relay's leg on which the relay has sent no more than a SYN-ACK. A relay always sends
    /// more within a second of the handshake, so the peer's ACK alone proves nothing.
    #[inline]
    fn is_unconfirmed_leg(&self) -> bool {
        self.relay == Some(Side::Wire) && self.flags & (OUTGOING | PICKED_UP | CONFIRMED) == 0
    }

    /// Whether it is live, is being opened, or has been restored.
    pub(crate) fn is_in_use(&self) -> bool {
        self.has_owner_sent() && !self.is_closed() && self.owner != Owner::Dead
    }

    /// Whether it is of the kinds that a peer's flood creates: an incoming TCP connection that is not
    /// yet established, one that has closed, or a UDP flow that is no stream.
    pub(super) fn is_short_lived(&self) -> bool {
        let is_stream = || self.expires >= self.created + UDP_STREAM_AGE + UDP_ANSWERED_TIMEOUT;
        match self.is_tcp {
            true if self.is_closed() => !self.awaits_last_ack(),
            true if self.is_unconfirmed_leg() => true,
            true => !self.is_established() && self.flags & (OUTGOING | CONFIRMED) == 0,
            false => !(self.is_established() && is_stream()),
        }
    }

    #[inline]
    pub(crate) fn awaits_last_ack(&self) -> bool {
        self.has(BOTH_FIN) && !self.has(RESET) && self.snd_una != self.snd_nxt
    }

    /// Whether a route or an IPsec policy has banned the peer since the firewall last admitted it.
    #[inline]
    pub(crate) fn is_banned(&self) -> bool {
        self.conntrack == ConntrackState::Banned
    }

    /// Whether the host's firewall must be asked again about the next packet.
    #[inline]
    pub(crate) fn needs_new_query(&self, direction: Direction, now: Seconds) -> bool {
        // Without a conntrack entry, an incoming connection would escape rules like `ct count`.
        if self.is_tcp {
            return self.is_banned()
                || ((self.conntrack, direction) == (ConntrackState::Deleted, Direction::Inbound)
                    && !self.has(OUTGOING)
                    && !self.is_closed()
                    && self.owner != Owner::Dead);
        }
        // In the kernel, the rules see each datagram until the flow is answered. Ask once a second.
        let other_end = match direction {
            Direction::Inbound => OWNER_SEEN,
            Direction::Outbound => PEER_SEEN,
        };
        !self.has(other_end) && self.admitted != now
    }

    /// Tracks a packet from the owner.
    #[inline]
    pub(crate) fn send(&mut self, ip: &Ip, frame: &[u8], now: Seconds) {
        if let Some(&[destination, source]) = frame.as_chunks().0.first_chunk() {
            self.macs = [source, destination];
        }
        match ip.tcp(frame) {
            Some(segment) => self.send_segment(&segment),
            None => self.flags |= OWNER_SEEN,
        }
        self.restart_timeout(now);
    }

    #[inline]
    fn send_segment(&mut self, segment: &TcpHeader) {
        if segment.flags.has(TcpFlags::RST) {
            // A RST that answers a stray segment takes its number from that segment, and closes nothing.
            let is_abort = within(segment.sequence, self.snd_una, self.snd_nxt);
            self.flags |= RESET * u8::from(is_abort || !self.is_established());
            return;
        }
        if segment.flags.has(TcpFlags::SYN) || !self.has(OWNER_SEEN) {
            (self.snd_una, self.snd_nxt) = (segment.sequence, segment.end);
            self.rcv_nxt = segment.acknowledgement;
            self.flags = match segment.flags.has(TcpFlags::SYN) {
                true => OWNER_SEEN | (OUTGOING * u8::from(segment.flags.is_initial_syn())),
                false => OWNER_SEEN | PICKED_UP | (self.flags & CONFIRMED),
            };
        } else if !self.has(PICKED_UP) {
            self.flags |= CONFIRMED;
        }
        self.moves = 0;
        self.snd_nxt = later(self.snd_nxt, segment.end);
        self.rcv_nxt = later(self.rcv_nxt, segment.acknowledgement);
        // An owner that keeps sending has ignored the peer's RST.
        self.flags &= !RESET;
        self.flags |= OWNER_FIN * u8::from(segment.flags.has(TcpFlags::FIN));
    }

    /// Tracks a packet from the peer.
    #[inline]
    pub(crate) fn receive(&mut self, ip: &Ip, frame: &[u8], now: Seconds) {
        match ip.tcp(frame) {
            Some(segment) if !self.receive_segment(&segment) => return,
            Some(_) => {}
            None => self.flags |= PEER_SEEN,
        }
        self.restart_timeout(now);
    }

    /// Tracks a peer's segment, or returns false if an off-path attacker could have sent it.
    #[inline]
    fn receive_segment(&mut self, segment: &TcpHeader) -> bool {
        let flags = segment.flags;
        // The first segment seen from the owner may be a keep-alive, with the number SND.UNA - 1. The
        // peer's first ACK may then cover data that the switch has never seen.
        let is_first = self.has(PICKED_UP) && !self.has(PEER_SEEN) && !flags.has(TcpFlags::RST);
        let unseen = if is_first { MAX_UNSEEN_BYTES } else { 1 };
        let max_ack = self.snd_nxt.wrapping_add(unseen);
        let is_valid_ack =
            flags.has(TcpFlags::ACK) && within(segment.acknowledgement, self.snd_una, max_ack);
        let is_exact_reset = flags.has(TcpFlags::RST) && segment.sequence == self.rcv_nxt;
        if !self.has(OWNER_SEEN) || !(is_valid_ack || is_exact_reset) {
            return false;
        }
        if flags.has(TcpFlags::RST) {
            self.flags |= RESET;
            return true;
        }
        self.snd_una = segment.acknowledgement;
        self.snd_nxt = later(self.snd_nxt, self.snd_una);
        self.rcv_nxt = match flags.has(TcpFlags::SYN) {
            true => segment.end,
            false => later(self.rcv_nxt, segment.end),
        };
        self.flags |= PEER_SEEN | (PEER_FIN * u8::from(flags.has(TcpFlags::FIN)));
        true
    }

    #[inline]
    pub(super) fn restart_timeout(&mut self, now: Seconds) {
        self.expires = now.saturating_add(match (self.is_tcp, self.has(BOTH_SEEN)) {
            _ if self.owner == Owner::Dead => CLOSED_TIMEOUT,
            _ if self.awaits_last_ack() => LAST_ACK_TIMEOUT,
            _ if self.is_closed() => CLOSED_TIMEOUT,
            _ if self.is_unconfirmed_leg() => OPENING_TIMEOUT,
            (true, true) => ESTABLISHED_TIMEOUT,
            // The peer need not answer the owner's last segment.
            (true, false) if self.has(OWNER_SEEN | CONFIRMED) => ESTABLISHED_TIMEOUT,
            (true, false) => OPENING_TIMEOUT,
            (false, true) => UDP_ANSWERED_TIMEOUT,
            (false, false) => UDP_UNANSWERED_TIMEOUT,
        });
    }

    /// Whether the switch must refresh and delete its conntrack entry. An inherited entry may be
    /// that of a kernel socket, until an endpoint sends on the connection.
    pub(super) fn owns_conntrack_entry(&self) -> bool {
        self.conntrack == ConntrackState::Kept && (self.owner != Owner::Unknown || self.is_parked())
    }

    /// Whether it has been idle for so long that the kernel would have expired its conntrack entry.
    pub(super) fn is_idle_beyond_conntrack(&self, now: Seconds) -> bool {
        let left = self.expires.saturating_sub(now);
        (LAST_ACK_TIMEOUT + 1..ESTABLISHED_TIMEOUT - CONNTRACK_TIMEOUT).contains(&left)
    }

    pub(super) fn has_sent_fin(&self) -> bool {
        self.has(OWNER_FIN)
    }

    /// Whether the peer needs a RST if the owner dies. A peer that has acknowledged the FIN has the
    /// whole stream, and a RST could make it discard data that it has not read yet.
    pub(crate) fn leaves_peer_waiting(&self) -> bool {
        // A relay's end may be half closed, and still be sent to.
        let is_delivered = self.has_sent_fin()
            && self.snd_una == self.snd_nxt
            && (self.relay != Some(Side::Kernel) || self.has(PEER_FIN));
        self.is_tcp && self.has(OWNER_SEEN) && !self.has(RESET) && !is_delivered
    }

    /// The sequence numbers for RSTs. The peer accepts only its exact RCV.NXT (RFC 5961 §3.2). If
    /// RCV.NXT lies between SND.UNA and SND.NXT, the RST with SND.NXT draws a challenge ACK, which the
    /// switch answers with an exact RST.
    pub(crate) fn reset_sequences(&self) -> impl Iterator<Item = u32> + use<> {
        let lower = Some(self.snd_una).filter(|&lower| lower != self.snd_nxt);
        [self.snd_nxt].into_iter().chain(lower)
    }
}
