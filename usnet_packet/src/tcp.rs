//! What a firewall needs of a TCP header.

use crate::{Ip, Transport};

/// The flag bits of a TCP header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TcpFlags(pub u8);

impl TcpFlags {
    /// No more data from the sender.
    pub const FIN: u8 = 0x01;
    /// Synchronise sequence numbers.
    pub const SYN: u8 = 0x02;
    /// Reset the connection.
    pub const RST: u8 = 0x04;
    /// Push.
    pub const PSH: u8 = 0x08;
    /// The acknowledgement number is valid.
    pub const ACK: u8 = 0x10;
    /// The urgent pointer is valid.
    pub const URG: u8 = 0x20;
    /// Congestion window reduced.
    pub const CWR: u8 = 0x80;

    /// Whether any of `bits` is set.
    pub fn has(self, bits: u8) -> bool {
        self.0 & bits != 0
    }

    /// Whether the segment asks for a new connection.
    pub fn is_initial_syn(self) -> bool {
        self.has(Self::SYN) && !self.has(Self::ACK)
    }

    /// Whether any TCP sends these together. Linux's conntrack takes the same.
    #[inline]
    pub(super) fn make_sense(self) -> bool {
        let (urgent, ack) = (self.has(Self::URG), self.has(Self::ACK));
        match self.0 & (Self::FIN | Self::SYN | Self::RST) {
            0 | Self::FIN => ack,
            Self::SYN => !(urgent && ack),
            Self::RST => !urgent,
            _ => false,
        }
    }
}

/// The numbers in a TCP header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TcpHeader {
    /// Its flags.
    pub flags: TcpFlags,
    /// The first sequence number that the segment takes up.
    pub sequence: u32,
    /// The one after its last; SYN and FIN take one each.
    pub end: u32,
    /// The next that the sender expects, if the flag says so.
    pub acknowledgement: u32,
    /// As it stands in the header.
    pub window: u16,
    /// The window scale that a SYN offers, at most 14 (RFC 7323 §2.3).
    pub scale: Option<u8>,
}

impl Ip {
    /// The TCP header of `frame`, from which this was parsed.
    #[inline]
    pub fn tcp(&self, frame: &[u8]) -> Option<TcpHeader> {
        let Transport::Tcp(flags) = self.transport else {
            return None;
        };
        let segment = &frame[self.segment()];
        let &[_, sequence, acknowledgement, [_, _, high, low], ..] = segment.as_chunks().0 else {
            return None;
        };
        let (sequence, options) = (u32::from_be_bytes(sequence), options(segment));
        let controls = (flags.0 & (TcpFlags::SYN | TcpFlags::FIN)).count_ones();
        let mut scale = None;
        if flags.has(TcpFlags::SYN) {
            walk(options, |option| {
                if let [3, 3, shift] = *option {
                    scale = Some(shift.min(14));
                }
            });
        }
        Some(TcpHeader {
            flags,
            sequence,
            end: sequence.wrapping_add((segment.len() - 20 - options.len()) as u32 + controls),
            acknowledgement: u32::from_be_bytes(acknowledgement),
            window: u16::from_be_bytes([high, low]),
            scale,
        })
    }
}

fn options(segment: &[u8]) -> &[u8] {
    let end = usize::from(segment[12] >> 4) * 4;
    segment.get(20..end).unwrap_or_default()
}

/// Visits each option. Returns `false` if one runs past the end.
fn walk(mut options: &[u8], mut visit: impl FnMut(&[u8])) -> bool {
    loop {
        let len = match *options {
            [] | [0, ..] => return true,
            [1, ..] => 1,
            [_, len @ 2..=255, ..] => len.into(),
            _ => return false,
        };
        match options.split_off(..len) {
            Some(option) => visit(option),
            None => return false,
        }
    }
}

/// Whether the options fill their room, and the common ones have their right lengths.
#[inline]
pub(super) fn options_are_sound(segment: &[u8]) -> bool {
    let mut sound = true;
    let whole = walk(options(segment), |option| {
        sound &= match option[0] {
            2 => option.len() == 4,
            3 => option.len() == 3,
            4 => option.len() == 2,
            5 => option.len() > 2 && option.len() % 8 == 2,
            8 => option.len() == 10,
            19 => option.len() == 18,
            _ => true,
        };
    });
    whole && sound
}
