//! Tracks a TCP flow's state and windows as Linux's conntrack does, after van Rooij's "Real
//! Stateful TCP Packet Filtering in IP Filter".
//!
//! The flow's owner is trusted, and the peer's segments are checked against what the owner has
//! sent. A forged segment therefore moves no window.

use usnet_packet::{TcpFlags, TcpHeader};

use crate::switch::Seconds;
use crate::switch::sequence::{later, within};

// Idle timeouts: conntrack's, except the last. Each is longer than the interval at which the
// supervisor reports the kernel's sockets, so the flow of a live socket never expires.
const ESTABLISHED_TIMEOUT: Seconds = 5 * 24 * 3600;
const UNCONFIRMED_TIMEOUT: Seconds = 300;
const OPENING_OR_CLOSING_TIMEOUT: Seconds = 120;
const RESET_TIMEOUT: Seconds = 30;

/// How far an ACK may lag behind, however small the peer's window. Conntrack's `MAXACKWINCONST`.
const MIN_ACK_WINDOW: u32 = 66_000;
/// In the state `PickedUp`, a FIN or RST counts only within this distance of RCV.NXT.
const ASSUMED_WINDOW: u32 = 1 << 20;

// Indices into the pairs of a `Tracker`.
const OWNER: usize = 0;
const PEER: usize = 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum TcpState {
    /// The kernel has reported the connection, and has sent nothing on it since.
    #[default]
    Adopted,
    /// First seen in mid-stream. The window scale and the data in flight are unknown, so no
    /// segment can be dropped for its numbers.
    PickedUp,
    SynSent,
    SynReceived,
    Established,
}

/// The sequence variables are the owner's, and named as in RFC 9293 §3.3.1.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tracker {
    state: TcpState,
    iss: u32,
    snd_nxt: u32,
    rcv_nxt: u32,
    rcv_window_end: u32,
    max_window: [u32; 2],
    window_scale: [Option<u8>; 2],
    sent_fin: [bool; 2],
    reset: bool,
    /// The peer's last segment was a RST, which the owner may have ignored (RFC 5961 §3.2).
    unconfirmed_reset: bool,
}

impl Tracker {
    /// The window in bytes. Scaling needs both ends' options, and never applies to a SYN (RFC 7323
    /// §2.2).
    fn window(&self, side: usize, segment: &TcpHeader) -> u32 {
        let scale = self.window_scale[1 - side].and(self.window_scale[side]);
        let scale = scale.filter(|_| !segment.flags.has(TcpFlags::SYN));
        u32::from(segment.window) << scale.unwrap_or(0)
    }

    fn is_opening(&self) -> bool {
        matches!(self.state, TcpState::SynSent | TcpState::SynReceived)
    }

    /// Tracks a segment from the owner. Returns whether it starts a new connection.
    pub(super) fn send(&mut self, segment: &TcpHeader) -> bool {
        let (flags, ack) = (segment.flags, segment.acknowledgement);
        if flags.is_initial_syn() {
            let is_new = !self.is_opening() || self.reset || self.iss != segment.sequence;
            if is_new {
                *self = Self {
                    state: TcpState::SynSent,
                    iss: segment.sequence,
                    snd_nxt: segment.end,
                    max_window: [segment.window.into(), 0],
                    window_scale: [segment.scale, None],
                    ..Self::default()
                };
            }
            return is_new;
        }
        (self.reset, self.unconfirmed_reset) = (flags.has(TcpFlags::RST), false);
        if self.reset {
            return false;
        }
        self.note_fin(OWNER, flags);
        match self.state {
            // From `SynSent`, the owner has got a SYN-ACK by a path that bypasses the switch.
            TcpState::Adopted | TcpState::PickedUp | TcpState::SynSent => {
                (self.state, self.rcv_nxt) = (TcpState::PickedUp, ack);
                return false;
            }
            TcpState::SynReceived if flags.has(TcpFlags::SYN) => {}
            TcpState::SynReceived => {
                self.state = TcpState::Established;
                (self.rcv_nxt, self.rcv_window_end) = (ack, ack);
            }
            TcpState::Established => {}
        }
        let window = self.window(OWNER, segment);
        self.snd_nxt = later(self.snd_nxt, segment.end);
        self.rcv_nxt = later(self.rcv_nxt, ack);
        self.rcv_window_end = later(self.rcv_window_end, ack.wrapping_add(window));
        self.max_window[OWNER] = self.max_window[OWNER].max(window);
        false
    }

    /// Tracks a segment from the peer. Returns `None` if it cannot belong to the connection, and
    /// otherwise whether it proves that the peer is alive, which a RST or a blind guess does not.
    pub(super) fn receive(&mut self, segment: &TcpHeader) -> Option<bool> {
        let (flags, ack) = (segment.flags, segment.acknowledgement);
        let acknowledges_syn =
            flags.has(TcpFlags::ACK) && within(ack, self.iss.wrapping_add(1), self.snd_nxt);
        match self.state {
            // A SYN without ACK is a simultaneous open, unless the socket is gone after a RST.
            _ if self.is_opening() && flags.has(TcpFlags::SYN) => {
                (acknowledges_syn || (flags.is_initial_syn() && !self.reset)).then_some(())?;
                self.state = TcpState::SynReceived;
                self.rcv_nxt = segment.sequence.wrapping_add(1);
                self.rcv_window_end = self.rcv_nxt.wrapping_add(self.max_window[OWNER]);
                self.max_window[PEER] = segment.window.into();
                self.window_scale[PEER] = segment.scale;
                return Some(acknowledges_syn);
            }
            TcpState::SynSent if flags.has(TcpFlags::RST) => {
                self.reset |= acknowledges_syn;
                return acknowledges_syn.then_some(false);
            }
            // A peer that still has an earlier connection on this tuple sends an empty ACK, which
            // the owner must get in order to reset that connection (RFC 9293 §3.5.1).
            TcpState::SynSent => return (segment.end == segment.sequence).then_some(false),
            _ if flags.is_initial_syn() => return None,
            // The windows are unknown. Any segment passes, but a blind FIN or RST ends nothing.
            TcpState::Adopted | TcpState::PickedUp => {
                let distance = (segment.sequence.wrapping_sub(self.rcv_nxt) as i32).unsigned_abs();
                let is_near = self.state == TcpState::PickedUp && distance <= ASSUMED_WINDOW;
                if flags.has(TcpFlags::RST | TcpFlags::FIN) && !is_near {
                    return Some(false);
                }
            }
            _ => self.fits_windows(segment).then_some(())?,
        }
        if flags.has(TcpFlags::RST) {
            self.reset |= segment.sequence == self.rcv_nxt;
        } else {
            self.note_fin(PEER, flags);
            self.max_window[PEER] = self.max_window[PEER].max(self.window(PEER, segment));
        }
        self.unconfirmed_reset = flags.has(TcpFlags::RST);
        Some(!self.unconfirmed_reset)
    }

    /// Writes only on a FIN, to avoid a store-forwarding stall when both flags are read as one word.
    fn note_fin(&mut self, side: usize, flags: TcpFlags) {
        if flags.has(TcpFlags::FIN) {
            self.sent_fin[side] = true;
        }
    }

    fn fits_windows(&self, segment: &TcpHeader) -> bool {
        // One byte more at each end, for keep-alives and zero-window probes.
        let low = self.rcv_nxt.wrapping_sub(self.max_window[OWNER] + 1);
        let high = later(self.rcv_nxt, self.rcv_window_end).wrapping_add(1);
        (within(segment.sequence, low, high) || within(segment.end, low, high))
            && (segment.flags.has(TcpFlags::RST) || self.may_be_in_flight(segment.acknowledgement))
    }

    /// Whether the owner has sent this sequence number recently, or will send it next.
    pub(super) fn may_be_in_flight(&self, number: u32) -> bool {
        let window = self.max_window[PEER].max(MIN_ACK_WINDOW);
        let low = match self.state {
            TcpState::Adopted | TcpState::PickedUp => return true,
            TcpState::SynSent => self.iss,
            _ => self.snd_nxt.wrapping_sub(window + 1),
        };
        within(number, low, self.snd_nxt)
    }

    pub(super) fn is_closed(&self) -> bool {
        self.reset || self.sent_fin == [true; 2]
    }

    pub(super) fn timeout(&self, answered: bool) -> Seconds {
        if self.reset {
            RESET_TIMEOUT
        } else if self.is_opening() || self.sent_fin != [false; 2] {
            OPENING_OR_CLOSING_TIMEOUT
        } else if self.unconfirmed_reset || !answered {
            UNCONFIRMED_TIMEOUT
        } else {
            ESTABLISHED_TIMEOUT
        }
    }
}
