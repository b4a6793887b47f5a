//! The stack on a virtual clock, for the tests and the fuzzers.

// Only the fuzzers reach it from outside, and they use only part of it.
#![cfg_attr(not(fuzzing), allow(unreachable_pub))]
#![cfg_attr(fuzzing, allow(dead_code))]

mod choices;
mod host;
pub mod hostile;
mod script;

use std::sync::LazyLock;

use usnet_packet::TcpFlags;

pub(super) use host::*;
pub(super) use script::*;

pub(super) const INTERFACE: u32 = 7;
/// The host's address and the peer's.
pub(super) const V4: [&str; 2] = ["198.51.100.1", "198.51.100.2"];
pub(super) const V6: [&str; 2] = ["2001:db8::1", "2001:db8::2"];
pub(super) const PORT: u16 = 80;
pub(super) const SYN: u8 = TcpFlags::SYN;
pub(super) const ACK: u8 = TcpFlags::ACK;
pub(super) const FIN: u8 = TcpFlags::FIN | ACK;
pub(super) const RST: u8 = TcpFlags::RST;
/// The most that is read or written at a time.
pub(super) const CHUNK: usize = 100_000;

/// Of [`pattern`]. It is a prime, so that no ring or segment size is a multiple of it.
const PERIOD: usize = 65_521;

/// Up to [`CHUNK`] of the bytes that belong at `position` in any stream.
pub(super) fn pattern(position: usize, len: usize) -> &'static [u8] {
    static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let byte = |index| {
            ((index % PERIOD) as u64)
                .pow(2)
                .wrapping_mul(0x9e37_79b9_7f4a_7c15)
                .to_be_bytes()[0]
        };
        (0..PERIOD + CHUNK).map(byte).collect()
    });
    &BYTES[position % PERIOD..][..len.min(CHUNK)]
}
