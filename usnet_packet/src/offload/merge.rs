//! Joins the consecutive TCP segments of a batch, as the kernel's GRO would, so that a stack does
//! its work once for all of them.

use super::put;
use crate::Batch;
use crate::{ETHERNET_HEADER_LEN, Ip, TcpFlags};
use crate::{Frame, MAX_FRAME_LEN, Offload, Pool, checksum};

/// The most payload in a joined segment, which leaves room for any headers.
const MAX_PAYLOAD: usize = 65_000;
/// Shorter segments are requests and answers, of which hardly ever two come in a row.
const LEAST_FRAME_LEN: usize = 512;

/// A segment that carries data and nothing else, and whose checksum holds.
#[derive(Clone, Copy)]
struct Piece {
    ip: Ip,
    /// Where its payload starts in the frame.
    payload: usize,
    sequence: u32,
}

impl Piece {
    #[inline]
    fn of(frame: &mut Frame) -> Option<Self> {
        (frame.len() >= LEAST_FRAME_LEN && frame.len() <= MAX_PAYLOAD / 2).then_some(())?;
        let ip = Ip::parse_fast_any(frame)?;
        let tcp = ip
            .tcp(frame)
            .filter(|tcp| tcp.flags.0 & !TcpFlags::PSH == TcpFlags::ACK)?;
        (ip.segment().end == frame.len() && ip.has_valid_checksum(frame)).then_some(())?;
        if frame.offload == Offload::Unverified {
            frame.offload = Offload::Verified;
        }
        Some(Self {
            ip,
            payload: frame.len() - tcp.end.wrapping_sub(tcp.sequence) as usize,
            sequence: tcp.sequence,
        })
    }

    /// Whether `next` goes on where `frame` ends, and says all else as that does.
    fn is_continued_by(&self, frame: &[u8], next: &Self, its: &[u8]) -> bool {
        let (tcp, len) = (self.ip.segment().start, frame.len() - self.payload);
        // The Ethernet header; the acknowledgement and the header's length; the window; the options.
        let same = [
            0..ETHERNET_HEADER_LEN,
            tcp + 8..tcp + 13,
            tcp + 14..tcp + 16,
            tcp + 20..self.payload,
        ];
        next.sequence == self.sequence.wrapping_add(len as u32)
            && len + its.len() - next.payload <= MAX_PAYLOAD
            && (next.ip.inbound(), next.payload) == (self.ip.inbound(), self.payload)
            && same
                .into_iter()
                .all(|part| frame[part.clone()] == its[part])
    }
}

/// Passes on the batch's frames in order, some of them joined. Those are for a stack to read: they
/// are above the MTU, and only their [`Offload::Verified`] stands for their checksum.
pub fn merge(batch: &mut Batch, pool: &mut Pool, mut emit: impl FnMut(Frame, &mut Pool)) {
    let mut run: Option<(Frame, Piece)> = None;
    let mut finish = |run: Option<(Frame, Piece)>, next: Option<Frame>, pool: &mut Pool| {
        if let Some((mut frame, first)) = run {
            if frame.len() > first.ip.segment().end {
                correct_length(&mut frame, first.ip.source.is_ipv4());
            }
            emit(frame, pool);
        }
        next.map(|frame| emit(frame, pool))
    };
    for mut frame in batch.drain() {
        let Some(piece) = Piece::of(&mut frame) else {
            finish(run.take(), Some(frame), pool);
            continue;
        };
        match &mut run {
            Some((joined, first)) if first.is_continued_by(joined, &piece, &frame) => {
                append(joined, &frame[piece.payload..], pool);
                joined[first.ip.segment().start + 13] |= frame[piece.ip.segment().start + 13];
                pool.recycle(frame);
            }
            _ => drop(finish(run.replace((frame, piece)), None, pool)),
        }
    }
    finish(run, None, pool);
}

/// Sets the FIN flag in `data` if `next` is the bare FIN that follows it, and says whether it has. A
/// program that writes and closes sends those two, and Linux too joins them if both are still queued.
#[inline]
pub fn absorb_fin(data: &mut Frame, next: &Frame) -> bool {
    /// Ethernet, IPv6, and TCP with timestamps.
    const LONGEST_FIN: usize = 14 + 40 + 32;
    // The flags are part of the checksum, so that must not have been finished.
    let is_unfinished =
        |it: &Frame| matches!(it.offload, Offload::Partial(_) | Offload::Segments(..));
    let piece = |frame: &Frame, flags| {
        let ip = Ip::parse_fast_any(frame)?;
        let tcp = (ip.tcp(frame)).filter(|tcp| tcp.flags.0 & !TcpFlags::PSH == flags)?;
        let len = tcp.end.wrapping_sub(tcp.sequence) - u32::from(tcp.flags.has(TcpFlags::FIN));
        (ip.segment().end == frame.len()).then_some(Piece {
            ip,
            payload: frame.len() - len as usize,
            sequence: tcp.sequence,
        })
    };
    if next.len() <= LONGEST_FIN
        && is_unfinished(data)
        && let Some(fin) = piece(next, TcpFlags::FIN | TcpFlags::ACK)
        && let Some(first) = piece(data, TcpFlags::ACK)
        && fin.payload == next.len()
        && first.payload < data.len()
        && first.is_continued_by(data, &fin, next)
    {
        data[first.ip.segment().start + 13] |= TcpFlags::FIN;
        return true;
    }
    false
}

fn correct_length(frame: &mut [u8], ipv4: bool) {
    let packet = &mut frame[ETHERNET_HEADER_LEN..];
    if ipv4 {
        put(packet, 2, packet.len() as u16);
        put(packet, 10, 0);
        put(packet, 10, !checksum::sum(&packet[..20]));
    } else {
        put(packet, 4, (packet.len() - 40) as u16);
    }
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
