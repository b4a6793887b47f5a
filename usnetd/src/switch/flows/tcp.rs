//! Follows a TCP connection's flags and windows, after van Rooij's "Real Stateful TCP Packet
//! Filtering in IP Filter", as Linux's conntrack does.
//!
//! The flow's owner is believed, and the peer is checked against what the owner has said. So a
//! forged segment moves no window.

use usnet_packet::{TcpFlags, TcpHeader};

use super::Seconds;

/// How long a connection outlives its last segment. But for the last, these are conntrack's. Each
/// is longer than the time between two looks at the kernel's sockets.
const ESTABLISHED: Seconds = 5 * 24 * 3600;
const DOUBTFUL: Seconds = 300;
const OPENING_OR_CLOSING: Seconds = 120;
const RESET: Seconds = 30;

/// How far an acknowledgement may lag behind at least, whatever the peer's window.
const LEAST_LAG: u32 = 66_000;
/// What stands in for the window of a connection that was picked up.
const NEAR: u32 = 1 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Phase {
    /// Begun before we saw it, and the owner has not spoken since.
    #[default]
    Unheard,
    /// Picked up in mid-stream. The window scale and what is in flight are unknown, so no segment
    /// can be refused for its numbers.
    PickedUp,
    SynSent,
    SynReceived,
    Synchronised,
}

/// Pairs have the owner's value first.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tracker {
    phase: Phase,
    /// The number of the owner's SYN.
    first: u32,
    /// The number after all that the owner has sent.
    sent: u32,
    /// The number that the owner expects next, and the end of its window.
    expected: u32,
    edge: u32,
    widest: [u32; 2],
    scales: [Option<u8>; 2],
    finished: [bool; 2],
    reset: bool,
    /// The peer's last segment was a reset that the owner may not have believed (RFC 5961 §3.2).
    doubtful: bool,
}

/// Whether `number` lies from `low` to `high`, going round.
#[inline]
pub(in crate::switch) fn within(number: u32, low: u32, high: u32) -> bool {
    number.wrapping_sub(low) <= high.wrapping_sub(low)
}

#[inline]
pub(in crate::switch) fn later(one: u32, other: u32) -> u32 {
    if (other.wrapping_sub(one) as i32) > 0 {
        other
    } else {
        one
    }
}

impl Tracker {
    /// Scaling takes the consent of both, and a SYN's own window is never scaled (RFC 7323 §2.2).
    fn window(&self, side: usize, segment: &TcpHeader) -> u32 {
        let scale = self.scales[1 - side].and(self.scales[side]);
        let scale = scale.filter(|_| !segment.flags.has(TcpFlags::SYN));
        u32::from(segment.window) << scale.unwrap_or(0)
    }

    fn is_opening(&self) -> bool {
        matches!(self.phase, Phase::SynSent | Phase::SynReceived)
    }

    /// Notes a segment from the owner. Returns whether it starts a new connection.
    pub(super) fn send(&mut self, segment: &TcpHeader) -> bool {
        let flags = segment.flags;
        if flags.is_initial_syn() {
            let is_new = !self.is_opening() || self.reset || self.first != segment.sequence;
            if is_new {
                *self = Self {
                    phase: Phase::SynSent,
                    first: segment.sequence,
                    sent: segment.end,
                    widest: [segment.window.into(), 0],
                    scales: [segment.scale, None],
                    ..Self::default()
                };
            }
            return is_new;
        }
        (self.reset, self.doubtful) = (flags.has(TcpFlags::RST), false);
        if self.reset {
            return false;
        }
        self.note_fin(0, flags);
        match self.phase {
            // It acknowledges a SYN that came by a way that we do not see.
            Phase::Unheard | Phase::PickedUp | Phase::SynSent => {
                (self.phase, self.expected) = (Phase::PickedUp, segment.acknowledgement);
                return false;
            }
            Phase::SynReceived if flags.has(TcpFlags::SYN) => {}
            Phase::SynReceived => {
                self.phase = Phase::Synchronised;
                (self.expected, self.edge) = (segment.acknowledgement, segment.acknowledgement);
            }
            Phase::Synchronised => {}
        }
        let window = self.window(0, segment);
        self.sent = later(self.sent, segment.end);
        self.expected = later(self.expected, segment.acknowledgement);
        self.edge = later(self.edge, segment.acknowledgement.wrapping_add(window));
        self.widest[0] = self.widest[0].max(window);
        false
    }

    /// Notes a segment from the peer, if it can belong to the connection. `None` if it cannot, and
    /// otherwise whether it shows that the peer is taking part.
    pub(super) fn receive(&mut self, segment: &TcpHeader) -> Option<bool> {
        let flags = segment.flags;
        let acknowledges_syn = flags.has(TcpFlags::ACK)
            && within(
                segment.acknowledgement,
                self.first.wrapping_add(1),
                self.sent,
            );
        match self.phase {
            // A bare SYN is a simultaneous open, while a socket has this very tuple.
            _ if self.is_opening() && flags.has(TcpFlags::SYN) => {
                (acknowledges_syn || (flags.is_initial_syn() && !self.reset)).then_some(())?;
                self.phase = Phase::SynReceived;
                self.expected = segment.sequence.wrapping_add(1);
                self.edge = self.expected.wrapping_add(self.widest[0]);
                (self.widest[1], self.scales[1]) = (segment.window.into(), segment.scale);
                return Some(acknowledges_syn);
            }
            Phase::SynSent if flags.has(TcpFlags::RST) => {
                self.reset |= acknowledges_syn;
                return acknowledges_syn.then_some(false);
            }
            // A peer that still has an earlier connection says so, and the owner must reset that
            // (RFC 9293 §3.5.1).
            Phase::SynSent => return (segment.end == segment.sequence).then_some(false),
            _ if flags.is_initial_syn() => return None,
            // No blind guess ends such a flow.
            Phase::Unheard | Phase::PickedUp => {
                let distance = (segment.sequence.wrapping_sub(self.expected) as i32).unsigned_abs();
                let is_near = self.phase == Phase::PickedUp && distance <= NEAR;
                if flags.has(TcpFlags::RST | TcpFlags::FIN) && !is_near {
                    return Some(false);
                }
            }
            _ => self.fits_windows(segment).then_some(())?,
        }
        if flags.has(TcpFlags::RST) {
            self.reset |= segment.sequence == self.expected;
        } else {
            self.note_fin(1, flags);
            self.widest[1] = self.widest[1].max(self.window(1, segment));
        }
        self.doubtful = flags.has(TcpFlags::RST);
        Some(!self.doubtful)
    }

    /// It writes only for a FIN: both flags are read next, and that would wait for the write.
    fn note_fin(&mut self, side: usize, flags: TcpFlags) {
        if flags.has(TcpFlags::FIN) {
            self.finished[side] = true;
        }
    }

    fn fits_windows(&self, segment: &TcpHeader) -> bool {
        // One more each way, for keep-alives and for probes of a closed window.
        let low = self.expected.wrapping_sub(self.widest[0] + 1);
        let high = later(self.expected, self.edge).wrapping_add(1);
        (within(segment.sequence, low, high) || within(segment.end, low, high))
            && (segment.flags.has(TcpFlags::RST) || self.may_be_in_flight(segment.acknowledgement))
    }

    /// Whether the owner has lately sent this number, or is about to.
    pub(super) fn may_be_in_flight(&self, number: u32) -> bool {
        let low = match self.phase {
            Phase::Unheard | Phase::PickedUp => return true,
            Phase::SynSent => self.first,
            _ => self.sent.wrapping_sub(self.widest[1].max(LEAST_LAG) + 1),
        };
        within(number, low, self.sent)
    }

    pub(super) fn is_closed(&self) -> bool {
        self.reset || self.finished == [true; 2]
    }

    pub(super) fn life(&self, answered: bool) -> Seconds {
        if self.reset {
            RESET
        } else if self.is_opening() || self.finished != [false; 2] {
            OPENING_OR_CLOSING
        } else if self.doubtful || !answered {
            DOUBTFUL
        } else {
            ESTABLISHED
        }
    }
}
