//! The TCP header, as far as connection tracking needs it.

/// The flag bits of a TCP header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TcpFlags(pub u8);

#[allow(missing_docs, reason = "the names are plain")]
impl TcpFlags {
    pub const FIN: u8 = 0x01;
    pub const SYN: u8 = 0x02;
    pub const RST: u8 = 0x04;
    pub const PSH: u8 = 0x08;
    pub const ACK: u8 = 0x10;
    pub const URG: u8 = 0x20;
    pub const CWR: u8 = 0x80;

    /// Whether any of `bits` is set.
    #[inline]
    pub fn has(self, bits: u8) -> bool {
        self.0 & bits != 0
    }

    /// Whether this is a SYN without ACK, which opens a connection.
    #[inline]
    pub fn is_initial_syn(self) -> bool {
        self.has(Self::SYN) && !self.has(Self::ACK)
    }

    /// Whether these flags may occur together. Linux's conntrack accepts the same combinations.
    #[inline]
    pub(crate) fn is_valid_combination(self) -> bool {
        let (urgent, ack) = (self.has(Self::URG), self.has(Self::ACK));
        match self.0 & (Self::FIN | Self::SYN | Self::RST) {
            0 | Self::FIN => ack,
            Self::SYN => !(urgent && ack),
            Self::RST => !urgent,
            _ => false,
        }
    }
}

/// The fields of a TCP header that connection tracking uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TcpHeader {
    /// The flags.
    pub flags: TcpFlags,
    /// The sequence number.
    pub sequence: u32,
    /// The sequence number after the segment's last. SYN and FIN count as one each.
    pub end: u32,
    /// The acknowledgement number. It is valid only with the ACK flag.
    pub acknowledgement: u32,
    /// The window, not yet scaled.
    pub window: u16,
    /// The window scale that a SYN offers, at most 14 (RFC 7323 §2.3).
    pub scale: Option<u8>,
}

impl TcpHeader {
    /// `segment` must be as long as its data offset says.
    #[inline]
    pub(crate) fn parse(flags: TcpFlags, segment: &[u8]) -> Option<Self> {
        let &[_, sequence, acknowledgement, [_, _, high, low], ..] = segment.as_chunks().0 else {
            return None;
        };
        let (sequence, options) = (u32::from_be_bytes(sequence), options(segment));
        let controls = (flags.0 & (TcpFlags::SYN | TcpFlags::FIN)).count_ones();
        let offered = if flags.has(TcpFlags::SYN) {
            options
        } else {
            &[]
        };
        let scale = split_options(offered).fold(None, |scale, option| match option {
            Some(&[3, 3, shift]) => Some(shift.min(14)),
            _ => scale,
        });
        Some(Self {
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

/// Iterates over TCP options. One with a bad length yields `None` and ends the iteration.
#[inline]
fn split_options(mut rest: &[u8]) -> impl Iterator<Item = Option<&[u8]>> {
    std::iter::from_fn(move || {
        let parts = match *rest {
            [] | [0, ..] => return None,
            [1, ..] => rest.split_at_checked(1),
            [_, len @ 2..=255, ..] => rest.split_at_checked(len.into()),
            _ => None,
        };
        rest = parts.unwrap_or_default().1;
        Some(parts.map(|(option, _)| option))
    })
}

/// Whether the options parse, and MSS, window scale, SACK, timestamps and MD5 have their proper
/// lengths.
#[inline]
pub(crate) fn options_are_valid(segment: &[u8]) -> bool {
    let is_valid = |option: &[u8]| match option[0] {
        2 => option.len() == 4,
        3 => option.len() == 3,
        4 => option.len() == 2,
        5 => option.len() > 2 && option.len() % 8 == 2,
        8 => option.len() == 10,
        19 => option.len() == 18,
        _ => true,
    };
    split_options(options(segment)).all(|option| option.is_some_and(is_valid))
}
