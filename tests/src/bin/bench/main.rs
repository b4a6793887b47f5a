//! The benchmark behind `scripts/bench`.

#![forbid(unsafe_code)]

mod crowds;
mod firewall;
mod links;
mod loads;
mod operations;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use clap::Parser;
use usnet_tests::in_memory::{BURST, InMemory};
use usnet_tests::rig::{SERVER, Setup};

use links::{Server, Side};
use loads::{LOADS, Load, median};

/// Runs one server on the kernel's sockets and on usnet, in turn, over the same veth pair.
#[derive(Parser)]
#[command(name = "scripts/bench")]
struct Options {
    /// usnetd's backend
    #[arg(long, default_value = "packet", value_parser = ["packet", "xdp", "macvtap", "netmap"])]
    backend: String,
    /// The channel that the service asks for [default: a pipe on netmap, and otherwise a ring]
    #[arg(long, value_parser = ["ring", "pipe", "socket"])]
    channel: Option<String>,
    /// Runs of each side, of which the median is shown
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u64).range(1..=100))]
    runs: u64,
    /// The length of each run
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..=60))]
    seconds: u64,
    /// Run only the rows whose name contains this; `soak` runs ten minutes of churn instead
    #[arg(default_value = "")]
    only: String,
}

fn main() {
    let options = Options::parse();
    let Options {
        backend,
        channel,
        runs,
        seconds,
        only,
    } = &options;
    let setup = Setup {
        backend: backend.clone().leak(),
        channel: channel.clone().unwrap_or_default().leak(),
        ..Setup::PACKET
    };
    if only == operations::SOAK {
        return operations::soak(setup);
    }
    let channel = setup.expected_channel();
    println!(
        "Backend {backend}, channel {channel}; medians of {runs} runs of {seconds} s, with the lowest and highest.\n"
    );
    println!("| Load | Unit | Kernel | usnet | usnet / kernel |\n|---|---|---|---|---|");
    let time = Duration::from_secs(*seconds);
    for load @ Load(name, unit, ..) in LOADS.iter().filter(|load| load.0.contains(only)) {
        row(name, unit, compare(load, setup, *runs, time));
    }
    if crowds::OPEN.contains(only) {
        crowds::open(setup, *runs, time);
    }
    if crowds::HALF_OPEN.contains(only) {
        crowds::half_open(setup);
    }
    if firewall::FLOODED.contains(only) {
        for bytes in [22, 64_000] {
            firewall::flooded(setup, *runs, time, bytes);
        }
    }
    if firewall::FLOWS.contains(only) {
        firewall::flows();
    }
    if operations::LISTING.contains(only) {
        operations::listing(setup);
    }
    if operations::RESTARTS.contains(only) {
        operations::restarts(setup);
    }
    let name = "switch alone, in memory";
    if name.contains(only) {
        let rates = (0..*runs).map(|_| switch_alone(time)).collect();
        println!("| {name} | Mpps | | {} | |", summary(rates));
    }
}

fn row(name: &str, unit: &str, [kernel, usnet]: [Vec<f64>; 2]) {
    let ratio = median(usnet.clone()) / median(kernel.clone());
    println!(
        "| {name} | {unit} | {} | {} | {ratio:.2} |",
        summary(kernel),
        summary(usnet)
    );
}

fn summary(values: Vec<f64>) -> String {
    if let [only] = values[..] {
        return format!("{only:.2}");
    }
    let extreme = |pick: fn(f64, f64) -> f64| values.iter().copied().reduce(pick).unwrap();
    format!(
        "{:.1} ({:.1} to {:.1})",
        median(values.clone()),
        extreme(f64::min),
        extreme(f64::max)
    )
}

fn compare(
    &Load(_, _, link, load): &Load,
    setup: Setup,
    runs: u64,
    time: Duration,
) -> [Vec<f64>; 2] {
    let (bed, _others) = link.build(setup);
    let mut results = [Vec::new(), Vec::new()];
    // Each run has a port of its own, so that none meets what another left in TIME-WAIT.
    let mut addresses = (8000..).map(|port| SocketAddr::new(SERVER[0], port));
    for _ in 0..runs {
        for (side, results) in Side::BOTH.into_iter().zip(&mut results) {
            let address = addresses.next().unwrap();
            let _server = Server::start(&bed, side, [address]);
            results.push(load(&bed.client, address, time));
        }
    }
    results
}

/// Ring to verdict to ring, on one core. Filling and emptying the rings is not timed.
fn switch_alone(time: Duration) -> f64 {
    let (mut switch, start) = (InMemory::default(), Instant::now());
    let (mut frames, mut busy) = (0, Duration::ZERO);
    while start.elapsed() < time {
        switch.offer();
        let before = Instant::now();
        switch.forward();
        busy += before.elapsed();
        assert_eq!(switch.collect(), BURST);
        frames += BURST;
    }
    frames as f64 / busy.as_secs_f64() / 1e6
}
