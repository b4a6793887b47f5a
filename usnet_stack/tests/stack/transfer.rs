//! Whole streams over the simulated network.

use proptest::prelude::*;

use super::network::{Conditions, ENDLESS, Network, delay};
use super::*;

fn over(conditions: Conditions) -> Network {
    Network::new(V4, Setup::default(), conditions, 1)
}

#[test]
fn on_a_clean_path_nothing_waits_for_a_timeout_or_is_sent_twice() {
    for addresses in [V4, V6] {
        for capabilities in [Capabilities::plain(1500), Capabilities::offloading(1500)] {
            let mut network = Network::new(
                addresses,
                Setup {
                    capabilities,
                    ..Setup::default()
                },
                delay(1),
                0,
            );
            network.connect([3_000_000; 2]);
            assert!(network.complete() < Duration::from_millis(40));
            assert_eq!(network.pipes.map(|pipe| pipe.offered), [3_000_000; 2]);
        }
    }
}

#[test]
fn a_full_queue_delays_frames_and_loses_none() {
    for (capabilities, capacity) in [
        (Capabilities::plain(1500), 8),
        (Capabilities::offloading(1500), 1),
    ] {
        let setup = Setup {
            capabilities,
            capacity,
            ..Setup::default()
        };
        let mut network = Network::new(V4, setup, delay(1), 0);
        network.connect([500_000, 0]);
        assert!(network.complete() < Duration::from_millis(100));
        assert!(network.pipes[0].offered <= 500_000 + 2 * MSS);
    }
}

#[test]
fn a_reduced_mtu_is_respected() {
    let mut network = Network::new(
        V4,
        limited(Limits {
            mtu_reduction: 100,
            ..Limits::default()
        }),
        delay(1),
        0,
    );
    network.connect([100_000, 0]);
    network.complete();
    assert_eq!(network.pipes[0].largest, MSS - 100 - TIMESTAMPS_LEN);
}

#[test]
fn a_stream_may_be_longer_than_the_space_of_sequence_numbers() {
    let setup = Setup {
        capabilities: Capabilities::offloading(1500),
        limits: Limits {
            max_window: 256 << 10,
            ..Limits::default()
        },
        ..Setup::default()
    };
    let mut network = Network::new(V4, setup, delay(1), 0);
    network.connect([(1 << 32) + 1_000_000, 0]);
    network.complete();
}

/// A connection that has got up to speed on 10 Gbit/s with a round trip of 100 ms.
fn long_and_fat() -> Network {
    let (capabilities, bottleneck) = (
        Capabilities::offloading(1500),
        Some((10_000_000_000, Duration::from_secs(1))),
    );
    let mut network = Network::new(
        V4,
        Setup {
            capabilities,
            ..Setup::default()
        },
        Conditions {
            bottleneck,
            ..delay(50)
        },
        1,
    );
    network.connect([ENDLESS, 0]);
    network.run(2);
    network
}

#[test]
fn one_connection_fills_a_window_of_four_megabytes() {
    let each_round_trip = long_and_fat().rates(1)[0] / 8.0 / 10.0;
    assert!(each_round_trip >= 4_000_000.0, "{each_round_trip}");
}

/// Mathis and others, "The macroscopic behavior of the TCP congestion avoidance algorithm".
#[test]
fn at_one_percent_loss_the_rate_is_what_theory_gives_for_reno() {
    let theory = 1.22 * MSS as f64 * 8.0 / 0.02 / 0.01_f64.sqrt();
    for (stripped, least) in [(&[][..], 0.9), (&[3, 4], 0.6)] {
        let conditions = Conditions {
            loss: 0.01,
            stripped,
            ..delay(10)
        };
        let mut network = over(conditions);
        network.connect([ENDLESS, 0]);
        let share = network.rates(60)[0] / theory;
        assert!(
            (least..1.3).contains(&share),
            "{share} without {stripped:?}"
        );
    }
}

#[test]
fn reordering_is_not_taken_for_loss() {
    let bottleneck = Some((20_000_000, Duration::from_secs(10)));
    let mut network = over(Conditions {
        reordering: 0.05,
        bottleneck,
        ..delay(10)
    });
    network.connect([10_000_000, 0]);
    assert!(network.complete() < Duration::from_secs(5));
    assert!(
        network.pipes[0].offered < 10_050_000,
        "{}",
        network.pipes[0].offered
    );
}

#[test]
fn slow_start_ends_before_a_deep_queue_overflows() {
    let bottleneck = Some((20_000_000, Duration::from_millis(400)));
    let mut network = over(Conditions {
        bottleneck,
        ..delay(20)
    });
    network.connect([5_000_000, 0]);
    assert!(network.complete() < Duration::from_millis(2500));
    assert!(
        network.pipes[0].offered <= 5_000_000 + MSS,
        "{}",
        network.pipes[0].offered
    );
}

#[test]
fn cubic_regains_a_wide_window_far_sooner_than_reno_would() {
    let mut network = long_and_fat();
    let full = network.rates(1)[0];
    // Slow start has left the window at twice what can be used.
    for _ in 0..4 {
        network.pipes[0].conditions.loss = 0.3;
        network.run_until(Duration::from_millis(100), |_| false);
        network.pipes[0].conditions.loss = 0.0;
        network.run(1);
    }
    assert!(network.rates(1)[0] < 0.8 * full);
    // Reno adds a segment each round trip, and would take over a minute.
    network.run(25);
    assert!(network.rates(1)[0] > 0.95 * full);
}

fn conditions() -> impl Strategy<Value = Conditions> {
    let chance = |most: f64| prop_oneof![Just(0.0), 0.0..most];
    let bottleneck = prop::option::of((
        1_000_000..100_000_000_u64,
        (1..100_u64).prop_map(Duration::from_millis),
    ));
    let narrow = prop::option::weighted(0.2, (1280..1500_u16, any::<bool>()));
    let stripped = prop::sample::select(vec![&[][..], &[], &[2], &[3], &[4], &[8], &[3, 4, 8]]);
    (
        1..100_u64,
        bottleneck,
        [chance(0.1), chance(0.1), chance(0.3)],
        narrow,
        stripped,
    )
        .prop_map(
            |(milliseconds, bottleneck, [loss, duplication, reordering], narrow, stripped)| {
                Conditions {
                    bottleneck,
                    marks_after: Some(Duration::from_millis(2)),
                    loss,
                    duplication,
                    reordering,
                    narrow,
                    stripped,
                    ..delay(milliseconds)
                }
            },
        )
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn on_any_path_every_byte_arrives_and_nothing_is_left_behind(
        conditions in conditions(),
        addresses in prop::sample::select(&[V4, V6][..]),
        max_window in prop::sample::select(&[4 << 20, 4 << 20, 65_536, 10_000, 1024][..]),
        memory in prop::sample::select(&[1 << 30, 1 << 20, 1 << 16][..]),
        lens in prop::collection::vec([0..200_000_usize, 0..200_000], 1..4),
        pause in 0..4_u64,
        algorithm in prop::sample::select(&["cubic", "bbr"][..]),
        tcp_ecn in prop::sample::select(&["0", "1"][..]),
        seed: u64,
    ) {
        let mut setup = limited(Limits { max_window, memory, ..Limits::default() });
        setup.congestion = Congestion::from_sysctls(algorithm, tcp_ecn);
        let mut network = Network::new(addresses, setup, conditions, seed);
        lens.into_iter().for_each(|lens| network.connect(lens)[0].paused = true);
        network.run(pause);
        network.connections.iter_mut().for_each(|ends| ends[0].paused = false);
        network.complete();
        network.run(200);
        prop_assert_eq!(network.hosts.map(|host| (host.counts(), host.memory())), [([0; 3], 0); 2]);
    }
}
