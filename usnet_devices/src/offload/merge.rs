//! Joins the consecutive TCP segments of a batch, as the kernel's GRO would, so that a stack does
//! its work once for all of them.

use super::put;
use crate::packet::{ETHERNET_HEADER_LEN, Ip, TcpFlags};
use crate::queue::Batch;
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
        let ip = Ip::plain_of_either_version(frame)?;
        let tcp = ip
            .tcp(frame)
            .filter(|tcp| tcp.flags.0 & !TcpFlags::PSH == TcpFlags::ACK)?;
        (ip.segment().end == frame.len() && ip.checksum_holds(frame)).then_some(())?;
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
        let ip = Ip::plain_of_either_version(frame)?;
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Sample, parse_ip};

    fn merged(frames: impl IntoIterator<Item = Frame>) -> Vec<Frame> {
        let (mut batch, mut all) = (Batch::default(), Vec::new());
        frames.into_iter().for_each(|frame| batch.push(frame));
        merge(&mut batch, &mut Pool::default(), |frame, _| all.push(frame));
        all
    }

    #[test]
    fn a_run_becomes_the_one_segment_that_could_have_been_sent() {
        let bytes = Vec::from_iter((0..64_000_u32).map(|place| (place % 251) as u8));
        for [from, to] in [
            ["198.51.100.2:1", "198.51.100.1:2"],
            ["[2001:db8::2]:1", "[2001:db8::1]:2"],
        ] {
            let part = |start: usize, len| {
                let sample = Sample::tcp(from, to, TcpFlags::ACK)
                    .numbers((start as u32).wrapping_sub(1500), 7);
                sample.payload(&bytes[start..][..len]).frame()
            };
            let [whole] = &merged((0..64).map(|place| part(1000 * place, 1000)))[..] else {
                panic!("they are not joined")
            };
            let (mut expected, ip) = (part(0, 64_000), parse_ip(whole));
            let checksum = ip.checksum_place().unwrap().position();
            expected[checksum..][..2].copy_from_slice(&whole[checksum..][..2]);
            assert!(**whole == *expected && ip.checksum_holds(whole));
        }
    }

    #[test]
    fn only_the_bare_fin_that_follows_unfinished_data_is_absorbed() {
        let segment = |port: u16, flags, sequence, payload: &[u8]| {
            let sample = Sample::tcp(&format!("[2001:db8::1]:{port}"), "[2001:db8::2]:2", flags);
            sample.numbers(sequence, 7).payload(payload).frame()
        };
        let (ack, fin) = (TcpFlags::ACK, TcpFlags::ACK | TcpFlags::FIN);
        let (mut data, its_fin) = (segment(1, ack, 0, b"abc"), segment(1, fin, 3, b""));
        assert!(!absorb_fin(&mut data, &its_fin));
        data.offload = Offload::Partial(parse_ip(&data).checksum_place().unwrap());
        for other in [
            segment(9, fin, 3, b""),
            segment(1, fin, 4, b""),
            segment(1, fin, 3, b"d"),
            segment(1, ack, 3, b""),
        ] {
            assert!(!absorb_fin(&mut data, &other));
        }
        assert!(absorb_fin(&mut data, &its_fin));
        assert_eq!(parse_ip(&data).tcp(&data).unwrap().flags.0, fin);
    }

    #[test]
    fn nothing_is_joined_across_a_gap_a_difference_or_a_bad_checksum() {
        let segment = |port: u16, flags, sequence, acknowledged| {
            let sample = Sample::tcp(&format!("198.51.100.2:{port}"), "198.51.100.1:2", flags);
            sample
                .numbers(sequence, acknowledged)
                .payload(&[1; 1000])
                .frame()
        };
        let (ack, mut damaged) = (TcpFlags::ACK, segment(1, TcpFlags::ACK, 1000, 7));
        damaged[100] ^= 1;
        let others = [
            (1, ack, 1001, 7),
            (9, ack, 1000, 7),
            (1, ack, 1000, 8),
            (1, ack | TcpFlags::FIN, 1000, 7),
        ];
        let others =
            others.map(|(port, flags, sequence, acked)| segment(port, flags, sequence, acked));
        for second in others.into_iter().chain([damaged]) {
            let bytes = second.to_vec();
            assert_eq!(*merged([segment(1, ack, 0, 7), second])[1], bytes);
        }
    }
}
