//! The common case, parsed in a few instructions: TCP or UDP right after an IP header without options.

use std::net::IpAddr;

use crate::{ETHERNET_HEADER_LEN, Ip, TcpFlags, Transport, protocol};

impl Ip {
    /// `Some` only where [`Packet::parse`](super::Packet::parse) finds the same. The IP version is a
    /// constant, so that the caller's code need not tell addresses apart.
    #[inline(always)]
    pub fn parse_fast<const IPV4: bool>(frame: &[u8]) -> Option<Self> {
        let (ethernet, packet) = frame.split_first_chunk::<ETHERNET_HEADER_LEN>()?;
        let (source, destination, protocol, segment): (IpAddr, IpAddr, _, _) = if IPV4 {
            let header = packet.first_chunk::<20>()?;
            let words = header.as_chunks::<4>().0;
            let [first, second] = [0, 1].map(|place| u32::from_be_bytes(words[place]));
            // Of the flags and the offset, only "don't fragment" may be set.
            let is_plain =
                ethernet[12..] == [0x08, 0x00] && first >> 24 == 0x45 && second & 0xbfff == 0;
            // 2¹⁶ is 1 modulo 2¹⁶ - 1, so this is the checksum's test.
            let sum: u64 = words
                .iter()
                .map(|&word| u64::from(u32::from_ne_bytes(word)))
                .sum();
            (is_plain && sum.is_multiple_of(0xffff)).then_some(())?;
            let segment = packet.get(20..usize::from(first as u16))?;
            (words[3].into(), words[4].into(), header[9], segment)
        } else {
            let (header, addresses) = packet.first_chunk::<40>()?.split_at(8);
            (ethernet[12..] == [0x86, 0xdd] && header[0] >> 4 == 6).then_some(())?;
            let len = usize::from(u16::from_be_bytes([header[4], header[5]]));
            let addresses = addresses.as_chunks::<16>().0;
            (
                addresses[0].into(),
                addresses[1].into(),
                header[6],
                packet.get(40..40 + len)?,
            )
        };
        let &[a, b, c, d, high, low, ..] = segment.first_chunk::<8>()?;
        let transport = match protocol {
            protocol::TCP => {
                let header = segment.first_chunk::<20>()?;
                let fits = (20..=segment.len()).contains(&(usize::from(header[12] >> 4) * 4));
                fits.then_some(Transport::Tcp(TcpFlags(header[13])))?
            }
            protocol::UDP if usize::from(u16::from_be_bytes([high, low])) == segment.len() => {
                Transport::Udp
            }
            _ => return None,
        };
        Some(Self {
            source,
            destination,
            protocol,
            source_port: u16::from_be_bytes([a, b]),
            destination_port: u16::from_be_bytes([c, d]),
            transport,
            segment_len: segment.len() as u16,
            start: ETHERNET_HEADER_LEN as u16 + if IPV4 { 20 } else { 40 },
            router_alert: false,
        })
    }

    /// The same, for either version.
    #[inline(always)]
    pub fn parse_fast_any(frame: &[u8]) -> Option<Self> {
        Self::parse_fast::<true>(frame).or_else(|| Self::parse_fast::<false>(frame))
    }
}
