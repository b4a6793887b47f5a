//! A fuzz harness: a hostile endpoint that overwrites its shared ring.

use std::fs::File;
use std::os::unix::fs::FileExt;

use usnet_devices::channel::ring;
use usnet_devices::queue::Full;
use usnet_packet::offload::fit;
use usnet_packet::{Batch, Capabilities, MAX_FRAME_LEN, Pool};

/// The size of a ring's control area, as `docs/reference/protocol.md` gives it.
const CONTROL_LEN: u64 = 64 << 10;

/// Reads `script` as a list of writes to the ring, and lets the switch's end run after each. Checks
/// that it neither panics nor leaks a buffer, and that forged offload metadata never yields a frame
/// above the MTU. Returns how many frames the switch took from the ring.
pub fn fuzz_ring(mut script: &[u8]) -> usize {
    let (mut switch, layout, mut descriptors) =
        ring::create(1, Capabilities::offloading(1500)).unwrap();
    let file = File::from(descriptors.remove(0));
    let (mut pool, mut batch, mut taken) = (Pool::default(), Batch::default(), 0);
    let mut head = 0_u32;
    let to_switch = CONTROL_LEN + u64::from(layout.ring_bytes);
    while let Some((&[action, high, low], rest)) = script.split_first_chunk() {
        let number = u16::from_be_bytes([high, low]);
        let bytes;
        (bytes, script) = rest.split_at(rest.len().min(usize::from(action >> 3) * 4));
        let write = |bytes: &[u8], offset| file.write_all_at(bytes, offset).unwrap();
        let record = to_switch + CONTROL_LEN + u64::from(head % layout.ring_bytes);
        match action & 7 {
            // Any of the shared words of either ring.
            0 => write(
                bytes,
                u64::from(high % 2) * to_switch + u64::from(low % 3) * 128,
            ),
            // The next record, with or without a valid header, and a head just past it.
            1 => write(&bytes[..bytes.len().min(16)], record),
            2..=4 => {
                let kind = u16::from(action & 7) - 2;
                write(&bytes[..bytes.len().min(12)], record + 4);
                write(
                    &[
                        u32::from(number).to_le_bytes(),
                        u32::from(kind).to_le_bytes(),
                    ]
                    .as_flattened()[..6],
                    record,
                );
                if head % layout.ring_bytes < layout.ring_bytes - 256 {
                    write(bytes.get(8..).unwrap_or_default(), record + 16);
                }
                head = head.wrapping_add(16 + u32::from(number).next_multiple_of(16));
                write(&head.to_ne_bytes(), to_switch);
            }
            5 => write(&head.wrapping_add(number.into()).to_ne_bytes(), to_switch),
            _ => {
                let frame = pool.take(usize::from(number).min(MAX_FRAME_LEN));
                if let Err(Full(frame)) = switch.transmit[0].enqueue(frame, &mut pool) {
                    pool.recycle(frame);
                }
                switch.transmit[0].flush(&mut pool);
            }
        }
        let _ = switch.receive[0].dequeue(&mut batch, &mut pool);
        taken += batch.len();
        for frame in batch.drain() {
            let _ = fit(
                frame,
                Capabilities::plain(1500),
                &mut pool,
                |piece, pool| {
                    assert!(piece.len() <= 1522);
                    pool.recycle(piece);
                },
            );
        }
        switch.receive[0].prepare_to_sleep();
    }
    assert_eq!(pool.outstanding(), 0);
    taken
}
