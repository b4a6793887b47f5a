//! TCP's headers, and the places in a stream that their numbers stand for.

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{IpRepr, Ipv4Packet, Ipv6Packet, TcpControl, TcpPacket, TcpRepr, TcpSeqNumber};
use usnet_packet::Tuple;

use crate::options::Marks;

/// The most payload in a large segment. With its headers it stays under Linux's `gso_max_size`.
pub(super) const MAX_PAYLOAD: usize = 65_000;
/// The least that a peer can make us put in a full segment: Linux's `tcp_min_snd_mss`.
pub(super) const MIN_MSS: usize = 48;

/// A segment without its payload.
pub(super) type Header = TcpRepr<'static>;

/// How far into one direction's stream a byte is. The first is at 0, and so the SYN is at -1.
pub(super) type Position = i64;

/// Turns positions into sequence numbers and back. It holds the number of the stream's SYN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Numbering(pub(super) TcpSeqNumber);

impl Numbering {
    pub(super) fn number(self, position: Position) -> TcpSeqNumber {
        TcpSeqNumber(self.0.0.wrapping_add((position + 1) as i32))
    }

    /// Of the positions with this number, the one closest to `near`.
    pub(super) fn position(self, number: TcpSeqNumber, near: Position) -> Position {
        near + Position::from(number.0.wrapping_sub(self.number(near).0))
    }
}

/// The bytes from one position to another, or none if that is not further on.
pub(super) fn distance(from: Position, to: Position) -> usize {
    usize::try_from(to - from).unwrap_or(0)
}

/// Only the IPv4 header's checksum is left to smoltcp. TCP's is checked once on the way in, and
/// left to the last link that can fill it on the way out.
pub(super) fn checksums() -> ChecksumCapabilities {
    let mut checksums = ChecksumCapabilities::ignored();
    checksums.ipv4 = smoltcp::phy::Checksum::Tx;
    checksums
}

pub(super) fn ip_header_len(tuple: &Tuple) -> usize {
    usnet_packet::ip_header_len(tuple.local)
}

/// The MSS for a packet of `mtu` bytes. TCP's options come out of that (RFC 6691).
pub(super) fn mss_for(tuple: &Tuple, mtu: usize) -> usize {
    mtu.saturating_sub(ip_header_len(tuple) + 20)
        .clamp(MIN_MSS, MAX_PAYLOAD)
}

/// A header without options. [`write()`] fills in the ports.
pub(super) fn bare(
    control: TcpControl,
    sequence: TcpSeqNumber,
    acknowledged: Option<TcpSeqNumber>,
) -> Header {
    TcpRepr {
        src_port: 0,
        dst_port: 0,
        control,
        seq_number: sequence,
        ack_number: acknowledged,
        window_len: 0,
        window_scale: None,
        max_seg_size: None,
        sack_permitted: false,
        sack_ranges: [None; 3],
        timestamp: None,
        payload: &[],
    }
}

/// Writes the IP header of `packet`, which goes from the tuple's local end to its remote end.
pub(super) fn write_ip(tuple: &Tuple, marks: Marks, packet: &mut [u8]) {
    let (source, destination) = (tuple.local.into(), tuple.remote.into());
    let (len, version) = (
        packet.len() - ip_header_len(tuple),
        usize::from(tuple.local.is_ipv6()),
    );
    IpRepr::new(
        source,
        destination,
        tuple.protocol.into(),
        len,
        marks.hop_limit[version],
    )
    .emit(&mut *packet, &checksums());
    match marks.traffic_class[version] {
        0 => {}
        class if tuple.local.is_ipv6() => {
            Ipv6Packet::new_unchecked(packet).set_traffic_class(class)
        }
        class => {
            packet[1] = class;
            Ipv4Packet::new_unchecked(packet).fill_checksum();
        }
    }
}

/// Writes the IP and TCP headers of `packet`. What comes after them is its payload, and is left alone.
pub(super) fn write(tuple: &Tuple, mut marks: Marks, header: &Header, packet: &mut [u8]) {
    let (source, destination) = (tuple.local.into(), tuple.remote.into());
    // The last two bits would say that we take part in ECN.
    marks.traffic_class = marks.traffic_class.map(|class| class & !3);
    write_ip(tuple, marks, packet);
    let header = TcpRepr {
        src_port: tuple.local_port,
        dst_port: tuple.remote_port,
        ..*header
    };
    let mut tcp = TcpPacket::new_unchecked(&mut packet[ip_header_len(tuple)..]);
    header.emit(&mut tcp, &source, &destination, &checksums());
    // smoltcp pads a lone timestamp option at its end. Receivers have a fast path for two NOPs in
    // front of it (RFC 7323 appendix A).
    if let options @ [8, 10, _, _, _, _, _, _, _, _, _, _] = tcp.options_mut() {
        options.copy_within(..10, 2);
        options[..2].fill(1);
    }
}

/// A segment that has arrived.
pub(super) struct Segment<'a> {
    pub(super) header: Header,
    /// The length of its payload.
    pub(super) len: usize,
    /// Its IP packet, which ends with the payload. The receiver may write over it.
    pub(super) packet: &'a mut [u8],
}

impl<'a> Segment<'a> {
    /// Reads a packet whose checksum has been seen to.
    pub(super) fn read(tuple: &Tuple, packet: &'a mut [u8]) -> Option<Self> {
        let tcp = TcpPacket::new_checked(packet.get(ip_header_len(tuple)..)?).ok()?;
        let (source, destination) = (tuple.remote.into(), tuple.local.into());
        let parsed = TcpRepr::parse(&tcp, &source, &destination, &checksums()).ok()?;
        Some(Self {
            len: parsed.payload.len(),
            header: TcpRepr {
                payload: &[],
                ..parsed
            },
            packet,
        })
    }

    /// How many sequence numbers it takes up.
    pub(super) fn span(&self) -> usize {
        self.len + self.header.control.len()
    }

    /// Whether it asks for a new connection.
    pub(super) fn opens(&self) -> bool {
        self.header.control == TcpControl::Syn && self.header.ack_number.is_none()
    }

    /// The answer to it where there is no connection (RFC 9293 §3.10.7.1).
    pub(super) fn reset(&self) -> Option<Header> {
        let end = self.header.seq_number + self.span();
        (self.header.control != TcpControl::Rst).then(|| match self.header.ack_number {
            Some(acknowledged) => bare(TcpControl::Rst, acknowledged, None),
            None => bare(TcpControl::Rst, TcpSeqNumber(0), Some(end)),
        })
    }
}
