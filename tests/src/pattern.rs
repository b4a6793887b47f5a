//! Bytes in which a lost, repeated or moved piece shows.

use std::io::{Read, Write};

/// `len` bytes in which no aligned eight are the same as any other eight.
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
