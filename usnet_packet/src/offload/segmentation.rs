//! Cuts a large TCP segment or UDP datagram into packets of the wire's size, as Linux's GSO does.

use smoltcp::wire::TcpPacket;

use crate::wire::ethernet::network_header;
use crate::wire::ip::update_length;
use crate::wire::{get_u16, put_u16};
use crate::{Frame, Offload, Pool, TcpFlags, TransportChecksum, checksum, ethertype};

const UDP_HEADER_LEN: usize = 8;

/// How to segment one frame. All its offsets have been checked against the frame.
pub struct Segmentation {
    network: usize,
    /// Whether the packet is IPv4.
    pub ipv4: bool,
    pub(super) checksum: TransportChecksum,
    /// The length of the Ethernet, IP and transport headers, which every segment repeats.
    pub headers_len: usize,
    /// The payload of each segment, in bytes.
    pub(super) size: usize,
}

impl Segmentation {
    /// Returns `None` if the offload metadata, `checksum` and `size`, does not describe `frame`.
    pub fn of(frame: &[u8], checksum: TransportChecksum, size: usize) -> Option<Self> {
        let (network, protocol) = network_header(frame)?;
        let transport = usize::from(checksum.start);
        let network_len = transport.checked_sub(network)?;
        let ipv4 = match protocol {
            // Anything else between the headers is a tunnel, whose lengths we would not correct.
            ethertype::IPV4 if usize::from(frame.get(network)? & 0xf) * 4 != network_len => {
                return None;
            }
            ethertype::IPV4 if network_len >= 20 => true,
            ethertype::IPV6 if network_len >= 40 => false,
            _ => return None,
        };
        Self::within(frame, (network, ipv4), checksum, size)
    }

    /// As [`Self::of`], for the IP header at `network`, which must end by `checksum.start`.
    pub(super) fn within(
        frame: &[u8],
        (network, ipv4): (usize, bool),
        checksum: TransportChecksum,
        size: usize,
    ) -> Option<Self> {
        let transport = usize::from(checksum.start);
        let transport_len = match checksum.field {
            TransportChecksum::TCP_FIELD => {
                Some(usize::from(frame.get(transport + 12)? >> 4) * 4).filter(|&len| len >= 20)?
            }
            TransportChecksum::UDP_FIELD => UDP_HEADER_LEN,
            _ => return None,
        };
        let headers_len = transport + transport_len;
        let segment_len = frame.len().checked_sub(transport)?;
        (headers_len <= frame.len() && segment_len <= 0xffff).then_some(Self {
            network,
            ipv4,
            checksum,
            headers_len,
            size,
        })
    }

    pub(super) fn is_tcp(&self) -> bool {
        self.checksum.field == TransportChecksum::TCP_FIELD
    }

    /// Builds segment number `index` of `whole`, which carries `payload`. Its checksum is partial.
    pub(super) fn segment(
        &self,
        whole: &[u8],
        index: usize,
        payload: &[u8],
        pool: &mut Pool,
    ) -> Frame {
        let (network, transport) = (self.network, usize::from(self.checksum.start));
        let len = self.headers_len + payload.len();
        let mut segment = pool.take(len);
        segment[..self.headers_len].copy_from_slice(&whole[..self.headers_len]);
        segment[self.headers_len..].copy_from_slice(payload);
        segment.offload = Offload::Partial(self.checksum);

        if self.ipv4 {
            let identification = get_u16(whole, network + 4).wrapping_add(index as u16);
            put_u16(&mut segment, network + 4, identification);
        }
        update_length(&mut segment[network..], self.ipv4);

        let segment_len = (len - transport) as u16;
        if self.is_tcp() {
            let offset = index * self.size;
            let first = TcpPacket::new_unchecked(&whole[transport..]).seq_number().0 as u32;
            let sequence = first.wrapping_add(offset as u32);
            segment[transport + 4..][..4].copy_from_slice(&sequence.to_be_bytes());
            if index > 0 {
                segment[transport + 13] &= !TcpFlags::CWR;
            }
            if offset + len < whole.len() {
                segment[transport + 13] &= !(TcpFlags::FIN | TcpFlags::PSH);
            }
        } else {
            put_u16(&mut segment, transport + 4, segment_len);
        }

        // Only the length differs between the two pseudo-headers (RFC 1624).
        let field = self.checksum.position();
        let whole_len = (whole.len() - transport) as u16;
        let pseudo_header = checksum::add(&[get_u16(whole, field), !whole_len, segment_len]);
        put_u16(&mut segment, field, pseudo_header);
        segment
    }
}
