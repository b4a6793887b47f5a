//! Test data in which lost, duplicated or reordered bytes can be detected.

use std::io::{self, Read, Write};
use std::sync::LazyLock;

/// `len` bytes in which every aligned 8-byte word is unique.
pub fn pattern(len: usize) -> Vec<u8> {
    let words = (0_u64..).flat_map(|index| index.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes());
    words.take(len).collect()
}

/// Sends `len` bytes to an echo server while reading them back, and checks every one. `finish`
/// shuts the writing side down.
pub fn check_echo<S>(stream: &S, len: usize, finish: impl FnOnce(&S) + Send)
where
    S: Sync,
    for<'a> &'a S: Read + Write,
{
    let (sent, mut received) = (pattern(len), Vec::with_capacity(len));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (&mut &*stream).write_all(&sent).expect("sending");
            finish(stream);
        });
        (&mut &*stream)
            .read_to_end(&mut received)
            .expect("receiving");
    });
    assert_eq!(received.len(), len, "bytes echoed");
    assert!(received == sent, "the echo differs");
}

/// The block that an endless stream repeats. Its length is prime, so no window or buffer size is a
/// multiple of it.
pub static BLOCK: LazyLock<Vec<u8>> = LazyLock::new(|| pattern(131_071));

/// Reads repetitions of [`BLOCK`] and checks every byte, until the stream ends or `more` returns
/// false for the total so far. Returns that total.
pub fn check_blocks(
    mut stream: impl Read,
    mut more: impl FnMut(usize) -> bool,
) -> io::Result<usize> {
    let (mut buffer, mut total) = (vec![0; BLOCK.len()], 0);
    while more(total) {
        let expected = &BLOCK[total % BLOCK.len()..];
        let len = stream.read(&mut buffer[..expected.len()])?;
        assert!(
            buffer[..len] == expected[..len],
            "a wrong byte after {total}"
        );
        total += len;
        if len == 0 {
            break;
        }
    }
    Ok(total)
}

/// A datagram's length that fits an MTU of 1500 with either IP version, and none of 1400.
pub const DATAGRAM_LEN: usize = 1450;
