//! Memory under many large responses, and 100,000 peers that close at once.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use usnet_tests::rig::{Setup, Testbed};

use crate::links::{Server, Side};
use crate::loads::wrk;
use crate::many_connections::{COUNT, KERNEL_PROCESSES, at};
use crate::statistics::row;

pub(crate) const PAGES: &str = "wrk -c2000, 200 KB page";
pub(crate) const CLOSING: &str = "100,000 close at once";

/// What the server's kernel has queued on its TCP sockets.
fn socket_memory(bed: &Testbed) -> usize {
    let listing = bed.server.run("ss --tcp --memory --numeric");
    let fields = listing.split([',', '(', ')']);
    fields
        .filter_map(|it| it.strip_prefix(['r', 'w'])?.parse::<usize>().ok())
        .sum()
}

pub(crate) fn pages(setup: Setup, runs: u64, time: Duration) {
    let run = |side| {
        let bed = Testbed::new(setup);
        let server = Server::run(&bed, side, "axum", [at(80)]);
        thread::scope(|scope| {
            let load = scope.spawn(|| {
                wrk(
                    &bed.client,
                    &format!("http://{}/page", at(80)),
                    2000,
                    3 * time,
                )
            });
            let mut peak = 0;
            while !load.is_finished() {
                thread::sleep(Duration::from_millis(250));
                peak = peak.max(server.memory() + socket_memory(&bed));
            }
            load.join().unwrap().expect_no_failures();
            peak as f64 / 1e6
        })
    };
    let peaks = Side::BOTH.map(|side| Vec::from_iter((0..runs).map(|_| run(side))));
    row(&format!("{PAGES}: peak memory"), "MB", peaks);
}

pub(crate) fn closing(setup: Setup, runs: u64) {
    let run = |side| {
        let bed = Testbed::new(setup);
        let listeners = if side == Side::Kernel {
            KERNEL_PROCESSES
        } else {
            1
        };
        let server = Server::run(
            &bed,
            side,
            "hold",
            (0..listeners).map(|_| "[::]:80".parse().unwrap()),
        );
        let peers = Vec::from_iter((0..usize::from(KERNEL_PROCESSES)).map(|number| {
            // To a single address, the client's kernel would be slow to find a free port.
            let to = SocketAddr::from(([198, 51, 100, 100 + number as u8], 80));
            bed.server
                .run(&format!("ip address add {}/24 dev wire", to.ip()));
            let line = format!("dial {to} {}", COUNT / u32::from(KERNEL_PROCESSES));
            let mut peer = bed.client.spawn(&mut bed.command("service_kernel", &line));
            peer.wait_for_text("connected");
            peer
        }));
        let (mut other, start) = (bed.client.connect(at(80)).unwrap(), Instant::now());
        let mut longest = Duration::ZERO;
        thread::scope(|scope| {
            peers
                .into_iter()
                .for_each(|peer| drop(scope.spawn(|| drop(peer))));
            while start.elapsed() < Duration::from_secs(15) {
                let sent = Instant::now();
                other
                    .write_all(b"x")
                    .and_then(|()| other.read_exact(&mut [0]))
                    .unwrap();
                longest = longest.max(sent.elapsed());
                thread::sleep(Duration::from_millis(5));
            }
        });
        [longest.as_secs_f64() * 1e3, server.memory() as f64 / 1e6]
    };
    let sides = Side::BOTH.map(|side| Vec::from_iter((0..runs).map(|_| run(side))));
    let figures = [
        ("longest round trip of another", "ms"),
        ("memory 15 s later", "MB"),
    ];
    for (index, (name, unit)) in figures.into_iter().enumerate() {
        row(
            &format!("{CLOSING}: {name}"),
            unit,
            sides
                .each_ref()
                .map(|runs| Vec::from_iter(runs.iter().map(|it| it[index]))),
        );
    }
}
