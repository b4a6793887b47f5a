//! CUBIC, BBR, pacing and ECN, through a bottleneck.

use super::network::{Conditions, ENDLESS, Network, delay};
use super::*;

const RATE: f64 = 20e6;

/// [`RATE`], with a round trip of 40 ms and a queue of so many.
fn bottleneck(queue_milliseconds: u64) -> Conditions {
    Conditions {
        bottleneck: Some((RATE as u64, Duration::from_millis(queue_milliseconds))),
        ..delay(20)
    }
}

/// One endless stream, between hosts with these sysctls.
fn stream(
    addresses: [&str; 2],
    [algorithm, tcp_ecn]: [&str; 2],
    conditions: Conditions,
) -> Network {
    let setup = Setup {
        congestion: Congestion::from_sysctls(algorithm, tcp_ecn),
        ..Setup::default()
    };
    let mut network = Network::new(addresses, setup, conditions, 1);
    network.connect([ENDLESS, 0]);
    network
}

#[test]
fn pacing_fills_a_path_whose_queue_holds_a_tenth_of_a_round_trip() {
    for (algorithm, least) in [("cubic", 0.8), ("bbr", 0.88)] {
        let share = stream(V4, [algorithm, "0"], bottleneck(4)).rates(30)[0] / RATE;
        assert!(share > least, "{algorithm}: {share}");
    }
}

#[test]
fn bbr_keeps_its_rate_under_random_loss() {
    let conditions = Conditions {
        loss: 0.01,
        ..bottleneck(40)
    };
    let share = stream(V4, ["bbr", "0"], conditions).rates(30)[0] / RATE;
    assert!(share > 0.85, "{share}");
}

#[test]
fn bbr_leaves_a_deep_queue_empty_and_follows_changes_of_the_path() {
    let mut network = stream(V4, ["bbr", "0"], bottleneck(1000));
    for (rate, milliseconds) in [(RATE, 20), (RATE / 4.0, 20), (RATE, 20), (RATE, 100)] {
        for pipe in &mut network.pipes {
            pipe.conditions.bottleneck = Some((rate as u64, Duration::from_secs(1)));
            pipe.conditions.delay = Duration::from_millis(milliseconds);
        }
        network.run(25);
        let (share, queueing) = (network.rates(10)[0] / rate, network.pipes[0].queueing);
        let is_short = queueing < Duration::from_millis(2 * milliseconds);
        assert!(
            share > 0.85 && is_short,
            "{rate}, {milliseconds} ms: {share}, {queueing}"
        );
    }
}

#[test]
fn connections_that_start_apart_come_to_share_a_bottleneck_evenly_and_fill_it() {
    for algorithm in ["cubic", "bbr"] {
        let mut network = stream(V4, [algorithm, "0"], bottleneck(40));
        for _ in 0..3 {
            network.run(5);
            network.connect([ENDLESS, 0]);
        }
        network.run(10);
        let rates = network.rates(60);
        let sum: f64 = rates.iter().sum();
        let jains_index = sum * sum / (4.0 * rates.iter().map(|rate| rate * rate).sum::<f64>());
        assert!(
            sum > 0.9 * RATE && jains_index > 0.95,
            "{algorithm}: {rates:?}"
        );
    }
}

#[test]
fn with_ecn_marks_take_the_place_of_losses() {
    let conditions = Conditions {
        marks_after: Some(Duration::from_millis(15)),
        ..bottleneck(100)
    };
    for (addresses, tcp_ecn) in [(V4, "1"), (V6, "1"), (V4, "2"), (V4, "0")] {
        let mut network = stream(addresses, ["cubic", tcp_ecn], conditions);
        let share = network.rates(30)[0] / RATE;
        let (pipe, has_ecn) = (&network.pipes[0], tcp_ecn == "1");
        assert_eq!(
            (pipe.marks > 0, pipe.overflows == 0),
            (has_ecn, has_ecn),
            "{tcp_ecn}"
        );
        assert!(share > 0.85, "{share}");
    }
}

#[test]
fn a_peer_gets_ecn_only_if_it_asks_and_the_host_allows_it() {
    const ECE: u8 = 0x40;
    const REQUEST: u8 = ECE | usnet_packet::TcpFlags::CWR;
    for (tcp_ecn, asked, answer) in [
        ("2", REQUEST, ECE),
        ("0", REQUEST, 0),
        ("1", 0, 0),
        ("1", ECE, 0),
    ] {
        let setup = Setup {
            congestion: Congestion::from_sysctls("cubic", tcp_ecn),
            ..Setup::default()
        };
        assert_eq!(
            flags(&Script::with(V4, setup).syn_with(asked)),
            [SYN | ACK | answer]
        );
    }
}
