//! Parses and writes TCP/IP headers, and maps sequence numbers to positions in a stream.

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    IpRepr, Ipv4Packet, Ipv6Packet, TcpControl, TcpPacket, TcpRepr, TcpSeqNumber, TcpTimestampRepr,
};
use usnet_packet::{ECN_MASK, Tuple};

use crate::options::{DEFAULT_HOP_LIMIT, IpSettings};

/// The largest payload of a GSO segment. With its headers it stays under Linux's `gso_max_size`.
pub(crate) const MAX_PAYLOAD: usize = 65_000;
/// The smallest MSS that we accept from a peer: Linux's `tcp_min_snd_mss`.
pub(crate) const MIN_MSS: usize = 48;

/// ECT(0) and CE, two values of the IP header's ECN field.
pub(crate) const ECN_CAPABLE: u8 = 2;
pub(crate) const CONGESTION_EXPERIENCED: u8 = 3;

/// A TCP header without its ports. It is smoltcp's `TcpRepr`, and what that lacks of ECN.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub(crate) control: TcpControl,
    pub(crate) seq_number: TcpSeqNumber,
    pub(crate) ack_number: Option<TcpSeqNumber>,
    pub(crate) window_len: u16,
    pub(crate) window_scale: Option<u8>,
    pub(crate) max_seg_size: Option<u16>,
    pub(crate) sack_permitted: bool,
    pub(crate) sack_ranges: [Option<(u32, u32)>; 3],
    pub(crate) timestamp: Option<TcpTimestampRepr>,
    pub(crate) ece: bool,
    pub(crate) cwr: bool,
    /// The ECN field of the IP header.
    pub(crate) ecn: u8,
}

impl Header {
    #[inline]
    fn to_repr(self, src_port: u16, dst_port: u16) -> TcpRepr<'static> {
        TcpRepr {
            src_port,
            dst_port,
            control: self.control,
            seq_number: self.seq_number,
            ack_number: self.ack_number,
            window_len: self.window_len,
            window_scale: self.window_scale,
            max_seg_size: self.max_seg_size,
            sack_permitted: self.sack_permitted,
            sack_ranges: self.sack_ranges,
            timestamp: self.timestamp,
            payload: &[],
        }
    }

    /// Its length on the wire, with options.
    #[inline]
    pub(crate) fn header_len(&self) -> usize {
        self.to_repr(0, 0).header_len()
    }
}

/// A byte's offset in one direction's stream. Unlike a sequence number it does not wrap. The first
/// byte is at 0, and the SYN at -1.
pub(crate) type Position = i64;

/// A range of bytes in one direction's stream.
pub(crate) type Span = std::ops::Range<Position>;

/// Converts between positions and sequence numbers. Holds the initial sequence number (ISN).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SequenceSpace(pub(super) TcpSeqNumber);

impl SequenceSpace {
    pub(crate) fn sequence(self, position: Position) -> TcpSeqNumber {
        TcpSeqNumber(self.0.0.wrapping_add((position + 1) as i32))
    }

    /// The position closest to `near` that has this sequence number.
    pub(crate) fn position(self, number: TcpSeqNumber, near: Position) -> Position {
        near + Position::from(number.0.wrapping_sub(self.sequence(near).0))
    }
}

/// `to - from`, or 0 if that is negative.
pub(crate) fn distance(from: Position, to: Position) -> usize {
    usize::try_from(to - from).unwrap_or(0)
}

/// smoltcp computes only the IPv4 header checksum. The TCP checksum is verified once on ingress,
/// and offloaded as far as possible on egress.
pub(crate) fn checksums() -> ChecksumCapabilities {
    let mut checksums = ChecksumCapabilities::ignored();
    checksums.ipv4 = smoltcp::phy::Checksum::Tx;
    checksums
}

pub(crate) fn ip_header_len(tuple: &Tuple) -> usize {
    usnet_packet::ip_header_len(tuple.local)
}

/// The MSS for a packet of `mtu` bytes. It includes TCP options (RFC 6691).
pub(crate) fn mss_for(tuple: &Tuple, mtu: usize) -> usize {
    mtu.saturating_sub(ip_header_len(tuple) + 20)
        .clamp(MIN_MSS, MAX_PAYLOAD)
}

/// A header without options or window.
pub(crate) fn header(control: TcpControl, seq: TcpSeqNumber, ack: Option<TcpSeqNumber>) -> Header {
    Header {
        ece: false,
        cwr: false,
        ecn: 0,
        control,
        seq_number: seq,
        ack_number: ack,
        window_len: 0,
        window_scale: None,
        max_seg_size: None,
        sack_permitted: false,
        sack_ranges: [None; 3],
        timestamp: None,
    }
}

/// Writes the IP header of `packet`, which goes from the tuple's local end to its remote end.
pub(crate) fn write_ip_header(tuple: &Tuple, settings: IpSettings, packet: &mut [u8]) {
    let (source, destination) = (tuple.local.into(), tuple.remote.into());
    let (len, is_ipv6) = (packet.len() - ip_header_len(tuple), tuple.local.is_ipv6());
    let hop_limit = settings.hop_limit[usize::from(is_ipv6)].unwrap_or(DEFAULT_HOP_LIMIT);
    let header = IpRepr::new(source, destination, tuple.protocol.into(), len, hop_limit);
    header.emit(&mut *packet, &checksums());
    match settings.traffic_class[usize::from(is_ipv6)] {
        0 => {}
        class if is_ipv6 => Ipv6Packet::new_unchecked(packet).set_traffic_class(class),
        class => {
            packet[1] = class;
            Ipv4Packet::new_unchecked(packet).fill_checksum();
        }
    }
}

/// Writes the IP and TCP headers at the start of `packet`, and leaves the payload untouched.
pub(crate) fn write_headers(tuple: &Tuple, mut ip: IpSettings, header: &Header, packet: &mut [u8]) {
    let (source, destination) = (tuple.local.into(), tuple.remote.into());
    ip.traffic_class = ip.traffic_class.map(|class| class & !ECN_MASK | header.ecn);
    write_ip_header(tuple, ip, packet);
    let mut tcp = TcpPacket::new_unchecked(&mut packet[ip_header_len(tuple)..]);
    let repr = header.to_repr(tuple.local_port, tuple.remote_port);
    repr.emit(&mut tcp, &source, &destination, &checksums());
    tcp.set_ece(header.ece);
    tcp.set_cwr(header.cwr);
    // smoltcp pads a lone timestamp option at its end. Receivers have a fast path for two NOPs in
    // front of it (RFC 7323 appendix A).
    if let options @ [8, 10, _, _, _, _, _, _, _, _, _, _] = tcp.options_mut() {
        options.copy_within(..10, 2);
        options[..2].fill(1);
    }
}

/// A received segment.
pub(crate) struct Segment<'a> {
    pub(crate) header: Header,
    pub(crate) payload_len: usize,
    /// The whole IP packet, which ends with the payload. The receiver may overwrite it.
    pub(crate) packet: &'a mut [u8],
}

impl<'a> Segment<'a> {
    /// Parses an IP packet whose checksums have already been verified.
    pub(crate) fn parse(tuple: &Tuple, packet: &'a mut [u8]) -> Option<Self> {
        let tcp = TcpPacket::new_checked(packet.get(ip_header_len(tuple)..)?).ok()?;
        let (source, destination) = (tuple.remote.into(), tuple.local.into());
        let parsed = TcpRepr::parse(&tcp, &source, &destination, &checksums()).ok()?;
        Some(Self {
            payload_len: parsed.payload.len(),
            header: Header {
                control: parsed.control,
                seq_number: parsed.seq_number,
                ack_number: parsed.ack_number,
                window_len: parsed.window_len,
                window_scale: parsed.window_scale,
                max_seg_size: parsed.max_seg_size,
                sack_permitted: parsed.sack_permitted,
                sack_ranges: parsed.sack_ranges,
                timestamp: parsed.timestamp,
                ece: tcp.ece(),
                cwr: tcp.cwr(),
                ecn: packet[1] >> if tuple.local.is_ipv4() { 0 } else { 4 } & ECN_MASK,
            },
            packet,
        })
    }

    pub(crate) fn payload(&self) -> &[u8] {
        &self.packet[self.packet.len() - self.payload_len..]
    }

    /// SEG.LEN of RFC 9293: the payload, plus one for a SYN or FIN.
    pub(crate) fn sequence_len(&self) -> usize {
        self.payload_len + self.header.control.len()
    }

    /// Whether this is a SYN without an ACK.
    pub(crate) fn is_initial_syn(&self) -> bool {
        self.header.control == TcpControl::Syn && self.header.ack_number.is_none()
    }

    /// The RST that answers this segment if it belongs to no connection (RFC 9293 §3.10.7.1).
    pub(crate) fn reset_reply(&self) -> Option<Header> {
        let end = self.header.seq_number + self.sequence_len();
        (self.header.control != TcpControl::Rst).then(|| match self.header.ack_number {
            Some(ack_number) => header(TcpControl::Rst, ack_number, None),
            None => header(TcpControl::Rst, TcpSeqNumber(0), Some(end)),
        })
    }
}
