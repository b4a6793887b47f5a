//! The relay beside HAProxy, which users would put in front of a program instead.

use usnet_tests::rig::{Setup, memory_of};

use crate::Parameters;
use crate::comparison::{BYTES, REQUESTS, Row, Units, axum, rates, run_sides, threads};
use crate::cores::Cores;
use crate::links::{Link, Server, Side};
use crate::loads;
use crate::many_connections::{COUNT, KERNEL_PROCESSES, at, open_all, testbed_for_all};
use crate::statistics::{median, summary};

pub(crate) const IDLE: &str = "relay: 100,000 idle";

const ROWS: [(Row, Units); 5] = [
    (
        axum("relay: axum, wrk -c64", loads::keep_alive::<64>),
        REQUESTS,
    ),
    (axum("relay: axum, ab -c32", loads::short), REQUESTS),
    (
        threads("relay: one connection", Link::Plain, loads::round_trips),
        REQUESTS,
    ),
    (
        threads("relay: stream out", Link::Plain, loads::stream_out),
        BYTES,
    ),
    (
        threads("relay: stream in", Link::Plain, loads::stream_in),
        BYTES,
    ),
];

pub(crate) fn rates_beside_haproxy(parameters: &Parameters) {
    println!(
        "\n| Work | Unit | Kernel | Through the switch | HAProxy | Relay |\n|---|---|---|---|---|---|"
    );
    for (row, Units((unit, size), _)) in ROWS.iter().filter(|it| parameters.wants(it.0.name)) {
        let sides = [Side::Kernel, Side::Switched, Side::HaProxy, Side::Relay];
        let all = run_sides(parameters, row, Cores::OneEach, &sides);
        let ratio = |side: usize| median(rates(&all[side], 1.0)) / median(rates(&all[0], 1.0));
        let ([switched, haproxy, relay], kernel) =
            ([1, 2, 3].map(ratio), summary(rates(&all[0], *size)));
        println!(
            "| {} | {unit} | {kernel} | {switched:.2} | {haproxy:.2} | **{relay:.2}** |",
            row.name
        );
    }
}

pub(crate) fn idle(setup: Setup) {
    let bed = testbed_for_all(setup);
    let ports = 8000..8000 + KERNEL_PROCESSES;
    let _server = Server::start(&bed, Side::Relay, ports.clone().map(at));
    let relay = bed.server.processes_named("usnetd-relay")[0];
    let before = memory_of(relay);
    open_all(&bed, ports);
    let each = (memory_of(relay) - before) as f64 / f64::from(COUNT) / 1e3;
    assert_eq!(
        bed.client.counter("TcpOutRsts"),
        0,
        "not all are still open"
    );
    println!("| {IDLE}: memory for each | KB | | {each:.1} | |");
}
