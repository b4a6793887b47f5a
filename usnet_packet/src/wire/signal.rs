//! Signals: frames that only the switch and a stack exchange. Those about a TCP connection stay in
//! order with its segments. `docs/reference/protocol.md` specifies them.

use std::net::IpAddr;

use super::ethernet::{ETHERNET_HEADER_LEN, Mac};
use crate::{Frame, Offload, Pool, Tuple};

/// The destination of all signals, of the segments that a stack returns to the switch, and of
/// [the packets that the kernel is to send](via_device). No network card has this address.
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
    /// To the switch: the kernel is to resolve a neighbour, or to check that it is still there.
    Resolve = 3,
}

/// The source address of a frame for [`SWITCH_MAC`] whose packet the kernel is to send on the device
/// with this index.
pub fn via_device(device: u32) -> Mac {
    let [a, b, c, d] = device.to_be_bytes();
    [0, 0, a, b, c, d]
}

/// The inverse of [`via_device`].
pub fn parse_via_device(source: Mac) -> Option<u32> {
    let [0, 0, device @ ..] = source else {
        return None;
    };
    Some(u32::from_be_bytes(device))
}

/// Builds a [`Kind::Resolve`].
pub fn resolve((device, address): (u32, IpAddr), pool: &mut Pool) -> Frame {
    let tuple = Tuple::new(crate::protocol::TCP, (address, 0), (address, 0));
    build(Kind::Resolve, &tuple, &[&device.to_be_bytes()], pool)
}

/// The neighbour that a frame names, if it is a [`Kind::Resolve`].
pub fn parse_resolve(frame: &[u8]) -> Option<(u32, IpAddr)> {
    let (_, tuple) = parse(frame).filter(|it| it.0 == Kind::Resolve)?;
    let &device = frame[HEADER_LEN..].first_chunk()?;
    Some((u32::from_be_bytes(device), tuple.remote))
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
    let mut kinds = [Kind::Taken, Kind::Handover, Kind::Resolve].into_iter();
    let kind = kinds.find(|&kind| kind as u8 == number)?;
    Some((kind, Tuple::from_tcp_bytes(rest.first_chunk()?)?))
}
