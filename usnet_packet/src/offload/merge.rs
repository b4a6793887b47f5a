//! Merges consecutive TCP segments, as Linux's GRO does, so that a stack handles them as one.

use crate::wire::ip::update_length;
use crate::{Batch, ETHERNET_HEADER_LEN, Frame, Ip, MAX_FRAME_LEN, Offload, Pool, TcpFlags};

/// The most payload in a merged segment. It leaves room for any headers.
const MAX_PAYLOAD: usize = 65_000;
/// Shorter frames are mostly single requests and replies, which have no neighbour to merge with.
const MIN_FRAME_LEN: usize = 512;

/// The parsed headers of a TCP segment that fills its frame and has no IP options.
#[derive(Clone, Copy)]
struct Segment {
    ip: Ip,
    /// The offset of the payload in the frame.
    payload: usize,
    sequence: u32,
}

impl Segment {
    /// Returns `None` unless the segment has exactly `flags`, apart from PSH.
    #[inline]
    fn parse(frame: &[u8], flags: u8) -> Option<Self> {
        let ip = Ip::parse_fast_any(frame)?;
        let tcp = ip.tcp(frame)?;
        let len = tcp.end.wrapping_sub(tcp.sequence) - u32::from(tcp.flags.has(TcpFlags::FIN));
        (tcp.flags.0 & !TcpFlags::PSH == flags && ip.segment().end == frame.len()).then(|| Self {
            ip,
            payload: frame.len() - len as usize,
            sequence: tcp.sequence,
        })
    }

    /// Parses a data segment that is worth merging, and marks the frame's checksum as verified.
    #[inline]
    fn mergeable(frame: &mut Frame) -> Option<Self> {
        if !(MIN_FRAME_LEN..=MAX_PAYLOAD / 2).contains(&frame.len()) {
            return None;
        }
        let segment =
            Self::parse(frame, TcpFlags::ACK).filter(|it| it.ip.has_valid_checksum(frame))?;
        if frame.offload == Offload::Unverified {
            frame.offload = Offload::Verified;
        }
        Some(segment)
    }

    /// The offset of the TCP flags in the frame.
    fn flags_offset(&self) -> usize {
        self.ip.segment().start + 13
    }

    /// Whether `next` starts at the sequence number where `frame` ends, and otherwise has the same
    /// headers.
    fn is_continued_by(&self, frame: &[u8], next: &Self, next_frame: &[u8]) -> bool {
        let (tcp, len) = (self.ip.segment().start, frame.len() - self.payload);
        // The data offset is compared along with the acknowledgement number.
        let (acknowledgement, window) = (tcp + 8..tcp + 13, tcp + 14..tcp + 16);
        // The first two bytes of either IP header hold its ECN field.
        let (ethernet, options) = (0..ETHERNET_HEADER_LEN + 2, tcp + 20..self.payload);
        let mut fields = [ethernet, acknowledgement, window, options].into_iter();
        next.sequence == self.sequence.wrapping_add(len as u32)
            && len + next_frame.len() - next.payload <= MAX_PAYLOAD
            && (next.ip.inbound(), next.payload) == (self.ip.inbound(), self.payload)
            && fields.all(|field| frame[field.clone()] == next_frame[field])
    }
}

/// Emits the batch's frames in order, with consecutive segments merged. A merged frame is only for
/// a stack to read: it exceeds the MTU, and its checksum field is stale although it is marked
/// [`Offload::Verified`].
pub fn merge(batch: &mut Batch, pool: &mut Pool, mut emit: impl FnMut(Frame, &mut Pool)) {
    // The frame that is being extended, and the headers of its first segment.
    let mut run: Option<(Frame, Segment)> = None;
    for mut frame in batch.drain() {
        let Some(segment) = Segment::mergeable(&mut frame) else {
            finish(run.take(), pool, &mut emit);
            emit(frame, pool);
            continue;
        };
        match &mut run {
            Some((merged, first)) if first.is_continued_by(merged, &segment, &frame) => {
                append(merged, &frame[segment.payload..], pool);
                merged[first.flags_offset()] |= frame[segment.flags_offset()];
                pool.recycle(frame);
            }
            _ => finish(run.replace((frame, segment)), pool, &mut emit),
        }
    }
    finish(run, pool, &mut emit);
}

/// Emits a run's frame, with its IP length corrected if it has grown.
fn finish(run: Option<(Frame, Segment)>, pool: &mut Pool, mut emit: impl FnMut(Frame, &mut Pool)) {
    if let Some((mut frame, first)) = run {
        if frame.len() > first.ip.segment().end {
            update_length(&mut frame[ETHERNET_HEADER_LEN..], first.ip.source.is_ipv4());
        }
        emit(frame, pool);
    }
}

/// If `next` is the empty FIN that follows `data`, sets the FIN flag in `data` and returns `true`.
/// A program that writes and then closes sends such a pair, and Linux too merges it if both are
/// still queued.
#[inline]
pub fn absorb_fin(data: &mut Frame, next: &Frame) -> bool {
    /// Ethernet, IPv6, and TCP with timestamps.
    const MAX_FIN_LEN: usize = 14 + 40 + 32;
    // The checksum covers the flags, so it must still be partial.
    if next.len() <= MAX_FIN_LEN
        && matches!(data.offload, Offload::Partial(_) | Offload::Segments(..))
        && let Some(fin) = Segment::parse(next, TcpFlags::FIN | TcpFlags::ACK)
        && let Some(first) = Segment::parse(data, TcpFlags::ACK)
        && fin.payload == next.len()
        && first.payload < data.len()
        && first.is_continued_by(data, &fin, next)
    {
        data[first.flags_offset()] |= TcpFlags::FIN;
        return true;
    }
    false
}

fn append(frame: &mut Frame, bytes: &[u8], pool: &mut Pool) {
    let len = frame.len();
    if frame.capacity() < MAX_FRAME_LEN {
        let mut large = pool.take(MAX_FRAME_LEN);
        large[..len].copy_from_slice(frame);
        pool.recycle(std::mem::replace(frame, large));
    }
    (frame.len, frame.offload) = (len + bytes.len(), Offload::Verified);
    frame[len..].copy_from_slice(bytes);
}
