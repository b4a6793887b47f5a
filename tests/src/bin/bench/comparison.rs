//! Compares the kernel, usnet and pasta in alternating runs, with the same server, client and link.

use std::net::SocketAddr;

use usnet_tests::rig::SERVER;

use crate::Parameters;
use crate::chart::Bar;
use crate::cores::Cores;
use crate::links::{Link, Server, Side};
use crate::loads::{self, Load, Measurement};
use crate::statistics::{median, row, short, summary};

pub(crate) struct Row {
    pub(crate) name: &'static str,
    link: Link,
    /// The test service's command.
    server: &'static str,
    load: Load,
    ours: Side,
}

pub(crate) const fn threads(name: &'static str, link: Link, load: Load) -> Row {
    Row {
        name,
        link,
        server: "serve",
        load,
        ours: Side::Usnet,
    }
}

pub(crate) const fn axum(name: &'static str, load: Load) -> Row {
    Row {
        server: "axum",
        ..threads(name, Link::Plain, load)
    }
}

const fn switched(name: &'static str, load: Load) -> Row {
    Row {
        ours: Side::Switched,
        ..threads(name, Link::Plain, load)
    }
}

/// The name and the size of the unit for the rate, and the same for CPU time per unit of work.
pub(crate) struct Units(
    pub(crate) (&'static str, f64),
    pub(crate) (&'static str, f64),
);
pub(crate) const REQUESTS: Units = Units(("k requests/s", 1e3), ("µs a request", 1e-6));
pub(crate) const BYTES: Units = Units(("Gbit/s", 1.25e8), ("s a GB", 1e-9));

/// Each row, its units, and its target as a multiple of the kernel's rate.
const TARGETS: [(Row, Units, f64); 12] = [
    (
        axum("axum, wrk -c64", loads::keep_alive::<64>),
        REQUESTS,
        1.2,
    ),
    (
        axum("axum, wrk -c1000", loads::keep_alive::<1000>),
        REQUESTS,
        1.2,
    ),
    (axum("axum, ab -c32", loads::short), REQUESTS, 1.0),
    (
        threads("threads, wrk -c64", Link::Plain, loads::keep_alive::<64>),
        REQUESTS,
        1.0,
    ),
    (
        threads("threads, ab -c32", Link::Plain, loads::short),
        REQUESTS,
        1.0,
    ),
    (
        threads("one connection", Link::Plain, loads::round_trips),
        REQUESTS,
        0.6,
    ),
    (
        threads(
            "stream out, no offloads",
            Link::NoOffloads,
            loads::stream_out,
        ),
        BYTES,
        1.2,
    ),
    (
        threads("stream in, no offloads", Link::NoOffloads, loads::stream_in),
        BYTES,
        1.0,
    ),
    (
        threads("stream out, offloads", Link::Plain, loads::stream_out),
        BYTES,
        0.6,
    ),
    (
        threads("stream in, offloads", Link::Plain, loads::stream_in),
        BYTES,
        0.6,
    ),
    (
        switched("kernel through the switch, out", loads::stream_out),
        BYTES,
        0.4,
    ),
    (
        switched("kernel through the switch, in", loads::stream_in),
        BYTES,
        0.4,
    ),
];

const MEGABITS: (&str, f64) = ("Mbit/s", 1.25e5);
const IMPAIRED_LINKS: [Row; 5] = [
    threads(
        "1% loss out, CUBIC",
        Link::Lossy("cubic"),
        loads::checked_out,
    ),
    threads("1% loss in, CUBIC", Link::Lossy("cubic"), loads::checked_in),
    threads("1% loss out, BBR", Link::Lossy("bbr"), loads::checked_out),
    threads("1% loss in, BBR", Link::Lossy("bbr"), loads::checked_in),
    threads(
        "100 Mbit/s shared with Linux",
        Link::Shared,
        loads::with_competitor,
    ),
];

/// One run's result, and the time for which the server's cores were busy.
type Run = (Measurement, f64);

pub(crate) fn run_sides(
    parameters: &Parameters,
    row: &Row,
    cores: Cores,
    sides: &[Side],
) -> Vec<Vec<Run>> {
    let (mut bed, _others) = row.link.build(parameters.setup);
    cores.assign(&mut bed);
    let mut results = Vec::from_iter(sides.iter().map(|_| Vec::new()));
    // Each run has a port of its own, so that none meets what another left in TIME-WAIT.
    let mut addresses = (8000..).map(|port| SocketAddr::new(SERVER[0], port));
    for _ in 0..parameters.runs {
        for (&side, results) in sides.iter().zip(&mut results) {
            let address = addresses.next().unwrap();
            let _server = Server::run(&bed, side, row.server, [address]);
            let (load, client) = (row.load, &bed.client);
            let (measurement, busy) =
                cores.time(|| client.inside(|| load(client, address, parameters.time)));
            results.push(match side {
                // pasta occasionally fails a request, which must not end the benchmark.
                Side::Pasta => (measurement, busy),
                _ => (measurement.expect_no_failures(), busy),
            });
        }
    }
    results
}

pub(crate) fn rates(runs: &[Run], unit: f64) -> Vec<f64> {
    runs.iter()
        .map(|(measurement, _)| measurement.work / measurement.seconds / unit)
        .collect()
}

pub(crate) fn targets(parameters: &Parameters, with_pasta: bool) -> Vec<Bar> {
    let with_pasta = with_pasta && Server::has_pasta(parameters.setup);
    println!(
        "| Work | Unit | Kernel | usnet | pasta | usnet / kernel | Target | CPU | p50, µs | p99, µs |"
    );
    println!("|---|---|---|---|---|---|---|---|---|---|");
    let wanted = TARGETS
        .iter()
        .filter(|(row, ..)| parameters.wants(row.name));
    let bars = wanted.map(|(row, Units(rate, cost), target)| {
        let sides = [Side::Kernel, row.ours, Side::Pasta];
        let all = run_sides(parameters, row, Cores::Shared, &sides[..2 + usize::from(with_pasta && row.ours == Side::Usnet)]);
        let ratio = |side: usize| Some(median(rates(all.get(side)?, 1.0)) / median(rates(&all[0], 1.0)));
        let each = |figure: &dyn Fn(&Run) -> f64| {
            let medians = all.iter().map(|runs| short(median(runs.iter().map(figure).collect())));
            Vec::from_iter(medians).join(" / ")
        };
        let [kernel, usnet] = [0, 1].map(|side| summary(rates(&all[side], rate.1)));
        let pasta = all.get(2).map_or(String::new(), |runs| short(median(rates(runs, rate.1))));
        let bar = Bar {
            name: row.name,
            usnet: ratio(1).unwrap(),
            pasta: ratio(2),
            target: *target,
        };
        let (ratio, missed) = (bar.usnet, if bar.usnet < bar.target { ", missed" } else { "" });
        println!(
            "| {} | {} | {kernel} | {usnet} | {pasta} | **{ratio:.2}** | {target:.1}{missed} | {} {} | {} | {} |",
            row.name,
            rate.0,
            each(&|(measurement, busy)| busy / measurement.work / cost.1),
            cost.0,
            each(&|(measurement, _)| measurement.latency[0]),
            each(&|(measurement, _)| measurement.latency[1]),
        );
        bar
    });
    bars.collect()
}

pub(crate) fn impaired_links(parameters: &Parameters) {
    for it in IMPAIRED_LINKS.iter().filter(|it| parameters.wants(it.name)) {
        let all = run_sides(parameters, it, Cores::Shared, &Side::BOTH);
        row(
            it.name,
            MEGABITS.0,
            [0, 1].map(|side| rates(&all[side], MEGABITS.1)),
        );
    }
}
