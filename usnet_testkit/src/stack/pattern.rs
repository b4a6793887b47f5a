//! The bytes of every test stream, so that a reader can check any part of one.

use std::sync::LazyLock;

/// The most that is read or written at a time.
pub const CHUNK: usize = 100_000;
/// The pattern repeats after this many bytes. It is a prime, so no buffer or segment size divides
/// it.
pub(super) const PERIOD: usize = 65_521;

/// `len` bytes, but at most [`CHUNK`], from `position` in the stream.
pub fn pattern(position: usize, len: usize) -> &'static [u8] {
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
