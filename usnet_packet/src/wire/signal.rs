//! Signals: frames about one TCP connection that only the switch and a stack exchange, in order with
//! that connection's segments. `docs/reference/protocol.md` specifies them.

use super::ethernet::{ETHERNET_HEADER_LEN, Mac};
use crate::{Frame, Offload, Pool, Tuple};

/// The destination of all signals, and of the segments that a stack returns to the switch. No
/// network card has this address.
pub const SWITCH_MAC: Mac = [0; 6];
/// IEEE 802's first EtherType for local experiments.
const ETHERTYPE: [u8; 2] = [0x88, 0xb5];
/// The Ethernet header, the kind, a zero byte and the tuple.
pub const HEADER_LEN: usize = ETHERNET_HEADER_LEN + 2 + Tuple::TCP_BYTES;

/// What a signal says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// From the switch: the SYN was dropped, because the tuple or its port is somebody else's.
    Taken = 1,
    /// The connection was never accepted, and moves to another stack that listens on its port. The
    /// payload is its state, which the switch does not read.
    Handover = 2,
}

/// Builds a signal whose payload is the concatenation of `parts`.
pub fn build(kind: Kind, tuple: &Tuple, parts: &[&[u8]], pool: &mut Pool) -> Frame {
    let header: [&[u8]; 4] = [&[0; 12], &ETHERTYPE, &[kind as u8, 0], &tuple.tcp_bytes()];
    pool.copy(&[&header, parts].concat().concat(), Offload::Unverified)
}

/// The kind and the tuple, if the frame is a signal. Its payload starts at [`HEADER_LEN`].
pub fn parse(frame: &[u8]) -> Option<(Kind, Tuple)> {
    let (ethernet, rest) = frame.split_first_chunk::<ETHERNET_HEADER_LEN>()?;
    if !ethernet.starts_with(&SWITCH_MAC) || !ethernet.ends_with(&ETHERTYPE) {
        return None;
    }
    let (&[number, _], rest) = rest.split_first_chunk()?;
    let mut kinds = [Kind::Taken, Kind::Handover].into_iter();
    let kind = kinds.find(|&kind| kind as u8 == number)?;
    Some((kind, Tuple::from_tcp_bytes(rest.first_chunk()?)?))
}
