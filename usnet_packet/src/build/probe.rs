//! Builds and recognises probes: packets that ask the host's firewall about a flow.
//!
//! A probe is made from the flow's addresses and ports alone, so the kernel parses nothing else
//! that the peer chose.

use std::net::IpAddr;

use crate::{TcpFlags, Tuple, ip_header_len, protocol};

/// The length of every probe after its IP header.
pub const LEN: usize = 40;
/// The offset of [`SIGNATURE`] after the IP header. The eight-byte token follows the signature.
pub const SIGNATURE_OFFSET: usize = 24;
/// Marks a packet as a probe. In TCP it starts an experimental option (RFC 6994); otherwise it is
/// payload.
pub const SIGNATURE: [u8; 8] = [254, 16, b'u', b's', b'n', b'e', b't', b'?'];
/// If the firewall answers a TCP probe with an RST or SYN-ACK, that answer has this sequence or
/// acknowledgement number.
pub const ANSWER_NUMBER: u32 = 0x7573_6e3f;

/// What kind of packet a probe stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[allow(missing_docs, reason = "the names are plain")]
pub enum Kind {
    Syn,
    /// Any other TCP segment.
    Ack,
    Udp,
    Echo,
}

/// A probe, as an IP packet from the tuple's local end to its remote end.
#[derive(Clone, Copy, Debug)]
pub struct Probe {
    /// The flow to ask about. For an echo, the local port is the identifier.
    pub tuple: Tuple,
    /// The kind of packet to imitate.
    pub kind: Kind,
    /// Identifies the probe, even after NAT has changed its tuple.
    pub token: u64,
    /// The hop limit.
    pub hop_limit: u8,
}

impl Probe {
    /// The length of the packet.
    pub fn packet_len(&self) -> usize {
        ip_header_len(self.tuple.local) + LEN
    }

    /// Writes the IP packet into a buffer of [`Self::packet_len`] bytes.
    pub fn write(&self, packet: &mut [u8]) {
        const MSS_1460: [u8; 4] = [2, 4, 0x05, 0xb4];
        const WINDOW: u32 = 64_240;
        let tuple = &self.tuple;
        let mut words = [[0; 4]; SIGNATURE_OFFSET / 4];
        words[0] = (u32::from(tuple.local_port) << 16 | u32::from(tuple.remote_port)).to_be_bytes();
        match self.kind {
            Kind::Syn | Kind::Ack => {
                let (flags, acknowledged, option) = match self.kind {
                    Kind::Syn => (TcpFlags::SYN, 0, MSS_1460),
                    _ => (TcpFlags::ACK, ANSWER_NUMBER, [1; 4]),
                };
                words[1] = (ANSWER_NUMBER - 1).to_be_bytes();
                words[2] = acknowledged.to_be_bytes();
                words[3] = ((LEN as u32 / 4) << 28 | u32::from(flags) << 16 | WINDOW).to_be_bytes();
                words[5] = option;
            }
            Kind::Udp => words[1] = [0, LEN as u8, 0, 0],
            Kind::Echo => {
                words[0] = [if tuple.local.is_ipv4() { 8 } else { 128 }, 0, 0, 0];
                words[1] = (u32::from(tuple.local_port) << 16).to_be_bytes();
            }
        }
        let parts = [words.as_flattened(), &SIGNATURE, &self.token.to_be_bytes()];
        super::write_packet(packet, tuple, self.hop_limit, &parts);
    }
}

/// The token in the transport segment of a probe, or of the reply to an echo probe.
#[inline]
pub fn token_in(segment: &[u8]) -> Option<u64> {
    let segment: &[u8; LEN] = segment.try_into().ok()?;
    let (signature, token) = segment[SIGNATURE_OFFSET..].split_last_chunk()?;
    (signature == SIGNATURE).then(|| u64::from_be_bytes(*token))
}

/// A packet from the kernel that shows what became of a probe. In its tuples, the local end is that
/// packet's source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are plain")]
pub enum ProbeResult {
    /// The firewall accepted the probe. `tuple` is its flow after NAT.
    Probe { token: u64, tuple: Tuple },
    /// The kernel has answered an echo probe.
    EchoReply { token: u64 },
    /// An ICMP error, whose type and code are `kind`: a rule rejected the probe, or the kernel
    /// would have routed it on.
    Error { token: u64, kind: [u8; 2] },
    /// A rule rejected the probe with an RST.
    Reset(Tuple),
    /// A SYN proxy answered the probe.
    SynAck(Tuple),
}

impl ProbeResult {
    /// Recognises a result in a packet's transport segment.
    #[inline]
    pub fn of(source: IpAddr, destination: IpAddr, protocol: u8, segment: &[u8]) -> Option<Self> {
        let &[[a, b, c, d], sequence, acknowledged, [_, flags, ..], ..] = segment.as_chunks().0
        else {
            return None;
        };
        let ports = [[a, b], [c, d]].map(u16::from_be_bytes);
        let tuple = Tuple::new(protocol, (source, ports[0]), (destination, ports[1]));
        let (flags, answer) = (TcpFlags(flags), ANSWER_NUMBER.to_be_bytes());
        match (protocol, a) {
            (protocol::TCP, _) if flags.has(TcpFlags::RST) => [sequence, acknowledged]
                .contains(&answer)
                .then_some(Self::Reset(tuple)),
            (protocol::TCP, _) if flags.has(TcpFlags::SYN) && flags.has(TcpFlags::ACK) => {
                (acknowledged == answer).then_some(Self::SynAck(tuple))
            }
            (protocol::TCP | protocol::UDP, _) => {
                token_in(segment).map(|token| Self::Probe { token, tuple })
            }
            (protocol::ICMP, 0) | (protocol::ICMPV6, 129) => {
                token_in(segment).map(|token| Self::EchoReply { token })
            }
            (protocol::ICMP, 3 | 11) | (protocol::ICMPV6, 1 | 3) => {
                let (quoted, kind) = (segment.get(8 + ip_header_len(source)..)?, [a, b]);
                token_in(quoted).map(|token| Self::Error { token, kind })
            }
            _ => None,
        }
    }
}
