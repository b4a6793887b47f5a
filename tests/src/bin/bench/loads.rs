//! What the client does to the server, each for a bounded time.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::time::{Duration, Instant};

use usnet_tests::pattern::{ROUND, check_rounds};
use usnet_tests::rig::{Host, number_after};

use crate::links::{Link, RIVAL};

/// One row of the benchmark: its name and unit, its link, and the load that gives its figure.
pub(crate) struct Load(
    pub(crate) &'static str,
    pub(crate) &'static str,
    pub(crate) Link,
    pub(crate) fn(&Host, SocketAddr, Duration) -> f64,
);

pub(crate) const LOADS: [Load; 12] = [
    Load(
        "keep-alive, wrk -c64",
        "k requests/s",
        Link::Plain,
        keep_alive,
    ),
    Load("short, ab -c32", "k requests/s", Link::Plain, short),
    Load("round trip, one connection", "µs", Link::Plain, round_trip),
    Load(
        "bulk out, offloads off",
        "Gbit/s",
        Link::NoOffloads,
        bulk_out,
    ),
    Load("bulk in, offloads off", "Gbit/s", Link::NoOffloads, bulk_in),
    Load("bulk out", "Gbit/s", Link::Plain, bulk_out),
    Load("bulk in", "Gbit/s", Link::Plain, bulk_in),
    Load(
        "1% loss out, CUBIC",
        "Mbit/s",
        Link::Lossy("cubic"),
        checked_out,
    ),
    Load(
        "1% loss in, CUBIC",
        "Mbit/s",
        Link::Lossy("cubic"),
        checked_in,
    ),
    Load(
        "1% loss out, BBR",
        "Mbit/s",
        Link::Lossy("bbr"),
        checked_out,
    ),
    Load("1% loss in, BBR", "Mbit/s", Link::Lossy("bbr"), checked_in),
    Load("share of 100 Mbit/s beside Linux", "%", Link::Shared, share),
];

pub(crate) fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

pub(crate) fn keep_alive(client: &Host, server: SocketAddr, time: Duration) -> f64 {
    let report = client.run(&format!(
        "wrk -t1 -c64 -d{}s http://{server}/",
        time.as_secs()
    ));
    assert!(
        !report.contains("Socket errors") && !report.contains("Non-2xx"),
        "{report}"
    );
    number_after::<f64>("Requests/sec:", &report) / 1e3
}

fn short(client: &Host, server: SocketAddr, time: Duration) -> f64 {
    let report = client.run(&format!(
        "ab -q -c32 -t{} -n2000000 http://{server}/",
        time.as_secs()
    ));
    assert!(
        number_after::<f64>("Failed requests:", &report) == 0.0,
        "{report}"
    );
    number_after::<f64>("Requests per second:", &report) / 1e3
}

pub(crate) fn round_trip(client: &Host, server: SocketAddr, time: Duration) -> f64 {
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

fn checked_out(client: &Host, server: SocketAddr, time: Duration) -> f64 {
    let mut stream = client.connect(server).unwrap();
    stream.write_all(b"P").unwrap();
    let start = Instant::now();
    let bytes = check_rounds(&stream, |_| start.elapsed() < time).unwrap();
    gigabits(bytes, start) * 1e3
}

fn checked_in(client: &Host, server: SocketAddr, time: Duration) -> f64 {
    let mut stream = client.connect(server).unwrap();
    stream.write_all(b"C").unwrap();
    let (start, mut bytes, mut checked) = (Instant::now(), 0, String::new());
    while start.elapsed() < time {
        stream.write_all(&ROUND).unwrap();
        bytes += ROUND.len();
    }
    stream.shutdown(Shutdown::Write).unwrap();
    stream.read_to_string(&mut checked).unwrap();
    assert_eq!(checked, bytes.to_string());
    gigabits(bytes, start) * 1e3
}

fn share(client: &Host, server: SocketAddr, time: Duration) -> f64 {
    std::thread::scope(|scope| {
        let rival = scope.spawn(|| checked_out(client, RIVAL.parse().unwrap(), 3 * time));
        let ours = checked_out(client, server, 3 * time);
        100.0 * ours / (ours + rival.join().unwrap())
    })
}

fn gigabits(bytes: usize, start: Instant) -> f64 {
    bytes as f64 * 8e-9 / start.elapsed().as_secs_f64()
}
