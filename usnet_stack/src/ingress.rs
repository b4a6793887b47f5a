//! Parses a received frame, reassembles fragments, and says which part of the stack gets it.

use std::ops::DerefMut;

use smoltcp::time::Instant;
use usnet_packet::{
    Content, ECN_MASK, Frame, IcmpError, Ip, Mac, Packet, Pool, Reassembly, ReassemblyOutcome,
    Transport, ip_header_len, protocol,
};

use crate::path::Path;
use crate::segment::Segment;

/// The size for a stack's [`Reassembly`] buffer: Linux's `ipfrag_high_thresh`.
pub const REASSEMBLY_LIMIT: usize = 4 << 20;
pub(crate) const UDP_HEADER_LEN: usize = 8;

/// A valid frame, by the part of the stack that handles it.
pub enum ParsedFrame<'a> {
    /// For [`Demux::handle_segment`](crate::tcp::Demux::handle_segment).
    Segment(IncomingSegment<'a>),
    /// For [`IpLayer::accept_datagram`](crate::ip::IpLayer::accept_datagram).
    Datagram(IncomingDatagram<'a>),
    /// For [`Connection::handle_icmp_error`](crate::tcp::Connection::handle_icmp_error).
    TcpError(IcmpError),
    /// For [`Ports::handle_icmp_error`](crate::udp::Ports::handle_icmp_error).
    UdpError(IcmpError),
    /// For [`IpLayer::handle_control`](crate::ip::IpLayer::handle_control).
    Control(Packet, &'a [u8]),
}

/// A TCP segment.
pub struct IncomingSegment<'a> {
    /// Its flow.
    pub path: Path,
    pub(crate) destination_mac: Mac,
    pub(crate) segment: Segment<'a>,
}

impl<'a> IncomingSegment<'a> {
    /// `packet` and `ip` must be a TCP packet's, parsed from `frame`, and its checksum must be valid.
    #[inline]
    pub(crate) fn parse(
        interface: u32,
        packet: &Packet,
        ip: &Ip,
        frame: &'a mut [u8],
    ) -> Option<Self> {
        let (tuple, start) = (ip.inbound(), ip.segment().start - ip_header_len(ip.source));
        Some(Self {
            path: Path { interface, tuple },
            destination_mac: packet.destination_mac,
            segment: Segment::parse(&tuple, &mut frame[start..ip.segment().end])?,
        })
    }

    /// Whether it is a SYN without ACK.
    #[inline]
    pub fn is_syn(&self) -> bool {
        self.segment.is_initial_syn()
    }
}

/// A UDP datagram.
pub struct IncomingDatagram<'a> {
    /// Its flow.
    pub path: Path,
    pub(crate) packet: Packet,
    pub(crate) ip: Ip,
    pub(crate) frame: &'a [u8],
}

impl IncomingDatagram<'_> {
    /// What follows the UDP header.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        &self.frame[self.ip.segment()][UDP_HEADER_LEN..]
    }

    /// The ECN field of its IP header.
    #[inline]
    pub fn ecn(&self) -> u8 {
        self.ip.traffic_class(self.frame) & ECN_MASK
    }
}

/// Returns `None` for a frame that is invalid, of no interest, or a fragment of an incomplete
/// datagram. The last fragment is replaced in `frame` by the whole datagram.
#[inline]
pub fn parse<'a, R: DerefMut<Target = Reassembly>>(
    now: Instant,
    interface: u32,
    frame: &'a mut Frame,
    pool: &mut Pool,
    reassembly: impl FnOnce() -> R,
) -> Option<ParsedFrame<'a>> {
    let mut packet = Packet::parse(frame).ok()?;
    if let Content::Fragment(fragment) = packet.content {
        let seconds = now.secs() as u32;
        let outcome = reassembly().add(interface as u16, &fragment, frame, seconds, pool);
        let ReassemblyOutcome::Whole(whole) = outcome else {
            return None;
        };
        pool.recycle(std::mem::replace(frame, whole));
        // Fragments must not contain more fragments, or neighbour discovery (RFC 6980 §5).
        packet = (Packet::parse(frame).ok()).filter(|it| matches!(it.content, Content::Ip(_)))?;
    }
    let path = |ip: &Ip| Path {
        interface,
        tuple: ip.inbound(),
    };
    Some(match packet.content {
        Content::Fragment(_) | Content::Eapol => return None,
        Content::Ip(ip) if !ip.has_valid_checksum(frame) => return None,
        Content::Ip(ip) if matches!(ip.transport, Transport::Tcp(_)) => {
            ParsedFrame::Segment(IncomingSegment::parse(interface, &packet, &ip, frame)?)
        }
        Content::Ip(ip) if ip.transport == Transport::Udp => {
            ParsedFrame::Datagram(IncomingDatagram {
                path: path(&ip),
                packet,
                ip,
                frame,
            })
        }
        Content::Ip(ip) if !ip.is_membership_query(frame) => match ip.icmp_error(frame)? {
            error if error.tuple.protocol == protocol::UDP => ParsedFrame::UdpError(error),
            error => ParsedFrame::TcpError(error),
        },
        Content::Ip(_) | Content::Neighbour(_) => ParsedFrame::Control(packet, frame),
    })
}
