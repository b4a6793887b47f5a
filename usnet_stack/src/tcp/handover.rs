//! The state of a connection that was never accepted, in the form in which it moves to another
//! process that listens on the same port. Like Linux's `tcp_migrate_req`, that saves what waits for
//! a listener that closes.
//!
//! The two processes may be of different releases, so any change to the layout needs a new
//! [`VERSION`]. The switch resets a connection that its new owner does not take up.

use smoltcp::wire::{TcpControl, TcpSeqNumber, TcpTimestampRepr};

use super::handshake::{Handshake, SynOptions, SynTimer};
use crate::segment::{self, Header, MIN_MSS};

const VERSION: u8 = 1;
/// One side's ISN, timestamp, MSS, window scale, the bits for SACK and ECN, and a flag for timestamps.
const SYN_LEN: usize = 13;
const NO_SCALE: u8 = 0xff;
/// The version, the [`Stage`], the peer's window, and both sides' options. Received data follows.
pub(crate) const STATE_LEN: usize = 4 + 2 * SYN_LEN;
/// The most received data that moves. It fits in one frame.
pub(super) const MAX_DATA: usize = 60_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    SynReceived = 0,
    Established = 1,
    /// The peer's FIN follows the data.
    CloseWait = 2,
}

/// A connection on which we have sent nothing but the SYN-ACK and ACKs.
#[derive(Clone, Copy, Debug)]
pub struct Handover {
    /// Its timestamps are the latest of each side.
    pub(super) handshake: Handshake,
    pub(super) stage: Stage,
    /// The peer's window, as it is in a header.
    pub(super) window: u16,
}

impl Handover {
    pub(super) fn half_open(handshake: Handshake) -> Self {
        Self {
            handshake,
            stage: Stage::SynReceived,
            window: 0,
        }
    }

    /// The header of a segment that would carry all that the peer has sent after its SYN.
    pub(crate) fn first_header(&self) -> Header {
        let Handshake { local, remote, .. } = self.handshake;
        let control = match self.stage {
            Stage::CloseWait => TcpControl::Fin,
            _ => TcpControl::None,
        };
        Header {
            window_len: self.window,
            timestamp: (remote.timestamp.zip(local.timestamp))
                .map(|(theirs, ours)| TcpTimestampRepr::new(theirs, ours)),
            ..segment::header(control, remote.isn + 1, Some(local.isn + 1))
        }
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut bytes = vec![VERSION, self.stage as u8];
        bytes.extend(self.window.to_be_bytes());
        for syn in [self.handshake.local, self.handshake.remote] {
            bytes.extend(syn.isn.0.to_be_bytes());
            bytes.extend(syn.timestamp.unwrap_or(0).to_be_bytes());
            bytes.extend(syn.mss.to_be_bytes());
            bytes.push(syn.window_scale.unwrap_or(NO_SCALE));
            bytes.push(u8::from(syn.sack) | u8::from(syn.ecn) << 1);
            bytes.push(syn.timestamp.is_some().into());
        }
        bytes
    }

    /// Brings every value into the range that a SYN could have had.
    pub(crate) fn decode(bytes: &[u8; STATE_LEN]) -> Option<Self> {
        let (&[VERSION, stage, window @ ..], syns) = bytes.split_first_chunk::<4>()? else {
            return None;
        };
        let decode_syn = |bytes: &[u8; SYN_LEN]| {
            let [a, b, c, d, e, f, g, h, mss @ .., scale, bits, has_timestamp] = *bytes;
            SynOptions {
                isn: TcpSeqNumber(i32::from_be_bytes([a, b, c, d])),
                mss: u16::from_be_bytes(mss).clamp(MIN_MSS as u16, segment::MAX_PAYLOAD as u16),
                window_scale: (scale != NO_SCALE).then_some(scale.min(14)),
                sack: bits & 1 != 0,
                ecn: bits & 2 != 0,
                timestamp: (has_timestamp != 0).then_some(u32::from_be_bytes([e, f, g, h])),
            }
        };
        let stages = [Stage::SynReceived, Stage::Established, Stage::CloseWait];
        Some(Self {
            handshake: Handshake {
                local: decode_syn(syns.first_chunk()?),
                remote: decode_syn(syns.last_chunk()?),
                timer: SynTimer::default(),
            },
            stage: *stages.get(usize::from(stage))?,
            window: u16::from_be_bytes(window),
        })
    }
}
