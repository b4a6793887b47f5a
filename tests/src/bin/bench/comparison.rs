//! Compares the kernel, usnet and others in alternating runs, with the same server, client and link.

use std::net::SocketAddr;

use usnet_tests::rig::SERVER;

use crate::Parameters;
use crate::chart::Bar;
use crate::cores::Cores;
use crate::links::{Link, Server, Side};
use crate::loads::{Load, Measurement};
use crate::statistics::{median, short, summary};

pub(crate) struct Row {
    pub(crate) name: &'static str,
    pub(crate) link: Link,
    /// The test service's command.
    pub(crate) server: &'static str,
    pub(crate) load: Load,
    pub(crate) ours: Side,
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

/// The name and the size of the unit for the rate, and the same for CPU time per unit of work.
pub(crate) struct Units(
    pub(crate) (&'static str, f64),
    pub(crate) (&'static str, f64),
);
pub(crate) const REQUESTS: Units = Units(("k requests/s", 1e3), ("µs a request", 1e-6));
pub(crate) const BYTES: Units = Units(("Gbit/s", 1.25e8), ("s a GB", 1e-9));

pub(crate) const MEGABITS: (&str, f64) = ("Mbit/s", 1.25e5);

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

/// Measures a row on the kernel, on usnet and on the `others`, and prints it.
pub(crate) fn compare(
    parameters: &Parameters,
    (row, Units(rate, cost)): (&Row, &Units),
    cores: Cores,
    others: &[Side],
    target: Option<f64>,
) -> Bar {
    let all = run_sides(
        parameters,
        row,
        cores,
        &[&[Side::Kernel, row.ours], others].concat(),
    );
    let ratio = |runs: &[Run]| median(rates(runs, 1.0)) / median(rates(&all[0], 1.0));
    let each = |figure: &dyn Fn(&Run) -> f64| {
        let medians = all
            .iter()
            .map(|runs| short(median(runs.iter().map(figure).collect())));
        Vec::from_iter(medians).join(" / ")
    };
    let [kernel, usnet] = [0, 1].map(|side| summary(rates(&all[side], rate.1)));
    let others = others.iter().zip(&all[2..]);
    let others = others.map(|(side, runs)| format!("{side:?} {:.2}", ratio(runs)).to_lowercase());
    let ours = ratio(&all[1]);
    let verdict = |target| format!("{target:.2}{}", if ours < target { ", missed" } else { "" });
    println!(
        "| {} | {} | {kernel} | {usnet} | **{ours:.2}** | {} | {} | {} {} | {} | {} |",
        row.name,
        rate.0,
        target.map_or(String::new(), verdict),
        Vec::from_iter(others).join(", "),
        each(&|(measurement, busy)| busy / measurement.work / cost.1),
        cost.0,
        each(&|(measurement, _)| measurement.latency[0]),
        each(&|(measurement, _)| measurement.latency[1]),
    );
    Bar {
        name: row.name,
        usnet: ours,
        responder: (row.server == "axum")
            .then(|| all.get(2).map(|it| ratio(it)))
            .flatten(),
        target,
    }
}
