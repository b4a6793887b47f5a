//! The rows that compare usnet with the kernel, and their targets.

use std::time::Duration;

use crate::Parameters;
use crate::chart::Bar;
use crate::comparison::{
    BYTES, MEGABITS, REQUESTS, Row, Units, axum, compare, rates, run_sides, threads,
};
use crate::cores::Cores;
use crate::delay_line::Path;
use crate::links::{Link, Side};
use crate::loads::{self, Load};
use crate::statistics::row;

/// Each row, its units, and its targets with a core each and with shared cores.
fn main_rows() -> [(Row, Units, [Option<f64>; 2]); 12] {
    let plain = |name, load| threads(name, Link::Plain, load);
    let segmented = |name, load| threads(name, Link::NoOffloads, load);
    let switched = |name, load| Row {
        ours: Side::Switched,
        ..plain(name, load)
    };
    let requests = |row, target| (row, REQUESTS, [target, Some(1.0)]);
    let bytes = |row, target| (row, BYTES, [Some(target), None]);
    [
        requests(axum("axum, wrk -c64", loads::keep_alive::<64>), Some(1.25)),
        requests(axum("axum, wrk -c1000", loads::keep_alive::<1000>), None),
        requests(axum("axum, ab -c32", loads::short), Some(1.4)),
        requests(
            axum("axum, one connection", loads::keep_alive::<1>),
            Some(1.0),
        ),
        requests(
            plain("threads, wrk -c64", loads::keep_alive::<64>),
            Some(1.0),
        ),
        requests(plain("threads, ab -c32", loads::short), Some(1.5)),
        bytes(plain("stream out, offloads", loads::stream_out), 0.9),
        bytes(plain("stream in, offloads", loads::stream_in), 0.9),
        bytes(segmented("stream out, no offloads", loads::stream_out), 1.0),
        bytes(segmented("stream in, no offloads", loads::stream_in), 1.0),
        bytes(
            switched("kernel through the switch, out", loads::stream_out),
            0.4,
        ),
        bytes(
            switched("kernel through the switch, in", loads::stream_in),
            0.4,
        ),
    ]
}

fn print_header(title: &str) {
    println!(
        "\n| {title} | Unit | Kernel | usnet | usnet / kernel | Target | Others | CPU | p50, µs | p99, µs |"
    );
    println!("|---|---|---|---|---|---|---|---|---|---|");
}

/// With a core each, the responder runs beside axum. With shared cores, pasta does too, if it is wanted.
pub(crate) fn main_table(parameters: &Parameters, cores: Cores, with_pasta: bool) -> Vec<Bar> {
    let is_shared = cores == Cores::Shared;
    print_header(if is_shared {
        "Shared cores"
    } else {
        "A core each"
    });
    let rows = main_rows().into_iter();
    let wanted = rows.filter(|it| {
        parameters.wants(&format!(
            "{}: {}",
            if is_shared { "shared" } else { "own" },
            it.0.name
        ))
    });
    let run = |(row, units, targets): (Row, Units, [Option<f64>; 2])| {
        let responder = (row.server == "axum").then_some(Side::Responder);
        let pasta = (with_pasta && row.ours == Side::Usnet).then_some(Side::Pasta);
        let others = Vec::from_iter(responder.into_iter().chain(pasta));
        compare(
            parameters,
            (&row, &units),
            cores,
            &others,
            targets[usize::from(is_shared)],
        )
    };
    wanted.map(run).collect()
}

pub(crate) fn breadth(parameters: &Parameters) {
    const DATAGRAMS: Units = Units(("k echoes/s", 1e3), ("µs an echo", 1e-6));
    let rows: [(_, _, Load, _); _] = [
        (
            "blocking: UDP",
            "breadth blocking-udp",
            loads::datagrams,
            DATAGRAMS,
        ),
        (
            "blocking: 64-byte writes",
            "breadth blocking-writes",
            loads::stream_out,
            BYTES,
        ),
        (
            "blocking: outgoing requests",
            "breadth blocking-dial",
            loads::dialled,
            REQUESTS,
        ),
        (
            "blocking: 200 KB responses",
            "breadth blocking-pages",
            loads::pages,
            REQUESTS,
        ),
        (
            "Tokio: UDP",
            "breadth tokio-udp",
            loads::datagrams,
            DATAGRAMS,
        ),
        (
            "Tokio: 64-byte writes",
            "breadth tokio-writes",
            loads::stream_out,
            BYTES,
        ),
        (
            "Tokio: outgoing requests",
            "breadth tokio-dial",
            loads::dialled,
            REQUESTS,
        ),
        ("Tokio: 200 KB responses", "axum", loads::pages, REQUESTS),
        ("Tokio: TLS", "breadth tokio-tls", loads::secure, REQUESTS),
        ("Tokio: gRPC", "breadth tokio-grpc", loads::grpc, REQUESTS),
        (
            "Tokio: four threads",
            "breadth tokio-four-threads",
            loads::keep_alive::<64>,
            REQUESTS,
        ),
        ("mio: UDP", "breadth mio-udp", loads::datagrams, DATAGRAMS),
        (
            "mio: 64-byte writes",
            "breadth mio-writes",
            loads::stream_out,
            BYTES,
        ),
        (
            "mio: outgoing requests",
            "breadth mio-dial",
            loads::dialled,
            REQUESTS,
        ),
        (
            "mio: 200 KB responses",
            "breadth mio-pages",
            loads::pages,
            REQUESTS,
        ),
        (
            "mio: keep-alive",
            "breadth mio-http",
            loads::keep_alive::<64>,
            REQUESTS,
        ),
        (
            "mio: short connections",
            "breadth mio-http",
            loads::short,
            REQUESTS,
        ),
    ];
    print_header("Breadth");
    for (name, server, load, units) in rows {
        if parameters.wants(&format!("breadth: {name}")) {
            let row = Row {
                server,
                ..threads(name, Link::Plain, load)
            };
            let cores = if server.ends_with("threads") {
                Cores::Shared
            } else {
                Cores::OneEach
            };
            compare(parameters, (&row, &units), cores, &[], Some(0.7));
        }
    }
}

pub(crate) fn paths(parameters: &Parameters) {
    let run = |name: String, link, load, time| {
        let (unit, size) = if name.contains("shared") {
            ("% of the link", 1.0)
        } else {
            MEGABITS
        };
        if parameters.wants(&name) {
            let parameters = Parameters {
                time,
                only: Vec::new(),
                ..*parameters
            };
            let all = run_sides(
                &parameters,
                &threads("", link, load),
                Cores::Shared,
                &Side::BOTH,
            );
            row(&name, unit, [0, 1].map(|side| rates(&all[side], size)));
        }
    };
    let (short, long) = (parameters.time, 5 * parameters.time);
    for algorithm in ["cubic", "bbr"] {
        let name = |path: &str| format!("path: {algorithm}, {path}");
        let path = |round_trip, queue, loss| {
            let [round_trip, queue] = [round_trip, queue].map(Duration::from_millis);
            Link::Long(
                algorithm,
                Path {
                    round_trip,
                    queue,
                    loss,
                },
            )
        };
        for time in [20, 100] {
            run(
                name(&format!("{time} ms, shallow queue")),
                path(time, 2, 0.0),
                loads::checked_out,
                long,
            );
            run(
                name(&format!("{time} ms, 1% loss")),
                path(time, time, 0.01),
                loads::checked_out,
                long,
            );
        }
        run(
            name("20 ms, shared with Linux"),
            path(20, 20, 0.0),
            loads::with_competitor,
            2 * long,
        );
        run(
            name("no delay, 1% loss out"),
            Link::Lossy(algorithm),
            loads::checked_out,
            short,
        );
        run(
            name("no delay, 1% loss in"),
            Link::Lossy(algorithm),
            loads::checked_in,
            short,
        );
    }
}
