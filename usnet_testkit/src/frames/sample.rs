//! Builds well-formed frames from addresses given as text.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU16;

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::IpRepr;
use usnet_packet::{
    Content, ETHERNET_HEADER_LEN, Frame, Ip, Mac, Offload, Packet, Pool, checksum, protocol,
    write_ethernet_header,
};

/// The Ethernet address of the host under test.
pub const HOST_MAC: Mac = [2, 0, 0, 0, 0, 1];
/// The Ethernet address of its peer.
pub const PEER_MAC: Mac = [2, 0, 0, 0, 0, 2];

/// A frame to be built, by default from the peer to the host. Bad addresses panic.
#[derive(Clone, Debug)]
pub struct Sample {
    /// The sender.
    pub from: SocketAddr,
    /// The receiver.
    pub to: SocketAddr,
    /// The Ethernet source and destination.
    pub macs: (Mac, Mac),
    /// TCP's sequence number.
    pub sequence: u32,
    /// TCP's acknowledgement number.
    pub acknowledgement: u32,
    /// TCP's window, unscaled.
    pub window: u16,
    /// TCP's options, a multiple of four bytes.
    pub options: Vec<u8>,
    /// The hop limit, or time to live.
    pub hop_limit: u8,
    /// The transport protocol.
    pub kind: Kind,
    /// What follows the transport header.
    pub payload: Vec<u8>,
}

/// The transport header of a [`Sample`].
#[derive(Clone, Copy, Debug)]
pub enum Kind {
    /// TCP, with these flags.
    Tcp(u8),
    /// UDP.
    Udp,
    /// ICMP or ICMPv6 echo.
    Echo {
        /// Whether it is a request.
        request: bool,
        /// Pairs a reply with its request.
        identifier: u16,
    },
    /// Any ICMP or ICMPv6 message, with this header.
    Icmp([u8; 8]),
    /// This protocol, with no header but what the payload has.
    Raw(u8),
}

impl Sample {
    /// A packet of any kind.
    pub fn new(from: &str, to: &str, kind: Kind) -> Self {
        let parse = |text: &str| {
            text.parse()
                .unwrap_or_else(|_| SocketAddr::new(text.parse().expect("an address"), 0))
        };
        Self {
            from: parse(from),
            to: parse(to),
            macs: (PEER_MAC, HOST_MAC),
            sequence: 0,
            acknowledgement: 0,
            window: u16::MAX,
            options: Vec::new(),
            hop_limit: 64,
            kind,
            payload: Vec::new(),
        }
    }

    /// A TCP segment.
    pub fn tcp(from: &str, to: &str, flags: u8) -> Self {
        Self::new(from, to, Kind::Tcp(flags))
    }

    /// A UDP datagram.
    pub fn udp(from: &str, to: &str) -> Self {
        Self::new(from, to, Kind::Udp)
    }

    /// An echo request or reply.
    pub fn echo(from: &str, to: &str, request: bool, identifier: u16) -> Self {
        Self::new(
            from,
            to,
            Kind::Echo {
                request,
                identifier,
            },
        )
    }

    /// An ICMP error from `router` about the frame `cause`, which it quotes in part. `header` has
    /// its type, its code and, at the end, any MTU.
    pub fn icmp_error(router: IpAddr, cause: &[u8], header: [u8; 8]) -> Self {
        let ip = parse_ip(cause);
        let sample = Self::new(
            &router.to_string(),
            &ip.source.to_string(),
            Kind::Icmp(header),
        );
        sample.payload(&cause[ETHERNET_HEADER_LEN..ip.segment().start + 8])
    }

    /// The error with which `router` says that `cause` is too big for its next link.
    pub fn too_big(router: IpAddr, cause: &[u8], mtu: u16) -> Self {
        let ([kind, code], [high, low]) = (
            if router.is_ipv4() { [3, 4] } else { [2, 0] },
            mtu.to_be_bytes(),
        );
        Self::icmp_error(router, cause, [kind, code, 0, 0, 0, 0, high, low])
    }

    /// Sets the payload.
    pub fn payload(mut self, payload: &[u8]) -> Self {
        self.payload = payload.to_vec();
        self
    }

    /// Sets TCP's sequence and acknowledgement numbers.
    pub fn numbers(mut self, sequence: u32, acknowledgement: u32) -> Self {
        (self.sequence, self.acknowledgement) = (sequence, acknowledgement);
        self
    }

    /// Sets the hop limit.
    pub fn hops(mut self, hop_limit: u8) -> Self {
        self.hop_limit = hop_limit;
        self
    }

    /// Sends the frame to the Ethernet broadcast address.
    pub fn broadcast(mut self) -> Self {
        self.macs.1 = [0xff; 6];
        self
    }

    /// Makes the host the Ethernet sender.
    pub fn outgoing(mut self) -> Self {
        self.macs = (HOST_MAC, PEER_MAC);
        self
    }

    /// The frame, with all checksums filled in.
    pub fn frame(&self) -> Frame {
        let ipv4 = self.from.is_ipv4();
        let ports = [self.from.port().to_be_bytes(), self.to.port().to_be_bytes()].concat();
        let (protocol, field, mut segment) = match self.kind {
            Kind::Tcp(flags) => {
                let words = 5 + self.options.len() as u8 / 4;
                let header = [
                    &ports[..],
                    &self.sequence.to_be_bytes(),
                    &self.acknowledgement.to_be_bytes(),
                    &[words << 4, flags],
                    &self.window.to_be_bytes(),
                    &[0; 4],
                    &self.options,
                ];
                (protocol::TCP, 16, header.concat())
            }
            Kind::Udp => {
                let len = 8 + self.payload.len() as u16;
                (
                    protocol::UDP,
                    6,
                    [&ports[..], &len.to_be_bytes(), &[0; 2]].concat(),
                )
            }
            Kind::Echo {
                request,
                identifier,
            } => {
                let (protocol, kind) = match ipv4 {
                    true => (protocol::ICMP, if request { 8 } else { 0 }),
                    false => (protocol::ICMPV6, if request { 128 } else { 129 }),
                };
                let [high, low] = identifier.to_be_bytes();
                (protocol, 2, vec![kind, 0, 0, 0, high, low, 0, 1])
            }
            Kind::Icmp(header) if ipv4 => (protocol::ICMP, 2, header.into()),
            Kind::Icmp(header) => (protocol::ICMPV6, 2, header.into()),
            Kind::Raw(protocol) => (protocol, 2, Vec::new()),
        };
        segment.extend_from_slice(&self.payload);

        let (source, destination) = (self.from.ip().into(), self.to.ip().into());
        let ip = IpRepr::new(
            source,
            destination,
            protocol.into(),
            segment.len(),
            self.hop_limit,
        );
        let start = ETHERNET_HEADER_LEN + ip.header_len();
        let mut frame = Pool::default().take(start + segment.len());
        write_ethernet_header(&mut frame, self.macs.0, self.macs.1, ipv4);
        ip.emit(
            &mut frame[ETHERNET_HEADER_LEN..],
            &ChecksumCapabilities::default(),
        );
        frame[start..].copy_from_slice(&segment);
        if !matches!(self.kind, Kind::Raw(other) if other != protocol::IGMP) {
            repair_checksum(&mut frame, start, field, protocol);
        }
        frame
    }

    /// The TCP or UDP frame with a partial checksum, to be cut into pieces of `size` bytes unless
    /// that is zero.
    pub fn segments(&self, size: u16) -> Frame {
        let mut frame = self.frame();
        let ip = parse_ip(&frame);
        let place = ip.checksum_location().expect("TCP or UDP");
        frame[place.position()..][..2].copy_from_slice(&ip.pseudo_header().to_be_bytes());
        frame.offload = NonZeroU16::new(size).map_or(Offload::Partial(place), |size| {
            Offload::Segments(place, size)
        });
        frame
    }
}

/// Recomputes the checksum at `field` in the transport header at `start`.
pub fn repair_checksum(frame: &mut [u8], start: usize, field: usize, protocol: u8) {
    let address = |offset: usize| match start - ETHERNET_HEADER_LEN {
        20 => IpAddr::from(*frame[26 + offset * 4..].first_chunk::<4>().expect("IPv4")),
        _ => IpAddr::from(*frame[22 + offset * 16..].first_chunk::<16>().expect("IPv6")),
    };
    let len = (frame.len() - start) as u16;
    let pseudo_header = match protocol {
        protocol::ICMP | protocol::IGMP => 0,
        _ => checksum::pseudo_header(address(0), address(1), protocol, len),
    };
    frame[start + field..][..2].fill(0);
    let sum = checksum::add(&[pseudo_header, checksum::sum(&frame[start..])]);
    let value = if sum == 0xffff { sum } else { !sum };
    frame[start + field..][..2].copy_from_slice(&value.to_be_bytes());
}

/// Parses a frame that must be an IP packet.
pub fn parse_ip(frame: &[u8]) -> Ip {
    match Packet::parse(frame).map(|packet| packet.content) {
        Ok(Content::Ip(ip)) => ip,
        other => panic!("not an IP packet: {other:?}"),
    }
}
