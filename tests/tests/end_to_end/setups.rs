//! The lists of setups that a test can be repeated for.

use usnet_tests::rig::{Setup, has_netmap};

/// Each backend with its default channel.
pub(crate) fn backends() -> Vec<Setup> {
    [Setup::PACKET, Setup::XDP, Setup::MACVTAP]
        .into_iter()
        .chain(has_netmap().then_some(Setup::NETMAP))
        .collect()
}

/// Each backend with each channel that goes with it.
pub(crate) fn pairings() -> Vec<Setup> {
    let netmap = ["--no-zero-copy", "--isolate"].map(|flag| Setup {
        flag,
        ..Setup::NETMAP
    });
    let sockets = backends().into_iter().map(|setup| Setup {
        channel: "socket",
        ..setup
    });
    backends()
        .into_iter()
        .chain(sockets)
        .chain(netmap.into_iter().filter(|_| has_netmap()))
        .collect()
}

pub(crate) fn with_four_queues_too() -> impl Iterator<Item = Setup> {
    pairings().into_iter().chain(
        backends()
            .into_iter()
            .map(|setup| Setup { queues: 4, ..setup }),
    )
}

/// Each backend with four queues and several workers. Where the numbers of queues, workers and
/// shards differ, most frames are handed from one worker to another.
pub(crate) fn with_workers() -> impl Iterator<Item = Setup> {
    let threads = [(4, 4), (3, 2), (2, 1), (3, 1)];
    backends()
        .into_iter()
        .zip(threads)
        .map(|(setup, threads)| Setup {
            queues: 4,
            threads,
            ..setup
        })
}
