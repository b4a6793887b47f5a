//! The benchmark behind `scripts/bench`.

#![forbid(unsafe_code)]

mod background;
mod bursts;
mod chart;
mod comparison;
mod connection_listing;
mod cores;
mod delay_line;
mod host_firewall;
mod links;
mod loads;
mod many_connections;
mod micro;
mod operations;
mod overload;
mod quic;
mod relay;
mod responder;
mod services;
mod statistics;
mod switch_limits;
mod tables;
mod virtio;

use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use usnet_tests::rig::Setup;

use crate::cores::Cores;
use crate::links::Server;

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
    /// The veth pair's queues, the switch's workers and the service's shards
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=8))]
    workers: u8,
    /// Runs of each side, of which the median is shown
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u64).range(1..=100))]
    runs: u64,
    /// The length of each run
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u64).range(1..=60))]
    seconds: u64,
    /// Leave pasta out
    #[arg(long)]
    no_pasta: bool,
    /// Draw the ratios and their targets in this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Run only the rows whose name contains one of these, after `own: `, `shared: ` or `breadth: ` in the first three tables; `soak` runs ten minutes of churn instead
    only: Vec<String>,
}

/// The parameters of every benchmark row.
struct Parameters {
    setup: Setup,
    runs: u64,
    time: Duration,
    only: Vec<String>,
}

impl Parameters {
    fn wants(&self, row: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|part| row.contains(part))
    }
}

fn main() {
    let options = Options::parse();
    let workers = options.workers.into();
    let parameters = Parameters {
        setup: Setup {
            backend: options.backend.leak(),
            channel: options.channel.unwrap_or_default().leak(),
            queues: workers,
            threads: (workers, workers),
            ..Setup::PACKET
        },
        runs: options.runs,
        time: Duration::from_secs(options.seconds),
        only: options.only,
    };
    let Parameters {
        setup, runs, time, ..
    } = parameters;
    if parameters.only == [operations::SOAK] {
        return operations::soak(setup);
    }
    let (backend, channel) = (setup.backend, setup.expected_channel());
    println!(
        "Backend {backend}, channel {channel}, workers {workers}; medians of {runs} runs of {time:?}, with the lowest and highest.\n"
    );
    let bars = tables::main_table(&parameters, Cores::OneEach, false);
    tables::main_table(
        &parameters,
        Cores::Shared,
        !options.no_pasta && Server::has_pasta(setup),
    );
    tables::breadth(&parameters);
    if let Some(path) = options.chart {
        std::fs::write(path, chart::draw(&bars)).unwrap();
    }
    relay::rates_beside_haproxy(&parameters);
    println!("\n| The switch alone | Unit | usnet | Target |\n|---|---|---|---|");
    micro::run(&parameters);
    overload::run(&parameters);
    println!("\n| Load | Unit | Kernel | usnet | usnet / kernel |\n|---|---|---|---|---|");
    tables::paths(&parameters);
    let others: [(&str, &dyn Fn()); _] = [
        (quic::QUIC, &|| quic::run(&parameters)),
        (host_firewall::SHORT, &|| host_firewall::short(&parameters)),
        (host_firewall::FLOODED, &|| {
            host_firewall::flooded(&parameters)
        }),
        (many_connections::OPEN, &|| {
            many_connections::open(setup, runs, time)
        }),
        (many_connections::HALF_OPEN, &|| {
            many_connections::half_open(setup)
        }),
        (bursts::PAGES, &|| bursts::pages(setup, runs, time)),
        (bursts::CLOSING, &|| bursts::closing(setup, runs)),
        (relay::IDLE, &|| relay::idle(setup)),
        (connection_listing::NAME, &|| {
            connection_listing::run(&parameters)
        }),
        (switch_limits::FLOODED, &|| {
            for bytes in [22, 64_000] {
                switch_limits::flooded(setup, runs, time, bytes);
            }
        }),
        (switch_limits::FLOWS, &switch_limits::flows),
        (operations::LISTING, &|| operations::listing(setup)),
        (operations::RESTARTS, &|| operations::restarts(setup)),
    ];
    others
        .iter()
        .filter(|(name, _)| parameters.wants(name))
        .for_each(|(_, run)| run());
    (services::ROWS.iter())
        .filter(|(name, _)| parameters.wants(name))
        .for_each(|(_, run)| run(&parameters));
}
