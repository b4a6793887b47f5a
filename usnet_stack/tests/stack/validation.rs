//! Forged, damaged and hostile segments, and a panic.

use proptest::prelude::*;
use usnet_devices::queue::{Flushed, Full, Transmit, loopback};
use usnet_packet::Offload;

use super::*;

#[test]
fn a_segment_with_a_wrong_checksum_is_ignored() {
    let mut script = Script::default();
    let mut frame = script.segment(SYN).frame();
    frame[40] ^= 1;
    script.host.deliver([frame]);
    assert_eq!(
        (script.take_sent().len(), script.host.counts()),
        (0, [0, 0, 0])
    );
}

#[test]
fn without_the_switch_segments_for_another_host_or_from_an_invalid_source_get_no_reply() {
    let mut script = Script::default();
    let mut samples = [(); 4].map(|()| script.segment(SYN));
    samples[0].macs.1 = [2; 6];
    samples[1].to.set_ip([198, 51, 100, 9].into());
    samples[2].from.set_ip([127, 0, 0, 1].into());
    samples[3].from.set_ip(script.host.address);
    assert!(
        samples
            .iter()
            .all(|sample| script.exchange(sample).is_empty())
    );
    assert_eq!(script.host.counts(), [0, 0, 0]);
}

#[test]
fn a_checksum_that_the_device_has_verified_is_not_checked_again() {
    let mut script = Script::default();
    let mut frame = script.segment(SYN).frame();
    (frame[50], frame.offload) = (!frame[50], Offload::Verified);
    script.host.deliver([frame]);
    assert_eq!(flags(&script.take_sent()), [SYN | ACK]);
}

#[test]
fn blind_segments_change_nothing_and_cause_at_most_two_challenge_acks_a_second() {
    let (mut script, socket) = Script::established();
    script.host.write(&socket, b"hello").unwrap();
    script.acknowledge(5);
    script.send(ACK, b"");
    let injected = |offset| Sample {
        acknowledgement: script.acknowledgement.wrapping_add_signed(offset),
        ..script.data(FIN, 0..10)
    };
    let forged = [
        injected(1),
        injected(-6),
        injected(i32::MIN),
        script.data(SYN, 0..0),
        script.data(RST, 1..1),
    ];
    for sample in &forged {
        let answers: Vec<_> = (0..100).flat_map(|_| script.exchange(sample)).collect();
        assert_eq!(
            (flags(&answers), answers[0].acknowledgement),
            (vec![ACK], script.sequence)
        );
        script.after(500);
    }
    for sample in [script.data(RST, 100_000..100_000), script.data(0, 0..10)] {
        assert!(script.exchange(&sample).is_empty());
    }
    assert_eq!(script.host.read(&socket), None);
}

#[test]
fn a_connect_resets_an_old_connection_and_repeats_its_syn_at_once_three_times() {
    let mut script = Script::default();
    script.peer_port = PORT;
    let socket = script.host.connect(&[PORT]).unwrap();
    script.acknowledgement = script.take_sent()[0].sequence.wrapping_add(2);
    for old in [ACK, SYN | ACK, ACK] {
        assert_eq!(flags(&script.send(old, b"")), [RST, SYN]);
    }
    assert_eq!(flags(&script.send(ACK, b"")), [RST]);
    assert!(script.send(RST | ACK, b"").is_empty() && script.send(RST, b"").is_empty());
    assert_eq!(script.host.connected(&socket), None);
}

#[test]
fn initial_sequence_numbers_follow_from_a_secret_the_tuple_and_a_clock() {
    let first = |script: &mut Script, port| {
        script.peer_port = port;
        let first = script.syn()[0].sequence;
        script.send(RST, b"");
        first
    };
    let (mut one, mut other) = (Script::default(), Script::default());
    let steps = |script: &mut Script| {
        [1, 2, 3].map(|port| first(script, port).wrapping_sub(first(script, port + 1)))
    };
    let (ours, theirs) = (steps(&mut one), steps(&mut other));
    assert!(ours != theirs && ours != [ours[0]; 3]);
    let before = first(&mut one, 1);
    one.after(1000);
    assert_eq!(first(&mut one, 1).wrapping_sub(before), 250_000);
}

/// Panics in the middle of sending an acknowledgement to this port.
struct Trap(Box<dyn Transmit>, u16);

impl Transmit for Trap {
    fn capabilities(&self) -> Capabilities {
        self.0.capabilities()
    }

    fn enqueue(&mut self, frame: Frame, pool: &mut Pool) -> Result<(), Full> {
        let seen = SentSegment::new(frame);
        assert!(
            (seen.flags, seen.header.dst_port) != (ACK, self.1),
            "the trap"
        );
        self.0.enqueue(seen.frame, pool)
    }

    fn flush(&mut self, pool: &mut Pool) -> Flushed {
        self.0.flush(pool)
    }
}

#[test]
fn a_panic_inside_a_connection_resets_it_and_no_other() {
    // A panic in `handle_segment`, and one in `transmit`.
    for range in [5..10, 0..5] {
        let (mut script, bystander) = Script::established();
        let hello = script.segment(ACK).payload(b"hello");
        script.peer_port += 1;
        let victim = script.open();
        let (transmit, sent) = loopback(Capabilities::plain(1500), 64).unwrap();
        script
            .host
            .attach(Box::new(Trap(transmit, script.peer_port)));
        script.host.sent = sent;

        script
            .host
            .deliver([script.data(ACK, range).frame(), hello.frame()]);
        let mut sent = flags(&script.after(1));
        sent.sort_unstable();
        assert_eq!(sent, [ACK, RST | ACK]);
        assert_eq!(
            script.host.read(&victim),
            Some(Err(ErrorKind::ConnectionAborted))
        );
        assert_eq!(script.host.read(&bystander), Some(Ok(b"hello".into())));
        assert_eq!(script.host.counts(), [0, 1, 0]);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1500, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_segments_break_a_connection(bytes in prop::collection::vec(any::<u8>(), 0..1500)) {
        fuzz::segments(&bytes);
    }

    #[test]
    fn no_frames_break_the_stack(bytes in prop::collection::vec(any::<u8>(), 0..500)) {
        fuzz::frames(&bytes);
    }
}
