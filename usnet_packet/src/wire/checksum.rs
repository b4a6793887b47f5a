//! The Internet checksum (RFC 1071).

use std::net::IpAddr;

use super::{protocol, put_u16};

/// The one's-complement sum of `bytes`, read as big-endian 16-bit words.
#[inline]
pub fn sum(bytes: &[u8]) -> u16 {
    // The sum does not depend on byte order or word size (RFC 1071 §2), so add native 32-bit
    // words, which the compiler vectorises, and swap once at the end.
    let (words, rest) = bytes.as_chunks::<4>();
    let last = u32::from_ne_bytes(match *rest {
        [a] => [a, 0, 0, 0],
        [a, b] => [a, b, 0, 0],
        [a, b, c] => [a, b, c, 0],
        _ => [0; 4],
    });
    u16::from_be(fold(sum_words(words) + u64::from(last)))
}

#[inline(always)]
pub(crate) fn sum_words(words: &[[u8; 4]]) -> u64 {
    let widen = |&word| u64::from(u32::from_ne_bytes(word));
    words.iter().map(widen).sum()
}

/// Adds sums together.
#[inline]
pub fn add(sums: &[u16]) -> u16 {
    fold(sums.iter().copied().map(u64::from).sum())
}

/// The sum of the pseudo-header of a transport segment that is `len` bytes long.
#[inline]
pub fn pseudo_header(source: IpAddr, destination: IpAddr, protocol: u8, len: u16) -> u16 {
    let address = |address| match address {
        IpAddr::V4(address) => sum(&address.octets()),
        IpAddr::V6(address) => sum(&address.octets()),
    };
    add(&[address(source), address(destination), protocol.into(), len])
}

/// Writes the checksum into a TCP, UDP, ICMP or ICMPv6 segment.
pub(crate) fn fill(source: IpAddr, destination: IpAddr, protocol: u8, segment: &mut [u8]) {
    let pseudo_header = pseudo_header(source, destination, protocol, segment.len() as u16);
    let (field, pseudo_header) = match protocol {
        protocol::TCP => (16, pseudo_header),
        protocol::UDP => (6, pseudo_header),
        protocol::ICMP => (2, 0),
        _ => (2, pseudo_header),
    };
    put_u16(segment, field, 0);
    match !add(&[pseudo_header, sum(segment)]) {
        // In UDP a zero means that there is no checksum (RFC 768).
        0 if protocol == protocol::UDP => put_u16(segment, field, 0xffff),
        value => put_u16(segment, field, value),
    }
}

#[inline]
fn fold(total: u64) -> u16 {
    let (half, carry) = (total as u32).overflowing_add((total >> 32) as u32);
    let half = half + u32::from(carry);
    // Adding the swapped halves leaves their sum, with the end-around carry, in the upper half.
    (half.wrapping_add(half.rotate_left(16)) >> 16) as u16
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn sums_the_example_of_rfc_1071() {
        assert_eq!(
            sum(&[0x00, 0x01, 0xf2, 0x03, 0xf4, 0xf5, 0xf6, 0xf7]),
            0xddf2
        );
    }

    proptest! {
        #[test]
        fn equals_adding_one_word_at_a_time(bytes in prop::collection::vec(any::<u8>(), 0..300)) {
            let words: Vec<u16> = bytes
                .chunks(2)
                .map(|pair| u16::from_be_bytes([pair[0], *pair.get(1).unwrap_or(&0)]))
                .collect();
            prop_assert_eq!(sum(&bytes), add(&words));
        }
    }
}
