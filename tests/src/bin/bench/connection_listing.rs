//! Listing 100,000 connections with `usnetctl connections` and with `ss -tinp`, and what that does to
//! the round trips of one more.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::time::Instant;

use usnet_tests::rig::{SERVER, Testbed};

use crate::Parameters;
use crate::links::{Server, Side};
use crate::loads::round_trips;
use crate::many_connections::{COUNT, KERNEL_PROCESSES, leave_open};
use crate::statistics::row;

pub(crate) const NAME: &str = "100,000 listed";

/// Runs the listing to its end, and returns how many milliseconds that took.
fn list(bed: &Testbed, side: Side) -> f64 {
    let mut command = match side {
        Side::Kernel => Command::new("ss"),
        _ => bed.command("usnetctl", "connections"),
    };
    command
        .args((side == Side::Kernel).then_some("-tinp"))
        .stdout(Stdio::piped());
    bed.server.inside(|| {
        let (start, mut child) = (Instant::now(), command.spawn().unwrap());
        let lines = BufReader::new(child.stdout.take().unwrap())
            .lines()
            .map(Result::unwrap);
        let count = lines
            .filter(|it| it.contains("ESTAB") || it.contains("established"))
            .count();
        assert!(
            child.wait().unwrap().success() && count >= COUNT as usize,
            "{count} are listed"
        );
        start.elapsed().as_secs_f64() * 1e3
    })
}

/// Each run's time to list, and its median and 99th-percentile round trip during listings, as multiples
/// of those without.
fn measure(parameters: &Parameters, side: Side) -> Vec<[f64; 3]> {
    let bed = Testbed::new(parameters.setup);
    for host in [10, 11] {
        bed.client
            .run(&format!("ip address add 198.51.100.{host}/24 dev wire"));
    }
    let processes = if side == Side::Kernel {
        KERNEL_PROCESSES
    } else {
        1
    };
    let at = |index: u32| SocketAddr::new(SERVER[0], 80 + (index % u32::from(processes)) as u16);
    let _server = Server::start(&bed, side, (0..processes.into()).map(at));
    bed.client
        .inside(|| (0..COUNT).try_for_each(|index| leave_open(index, at(index))))
        .unwrap();

    let latency = || round_trips(&bed.client, at(0), parameters.time).latency;
    let run = |_| {
        let (time, alone) = (list(&bed, side), latency());
        let meanwhile = std::thread::scope(|scope| {
            let measuring = scope.spawn(latency);
            while !measuring.is_finished() {
                list(&bed, side);
            }
            measuring.join().unwrap()
        });
        [time, meanwhile[0] / alone[0], meanwhile[1] / alone[1]]
    };
    (0..parameters.runs).map(run).collect()
}

pub(crate) fn run(parameters: &Parameters) {
    let sides = Side::BOTH.map(|side| measure(parameters, side));
    let rows = [
        ("time, beside `ss -tinp`", "ms"),
        ("median round trip meanwhile", "times that without"),
        ("99th percentile meanwhile", "times that without"),
    ];
    for (index, (name, unit)) in rows.into_iter().enumerate() {
        let values = sides
            .each_ref()
            .map(|runs| runs.iter().map(|run| run[index]).collect());
        row(&format!("{NAME}: {name}"), unit, values);
    }
}
