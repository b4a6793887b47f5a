//! What an off-path attacker must guess, above all on an outgoing connection.

use super::timestamps::script_with_timestamps;
use super::*;

const RESET: Read = Some(Err(ErrorKind::ConnectionReset));

/// An outgoing connection on which 5,000 bytes have been sent and acknowledged.
fn outgoing(timestamps: bool) -> (Script, Rc<Socket>) {
    let mut script = script_with_timestamps(Setup::default());
    script.timestamp.take_if(|_| !timestamps);
    script.peer_port = PORT;
    let socket = script.host.connect(&[PORT]).unwrap();
    let syn = script.take_sent().remove(0);
    assert_eq!(syn.header.timestamp.unwrap().tsecr, 0);
    script.acknowledge_syn(&syn);
    let ack = script.syn_with(ACK).remove(0);
    assert_eq!(ack.header.timestamp.is_some(), timestamps);
    script.host.write(&socket, &[0; 5000]).unwrap();
    script.take_sent();
    script.acknowledge(5000);
    script.send(ACK, b"");
    (script, socket)
}

/// Whether the stack accepts an out-of-order segment.
fn is_kept(script: &mut Script, start: usize) -> bool {
    let answers = script.exchange(&script.data(ACK, start..start + 10));
    let first = script.starts[0].wrapping_add(start as u32);
    (answers.iter()).any(|seen| seen.header.sack_ranges[0].is_some_and(|block| block.0 == first))
}

/// An RST without ACK or timestamp, as sent by a host without the connection, or by usnetd.
fn bare_reset(script: &mut Script, sequence: u32) -> Vec<SentSegment> {
    script.exchange(&Sample {
        sequence,
        options: Vec::new(),
        ..script.segment(RST)
    })
}

/// Sends an RST with the right sequence number, and returns the probe that the stack answers with.
fn draw_probe(script: &mut Script) -> SentSegment {
    let [probe] = bare_reset(script, script.sequence).try_into().unwrap();
    assert_eq!((probe.flags, probe.len), (ACK, 0));
    probe
}

#[test]
fn in_window_data_needs_a_valid_tsecr_and_few_values_pass_even_after_days() {
    let (mut script, socket) = outgoing(true);
    let [value, echo] = script.timestamp.unwrap();
    script.host.wait(10 * 86_400);
    // The challenge ACK makes the stack read its clock.
    script.exchange(&script.segment(SYN));
    for (place, (offset, passes)) in [
        (None, false),
        (Some(i32::MIN), false),
        (Some(-32_769), false),
        (Some(32_769), false),
        (Some(-32_768), true),
        (Some(32_768), true),
    ]
    .into_iter()
    .enumerate()
    {
        script.timestamp = offset.map(|offset| [value, echo.wrapping_add_signed(offset)]);
        assert_eq!(
            is_kept(&mut script, 100 + 100 * place),
            passes,
            "{offset:?}"
        );
    }
    // A peer that has stopped sending the option still makes progress with in-order segments.
    script.timestamp = None;
    script.send(ACK, b"next");
    assert_eq!(script.host.read(&socket), Some(Ok(b"next".into())));
}

#[test]
fn without_timestamps_data_in_the_window_needs_a_current_acknowledgement() {
    let (mut script, socket) = outgoing(false);
    assert!(is_kept(&mut script, 100));
    script.acknowledgement = script.acknowledgement.wrapping_sub(1);
    assert!(!is_kept(&mut script, 200));
    script.send(ACK, b"next");
    assert_eq!(script.host.read(&socket), Some(Ok(b"next".into())));
}

#[test]
fn a_reset_with_a_valid_ack_or_tsecr_is_accepted_at_once() {
    for (timestamps, flags) in [(false, RST | ACK), (true, RST)] {
        let (mut script, socket) = outgoing(timestamps);
        assert!(script.send(flags, b"").is_empty());
        assert_eq!(script.host.read(&socket), RESET);
    }
}

#[test]
fn a_bare_reset_counts_once_the_peer_has_confirmed_it() {
    for timestamps in [false, true] {
        let (mut script, socket) = outgoing(timestamps);
        let probe = draw_probe(&mut script);
        let again = script.sequence;
        assert!(bare_reset(&mut script, again).is_empty());
        assert_eq!(script.host.read(&socket), None);
        bare_reset(&mut script, probe.acknowledgement);
        assert_eq!(script.host.read(&socket), RESET);
    }
}

#[test]
fn a_live_peer_survives_bare_resets_and_an_attacker_has_one_guess_for_each() {
    let (mut script, socket) = outgoing(true);
    let mut nonces = std::collections::BTreeSet::new();
    for _ in 0..20 {
        let nonce = draw_probe(&mut script).acknowledgement;
        bare_reset(&mut script, nonce.wrapping_sub(1));
        bare_reset(&mut script, nonce);
        script.send(ACK, b"");
        assert!(script.after(5000).is_empty());
        nonces.insert(nonce);
    }
    assert!(nonces.len() > 15 && script.host.read(&socket).is_none());
}

#[test]
fn a_bare_reset_followed_by_silence_is_accepted_within_a_second() {
    let (mut script, socket) = outgoing(true);
    draw_probe(&mut script);
    assert_eq!(flags(&script.after(799)), [ACK; 3]);
    assert_eq!(script.host.read(&socket), None);
    assert!(script.after(1).is_empty());
    assert_eq!(script.host.read(&socket), RESET);
}
