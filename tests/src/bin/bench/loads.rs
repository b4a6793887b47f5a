//! What the client does to the server, each for a bounded time.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::time::{Duration, Instant};

use usnet_tests::rig::Host;

/// One row of the benchmark.
pub(crate) struct Load {
    pub(crate) name: &'static str,
    pub(crate) unit: &'static str,
    /// Whether the veth pair keeps TSO, GSO and GRO as they are by default.
    pub(crate) offloads: bool,
    pub(crate) run: fn(&Host, SocketAddr, Duration) -> f64,
}

pub(crate) const LOADS: [Load; 7] = [
    Load {
        name: "keep-alive, wrk -c64",
        unit: "k requests/s",
        offloads: true,
        run: keep_alive,
    },
    Load {
        name: "short, ab -c32",
        unit: "k requests/s",
        offloads: true,
        run: short,
    },
    Load {
        name: "round trip, one connection",
        unit: "µs",
        offloads: true,
        run: round_trip,
    },
    Load {
        name: "bulk out, offloads off",
        unit: "Gbit/s",
        offloads: false,
        run: bulk_out,
    },
    Load {
        name: "bulk in, offloads off",
        unit: "Gbit/s",
        offloads: false,
        run: bulk_in,
    },
    Load {
        name: "bulk out",
        unit: "Gbit/s",
        offloads: true,
        run: bulk_out,
    },
    Load {
        name: "bulk in",
        unit: "Gbit/s",
        offloads: true,
        run: bulk_in,
    },
];

pub(crate) fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

fn number_after(label: &str, report: &str) -> f64 {
    let rest = report
        .split_once(label)
        .unwrap_or_else(|| panic!("no {label:?} in {report}"))
        .1;
    rest.split_whitespace().next().unwrap().parse().unwrap()
}

fn keep_alive(client: &Host, server: SocketAddr, time: Duration) -> f64 {
    let report = client.run(&format!(
        "wrk -t1 -c64 -d{}s http://{server}/",
        time.as_secs()
    ));
    assert!(
        !report.contains("Socket errors") && !report.contains("Non-2xx"),
        "{report}"
    );
    number_after("Requests/sec:", &report) / 1e3
}

fn short(client: &Host, server: SocketAddr, time: Duration) -> f64 {
    let report = client.run(&format!(
        "ab -q -c32 -t{} -n2000000 http://{server}/",
        time.as_secs()
    ));
    assert!(number_after("Failed requests:", &report) == 0.0, "{report}");
    number_after("Requests per second:", &report) / 1e3
}

fn round_trip(client: &Host, server: SocketAddr, time: Duration) -> f64 {
    let mut stream = client.connect(server).unwrap();
    stream.write_all(b"E").unwrap();
    let (start, mut message, mut times) = (Instant::now(), [0; 64], Vec::new());
    while start.elapsed() < time {
        let sent = Instant::now();
        stream.write_all(&message).unwrap();
        stream.read_exact(&mut message).unwrap();
        times.push(sent.elapsed().as_secs_f64() * 1e6);
    }
    median(times)
}

fn bulk_out(client: &Host, server: SocketAddr, time: Duration) -> f64 {
    let mut stream = client.connect(server).unwrap();
    stream.write_all(b"O").unwrap();
    let (start, mut buffer, mut bytes) = (Instant::now(), vec![0; 128 * 1024], 0);
    while start.elapsed() < time {
        stream.read_exact(&mut buffer).unwrap();
        bytes += buffer.len();
    }
    gigabits(bytes, start)
}

fn bulk_in(client: &Host, server: SocketAddr, time: Duration) -> f64 {
    let mut stream = client.connect(server).unwrap();
    stream.write_all(b"I").unwrap();
    let (start, buffer, mut bytes) = (Instant::now(), vec![0; 128 * 1024], 0);
    while start.elapsed() < time {
        stream.write_all(&buffer).unwrap();
        bytes += buffer.len();
    }
    // The server closes once it has read it all.
    stream.shutdown(Shutdown::Write).unwrap();
    assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    gigabits(bytes, start)
}

fn gigabits(bytes: usize, start: Instant) -> f64 {
    bytes as f64 * 8e-9 / start.elapsed().as_secs_f64()
}
