//! A link with a small MTU on the path, and other ICMP errors.

use super::network::{Conditions, Network, delay};
use super::*;

/// Each IP version's addresses, with the length of its headers and TCP's without options.
const VERSIONS: [([&str; 2], usize); 2] = [(V4, 40), (V6, 60)];

/// A connection that sends 2 Mbit/s through a link of `mtu` bytes.
fn through(addresses: [&str; 2], mtu: u16, says_so: bool) -> Network {
    let conditions = Conditions {
        narrow: Some((mtu, says_so)),
        bottleneck: Some((2_000_000, Duration::from_millis(200))),
        ..delay(5)
    };
    let mut network = Network::new(addresses, Setup::default(), conditions, 0);
    network.connect([usize::MAX, 0]);
    network
}

#[test]
fn an_icmp_mtu_is_used_within_a_round_trip_and_expires_after_ten_minutes() {
    for (addresses, headers) in VERSIONS {
        let mut network = through(addresses, 1300, true);
        let took = network.run_until(Duration::from_secs(1), |network| {
            network.connections[0][1].read > 0
        });
        assert!(took < Duration::from_millis(40), "{took}");
        network.pipes[0].conditions.narrow = None;
        network.run(590);
        assert_eq!(network.pipes[0].largest, 1300 - headers - TIMESTAMPS_LEN);
        network.run(20);
        assert_eq!(network.pipes[0].largest, 1500 - headers - TIMESTAMPS_LEN);
    }
}

#[test]
fn later_connections_to_a_peer_start_with_its_path_mtu_for_ten_minutes() {
    for (addresses, _) in VERSIONS {
        let conditions = Conditions {
            narrow: Some((1300, true)),
            ..delay(5)
        };
        let mut network = Network::new(addresses, Setup::default(), conditions, 0);
        let have_tried_more = [0, 500, 200].map(|pause| {
            network.run(pause);
            network.connect([20_000, 0]);
            network.complete();
            std::mem::take(&mut network.pipes[0].too_big) > 0
        });
        assert_eq!(have_tried_more, [true, false, true]);
    }
}

#[test]
fn a_black_hole_is_detected_after_a_few_timeouts_and_then_probed() {
    for (addresses, headers, mtu) in [
        (V4, 40, 1400),
        (V6, 60, 1400),
        (V6, 60, 1280),
        (V4, 40, 576),
    ] {
        let mut network = through(addresses, mtu, false);
        let took = network.run_until(Duration::from_secs(10), |network| {
            network.connections[0][1].read > 0
        });
        assert!(
            took < Duration::from_secs(if mtu < 1064 { 4 } else { 1 }),
            "{took}"
        );
        network.run(20);
        let found = network.pipes[0].largest + headers + TIMESTAMPS_LEN;
        assert!(
            (mtu - 8..=mtu).contains(&(found as u16)),
            "{found} for {mtu}"
        );
    }
}

#[test]
fn an_outage_is_not_mistaken_for_a_black_hole_for_long() {
    let mut network = through(V4, 1500, false);
    network.run(1);
    network.pipes[0].conditions.loss = 1.0;
    network.run(10);
    (network.pipes[0].conditions.loss, network.pipes[0].largest) = (0.0, 0);
    network.run_until(Duration::from_secs(20), |network| {
        network.pipes[0].largest > 0
    });
    assert!(network.pipes[0].largest < MSS - TIMESTAMPS_LEN);
    network.run(30);
    assert_eq!(network.pipes[0].largest, MSS - TIMESTAMPS_LEN);
}

#[test]
fn an_error_counts_only_if_it_quotes_what_is_in_flight_and_leads_no_lower_than_the_floor() {
    for ((addresses, headers), floor) in VERSIONS.into_iter().zip([552, 1280]) {
        let mut script = Script::with(addresses, Setup::default());
        let (socket, router) = (script.open(), script.host.peer);
        script.host.write(&socket, &[0; 4000]).unwrap();
        let sent = script.take_sent();
        script.acknowledge(sent[0].len);
        script.send(ACK, b"");
        let mut anothers = Sample::too_big(router, &sent[1].frame, 68);
        anothers.payload[headers - 20 + 2] ^= 1;
        for forged in [
            Sample::too_big(router, &sent[0].frame, 68),
            anothers,
            Sample::too_big(router, &sent[1].frame, 1500),
        ] {
            assert!(script.exchange(&forged).is_empty());
        }
        let again = script.exchange(&Sample::too_big(router, &sent[1].frame, 68));
        assert_eq!(
            (again[0].sequence, again[0].len),
            (sent[1].sequence, floor - headers)
        );
    }
}

#[test]
fn take_error_reports_once_a_soft_error_that_no_acknowledgement_has_cleared() {
    let (mut script, socket) = Script::established();
    script.host.write(&socket, b"hello").unwrap();
    let sent = script.take_sent().remove(0).frame;
    let error = Sample::icmp_error(script.host.peer, &sent, [3, 1, 0, 0, 0, 0, 0, 0]);
    let take = || socket.take_error().map(|error| error.kind());
    script.exchange(&error);
    assert_eq!([take(), take()], [Some(ErrorKind::HostUnreachable), None]);
    script.exchange(&error);
    script.send(ACK, b"");
    assert_eq!(take(), None);
}

#[test]
fn unreachable_fails_a_connect_and_is_a_soft_error_once_established() {
    for (addresses, kind) in [(V4, 3), (V6, 1)] {
        let mut script = Script::with(addresses, Setup::default());
        let socket = script.open();
        script.host.write(&socket, b"hello").unwrap();
        let outgoing = script.host.connect(&[1]).unwrap();
        for seen in script.take_sent() {
            script.exchange(&Sample::icmp_error(
                script.host.peer,
                &seen.frame,
                [kind, 0, 0, 0, 0, 0, 0, 0],
            ));
        }
        assert_eq!(
            script.host.connected(&outgoing),
            Some(Err(ErrorKind::NetworkUnreachable))
        );
        assert_eq!(script.host.read(&socket), None);
        script.host.wait(924);
        assert_eq!(
            script.host.read(&socket),
            Some(Err(ErrorKind::NetworkUnreachable))
        );
    }
}
