//! The loads that the client generates, each for a bounded time.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use usnet_tests::pattern::{BLOCK, check_blocks};
use usnet_tests::rig::{CLIENT, Host, number_after, parse_wrk_report};

use crate::links::COMPETITOR;
use crate::statistics::percentile;

/// A stream is read and written in pieces of this size, and its latency is the time for one.
const PIECE: usize = 128 * 1024;

pub(crate) type Load = fn(&Host, SocketAddr, Duration) -> Measurement;

/// The result of one load.
pub(crate) struct Measurement {
    /// Requests, or bytes.
    pub(crate) work: f64,
    pub(crate) seconds: f64,
    /// The median and the 99th percentile, in microseconds.
    pub(crate) latency: [f64; 2],
    /// The client's report, if a request failed.
    failure: Option<String>,
}

impl Measurement {
    /// Ends the benchmark if a request failed.
    pub(crate) fn expect_no_failures(self) -> Self {
        if let Some(report) = self.failure {
            panic!("{report}");
        }
        self
    }
}

pub(crate) fn keep_alive<const CONNECTIONS: u32>(
    client: &Host,
    server: SocketAddr,
    time: Duration,
) -> Measurement {
    wrk(client, &format!("http://{server}/"), CONNECTIONS, time)
}

pub(crate) fn pages(client: &Host, server: SocketAddr, time: Duration) -> Measurement {
    wrk(client, &format!("http://{server}/page"), 64, time)
}

pub(crate) fn secure(client: &Host, server: SocketAddr, time: Duration) -> Measurement {
    wrk(client, &format!("https://{server}/"), 64, time)
}

pub(crate) fn wrk(client: &Host, url: &str, connections: u32, time: Duration) -> Measurement {
    let (seconds, limit) = (time.as_secs(), 64 + 2 * connections);
    let report = client.run(&format!(
        "prlimit --nofile={limit} wrk --latency -t1 -c{connections} -d{seconds}s --timeout 10s {url}"
    ));
    let (requests, has_failed) = parse_wrk_report(&report);
    let latency = [" 50%", " 99%"].map(|label| {
        let text: String = number_after(label, report.split_once("Distribution").unwrap().1);
        let units = [("us", 1.0), ("ms", 1e3), ("s", 1e6)].into_iter();
        let mut read = units
            .filter_map(|(unit, size)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * size));
        read.next().unwrap()
    });
    let work = requests as f64;
    Measurement {
        work,
        seconds: work / number_after::<f64>("Requests/sec:", &report),
        latency,
        failure: has_failed.then_some(report),
    }
}

pub(crate) fn short(client: &Host, server: SocketAddr, time: Duration) -> Measurement {
    let (seconds, table) = (time.as_secs(), tempfile::NamedTempFile::new().unwrap());
    let path = table.path().display();
    let report = client.run(&format!(
        "ab -q -r -c32 -t{seconds} -n2000000 -e {path} http://{server}/"
    ));
    let table = std::fs::read_to_string(&table).unwrap();
    Measurement {
        work: number_after("Complete requests:", &report),
        seconds: number_after("Time taken for tests:", &report),
        latency: ["\n50,", "\n99,"].map(|label| 1e3 * number_after::<f64>(label, &table)),
        failure: (number_after::<u64>("Failed requests:", &report) > 0).then_some(report),
    }
}

/// Calls gRPC's health check on 32 connections.
pub(crate) fn grpc(client: &Host, server: SocketAddr, time: Duration) -> Measurement {
    let [body, log] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&body, [0; 5]).unwrap();
    let report = client.run(&format!(
        "h2load -c32 -D{} -d {} --log-file {} -H content-type:application/grpc http://{server}/grpc.health.v1.Health/Check",
        time.as_secs(),
        body.path().display(),
        log.path().display()
    ));
    let log = std::fs::read_to_string(log).unwrap();
    let times = Vec::from_iter(
        log.lines()
            .filter_map(|line| line.rsplit('\t').next()?.parse().ok()),
    );
    Measurement {
        work: number_after("done,", &report),
        seconds: time.as_secs_f64(),
        latency: [0.5, 0.99].map(|share| percentile(times.clone(), share)),
        failure: (number_after::<u64>("succeeded,", &report) > 0).then_some(report),
    }
}

/// Keeps 32 datagrams of 64 bytes on their way to an echo server.
pub(crate) fn datagrams(client: &Host, server: SocketAddr, time: Duration) -> Measurement {
    let (socket, mut message) = (client.udp(SocketAddr::new(CLIENT[0], 0)), [0; 64]);
    socket.connect(server).unwrap();
    (0..32).for_each(|_| _ = socket.send(&message).unwrap());
    let exchange = || {
        _ = socket
            .recv(&mut message)
            .and_then(|_| socket.send(&message))
            .unwrap()
    };
    repeat(time, 1, exchange, drop)
}

/// Has the server dial the client, and answers each connection's request.
pub(crate) fn dialled(client: &Host, server: SocketAddr, time: Duration) -> Measurement {
    let listener = TcpListener::bind((CLIENT[0], server.port())).unwrap();
    let _signal = client.connect(server).unwrap();
    let answer = || {
        let (mut stream, _) = listener.accept().unwrap();
        stream
            .read_exact(&mut [0; 18])
            .and_then(|()| stream.write_all(&[0; 100]))
            .unwrap();
    };
    repeat(time, 1, answer, drop)
}

/// Opens a connection in one of the test service's modes.
fn open(client: &Host, server: SocketAddr, mode: u8) -> TcpStream {
    let mut stream = client.connect(server).unwrap();
    stream.write_all(&[mode]).unwrap();
    stream
}

/// Repeats `step`, which does `work` units, for `time`. Then calls `end` with the total.
fn repeat(
    time: Duration,
    work: usize,
    mut step: impl FnMut(),
    end: impl FnOnce(usize),
) -> Measurement {
    let (start, mut times) = (Instant::now(), Vec::new());
    let mut last = start;
    while last - start < time {
        step();
        let before = std::mem::replace(&mut last, Instant::now());
        times.push((last - before).as_secs_f64() * 1e6);
    }
    end(work * times.len());
    Measurement {
        work: (work * times.len()) as f64,
        seconds: start.elapsed().as_secs_f64(),
        latency: [0.5, 0.99].map(|share| percentile(times.clone(), share)),
        failure: None,
    }
}

pub(crate) fn round_trips(client: &Host, server: SocketAddr, time: Duration) -> Measurement {
    let (mut stream, mut message) = (open(client, server, b'E'), [0; 64]);
    let exchange = || {
        (stream.write_all(&message))
            .and_then(|()| stream.read_exact(&mut message))
            .unwrap()
    };
    repeat(time, 1, exchange, drop)
}

pub(crate) fn stream_out(client: &Host, server: SocketAddr, time: Duration) -> Measurement {
    let (mut stream, mut buffer) = (open(client, server, b'O'), vec![0; PIECE]);
    repeat(
        time,
        PIECE,
        || stream.read_exact(&mut buffer).unwrap(),
        drop,
    )
}

/// Sends a FIN and returns the server's reply, which comes once it has read everything.
fn finish_stream(mut stream: &TcpStream) -> String {
    stream.shutdown(Shutdown::Write).unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    answer
}

pub(crate) fn stream_in(client: &Host, server: SocketAddr, time: Duration) -> Measurement {
    let (stream, buffer) = (open(client, server, b'I'), vec![0; PIECE]);
    let step = || (&stream).write_all(&buffer).unwrap();
    repeat(time, PIECE, step, |_| {
        assert_eq!(finish_stream(&stream), "")
    })
}

pub(crate) fn checked_out(client: &Host, server: SocketAddr, time: Duration) -> Measurement {
    let stream = open(client, server, b'P');
    let step = || _ = check_blocks(&stream, |read| read < BLOCK.len()).unwrap();
    repeat(time, BLOCK.len(), step, drop)
}

pub(crate) fn checked_in(client: &Host, server: SocketAddr, time: Duration) -> Measurement {
    let stream = open(client, server, b'C');
    let step = || (&stream).write_all(&BLOCK).unwrap();
    repeat(time, BLOCK.len(), step, |sent| {
        assert_eq!(finish_stream(&stream), sent.to_string())
    })
}

/// Its rate is the server's part of what it and the competitor send together, in percent.
pub(crate) fn with_competitor(client: &Host, server: SocketAddr, time: Duration) -> Measurement {
    std::thread::scope(|scope| {
        let theirs = scope.spawn(|| checked_out(client, COMPETITOR.parse().unwrap(), time));
        let ours = checked_out(client, server, time);
        let work = 100.0 * ours.work / (ours.work + theirs.join().unwrap().work);
        Measurement {
            work,
            seconds: 1.0,
            ..ours
        }
    })
}
