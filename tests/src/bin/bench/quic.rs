//! quinn's server on the kernel's UDP and on the library's, with quinn on the kernel as its client.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use quinn::Connection;
use tokio::task::JoinSet;
use usnet_sockets::Stack;
use usnet_tests::quic::{self, Identity};
use usnet_tests::rig::{CLIENT, SERVER, Testbed};

use crate::Parameters;
use crate::statistics::row;

pub(crate) const QUIC: &str = "quic";

/// The bytes of one bulk request. Two are in flight, so that the link is never idle between them.
const BULK: usize = 4 << 20;

struct Load {
    name: &'static str,
    streams: usize,
    /// The bytes of each request and of its answer.
    bytes: (usize, usize),
    /// The unit's name, and what one request a second is in that unit.
    unit: (&'static str, f64),
}

const fn bulk(name: &'static str, bytes: (usize, usize)) -> Load {
    let unit = ("Gbit/s", BULK as f64 / 1.25e8);
    Load {
        name,
        streams: 2,
        bytes,
        unit,
    }
}

const fn small(name: &'static str, streams: usize) -> Load {
    let unit = ("k requests/s", 1e-3);
    Load {
        name,
        streams,
        bytes: (64, 64),
        unit,
    }
}

const LOADS: [Load; 4] = [
    bulk("stream out", (0, BULK)),
    bulk("stream in", (BULK, 0)),
    small("small requests, 64 at once", 64),
    small("small requests, one at a time", 1),
];

/// Prints each load twice. With offloads, the kernel's batches cross the veth pair whole, which no
/// real wire allows.
pub(crate) fn run(parameters: &Parameters) {
    for (link, has_offloads) in [("offloads", true), ("no offloads", false)] {
        let bed = Testbed::new(parameters.setup);
        if !has_offloads {
            for host in [&bed.server, &bed.client] {
                host.run("ethtool -K wire tx-udp-segmentation off gso off gro off");
            }
        }
        let identity = Identity::new(&bed);
        let mut rates = LOADS.map(|_| [Vec::new(), Vec::new()]);
        for _ in 0..parameters.runs {
            for (side, is_usnet) in [false, true].into_iter().enumerate() {
                let daemon = is_usnet.then(|| bed.daemon());
                let run = measure(parameters, &bed, &identity, is_usnet);
                // A killed daemon would leave the kernel shielded for its next run.
                daemon.map(|mut it| it.stop(Signal::SIGTERM));
                (rates.iter_mut().zip(run)).for_each(|(rates, rate)| rates[side].push(rate));
            }
        }
        for (load, rates) in LOADS.iter().zip(rates) {
            row(
                &format!("{QUIC}, {}, {link}", load.name),
                load.unit.0,
                rates,
            );
        }
    }
}

/// One run of each load. The server and the client have a thread each.
fn measure(
    parameters: &Parameters,
    bed: &Testbed,
    identity: &Identity,
    is_usnet: bool,
) -> [f64; 4] {
    let devices = format!("usnetd,channel={}", parameters.setup.expected_channel());
    let builder = || {
        Stack::builder()
            .control_socket(bed.socket())
            .devices(&devices)
    };
    let stack = is_usnet.then(|| bed.server.inside(|| builder().build().unwrap()));
    let (serving, asking) = (quic::runtime(), quic::runtime());
    let any_port = |address| SocketAddr::new(address, 0);
    let server = serving
        .block_on(async { identity.endpoint(&bed.server, stack.as_ref(), any_port(SERVER[0])) });
    let client =
        asking.block_on(async { identity.endpoint(&bed.client, None, any_port(CLIENT[0])) });
    LOADS.map(|load| {
        let connection = asking.block_on(async {
            let address = server.local_addr().unwrap();
            quic::connect(&client, (&server, serving.handle()), address).await
        });
        asking.block_on(requests_a_second(&connection[0], &load, parameters.time)) * load.unit.1
    })
}

async fn requests_a_second(connection: &Connection, load: &Load, time: Duration) -> f64 {
    let (start, (up, down)) = (Instant::now(), load.bytes);
    let streams = (0..load.streams).map(|_| {
        let connection = connection.clone();
        async move {
            let mut count = 0.0;
            while start.elapsed() < time {
                quic::request(&connection, up, down).await;
                count += 1.0;
            }
            count
        }
    });
    let total: f64 = JoinSet::from_iter(streams).join_all().await.iter().sum();
    total / start.elapsed().as_secs_f64()
}
