//! The switch's end of a channel against an endpoint that writes what it likes.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use usnet_devices::channel::ring::{Corrupt, create, open};
use usnet_devices::queue::Queues;
use usnet_packet::{Batch, Capabilities, MAX_FRAME_LEN, Offload, Pool};
use usnet_testkit::queues::fuzz_ring;

/// The sizes of a ring's control area and data area, as `docs/reference/protocol.md` gives them.
const CONTROL_LEN: u64 = 64 << 10;
const RING_BYTES: u32 = 4 << 20;

const LINK: Capabilities = Capabilities::offloading(1500);
/// The offset in the file of the ring that leads to the switch.
const TO_SWITCH: u64 = CONTROL_LEN + RING_BYTES as u64;

fn hostile() -> (Queues, File, Vec<OwnedFd>) {
    let (switch, _, mut descriptors) = create(1, LINK).unwrap();
    (switch, descriptors.remove(0).into(), descriptors)
}

fn dequeue_after(head: u32, header: &[u8]) -> io::Result<usize> {
    let (mut switch, file, _) = hostile();
    file.write_all_at(&head.to_ne_bytes(), TO_SWITCH).unwrap();
    file.write_all_at(header, TO_SWITCH + CONTROL_LEN).unwrap();
    let mut batch = Batch::default();
    switch.receive[0].dequeue(&mut batch, &mut Pool::default())?;
    Ok(batch.len())
}

#[test]
fn each_false_index_or_header_is_reported() {
    assert_eq!(dequeue_after(80, &[64]).unwrap(), 1);
    for (head, header, cause) in [
        (RING_BYTES + 16, &[64][..], Corrupt::HeadOutOfRange),
        (64, &[64], Corrupt::RecordPastHead),
        (7, &[0], Corrupt::RecordPastHead),
        (RING_BYTES, &[0, 0, 2], Corrupt::FrameTooLong),
        (80, &[64, 0, 0, 0, 9], Corrupt::UnknownOffload),
    ] {
        let error = dequeue_after(head, header).unwrap_err();
        assert_eq!(error.downcast::<Corrupt>().unwrap(), cause);
    }
}

#[test]
fn the_endpoint_cannot_shrink_the_memory_under_the_switch() {
    let (_switch, file, _) = hostile();
    assert_eq!(
        file.set_len(0).unwrap_err().kind(),
        io::ErrorKind::PermissionDenied
    );
}

#[test]
fn an_endpoint_that_never_reads_its_doorbell_cannot_block_the_switch() {
    let (mut switch, file, doorbells) = hostile();
    for doorbell in &doorbells {
        fcntl(doorbell, FcntlArg::F_SETFL(OFlag::empty())).unwrap();
    }
    let mut pool = Pool::default();
    for _ in 0..5000 {
        file.write_all_at(&1_u32.to_ne_bytes(), 256).unwrap();
        switch.transmit[0]
            .enqueue(pool.take(60), &mut pool)
            .unwrap();
        assert!(switch.transmit[0].flush(&mut pool).wakeup.is_owed());
    }
}

#[test]
fn each_pair_carries_its_own_frames_with_their_metadata() {
    let (mut switch, layout, descriptors) = create(3, LINK).unwrap();
    let mut endpoint = open(layout, descriptors, LINK).unwrap();
    let (mut pool, mut batch) = (Pool::default(), Batch::default());
    let frame = pool.copy(&[7; 99], Offload::Verified);
    switch.transmit[2].enqueue(frame, &mut pool).unwrap();
    switch.transmit[2].flush(&mut pool);
    for (pair, receiver) in endpoint.receive.iter_mut().enumerate() {
        receiver.dequeue(&mut batch, &mut pool).unwrap();
        assert_eq!(batch.len(), usize::from(pair == 2));
    }
    assert_eq!(
        (&*batch[0], batch[0].offload),
        (&[7; 99][..], Offload::Verified)
    );
}

#[test]
fn frames_of_every_length_pass_together_round_the_end_and_a_full_ring_costs_no_buffer() {
    let (mut switch, layout, descriptors) = create(1, LINK).unwrap();
    let mut endpoint = open(layout, descriptors, LINK).unwrap();
    let (pool, mut batch) = (&mut Pool::default(), Batch::default());
    let bytes = Vec::from_iter((0..500_u32).map(|index| (index % 251) as u8));
    let content = |number: usize| &bytes[number % 199..][..number % 301];
    let (mut sent, mut received) = (0, 0);
    for _ in 0..3 {
        // The second frame is beyond the count, and must stay.
        loop {
            let frames = (sent..sent + 2).map(|it| pool.copy(content(it), Offload::Verified));
            let mut frames = Vec::from_iter(frames);
            let mut frames = frames.drain(..);
            let accepted = switch.transmit[0].enqueue_many(&mut frames, 1, pool);
            pool.recycle(frames.next().unwrap());
            match accepted {
                0 => break,
                _ => sent += accepted,
            }
        }
        switch.transmit[0].flush(pool);
        while received < sent {
            endpoint.receive[0].dequeue(&mut batch, pool).unwrap();
            assert!(!batch.is_empty());
            for frame in batch.drain() {
                assert_eq!(*frame, *content(received));
                pool.recycle(frame);
                received += 1;
            }
        }
    }
    assert_eq!((pool.outstanding(), received), (0, sent));
    assert!(sent > 3 * RING_BYTES as usize / 200);
}

#[test]
fn a_frame_in_parts_arrives_whole_wherever_the_ring_ends() {
    let (mut switch, layout, descriptors) = create(1, LINK).unwrap();
    let mut endpoint = open(layout, descriptors, LINK).unwrap();
    let (pool, mut batch) = (&mut Pool::default(), Batch::default());
    let bytes = Vec::from_iter((0..=MAX_FRAME_LEN).map(|index| (index % 251) as u8));
    let sender = &mut endpoint.transmit[0];
    assert!(!sender.enqueue_parts(&[&bytes[..1], &bytes[1..]], Offload::Verified));
    // These go round the ring 23 times, and its end falls into each of the three parts.
    for number in 0..2000 {
        let (first, rest) = bytes[..48_000 + number].split_at(16_000 + number % 7);
        let (second, third) = rest.split_at(16_000 * (number % 2));
        assert!(sender.enqueue_parts(&[first, second, third], Offload::Verified));
        sender.flush(pool);
        switch.receive[0].dequeue(&mut batch, pool).unwrap();
        let frame = batch.drain().next().unwrap();
        assert!(*frame == bytes[..48_000 + number] && frame.offload == Offload::Verified);
        pool.recycle(frame);
    }
}

#[test]
fn a_layout_that_does_not_match_the_file_is_refused() {
    let (_, mut layout, descriptors) = create(1, LINK).unwrap();
    layout.ring_bytes *= 2;
    assert!(open(layout, descriptors, LINK).is_err());
}

#[test]
fn random_writes_to_the_ring_never_panic_the_switch_or_cost_it_a_buffer() {
    let mut random = fastrand::Rng::with_seed(5);
    let mut script = || Vec::from_iter((0..2000).map(|_| random.u8(..)));
    assert!((0..1000).map(|_| fuzz_ring(&script())).sum::<usize>() > 500);
}
