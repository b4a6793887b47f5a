//! Operating the daemon under load: restarts, a long listing, and a soak test.

use std::io::{Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use usnet_tests::pattern::check_echo;
use usnet_tests::restart_stress;
use usnet_tests::rig::{CLIENT, SERVER, Setup, Testbed, memory_of, wait_until};

pub(crate) const RESTARTS: &str = "50 restarts";
pub(crate) const LISTING: &str = "listing a million flows";
pub(crate) const SOAK: &str = "soak";

const SOAK_MINUTES: u64 = 10;

pub(crate) fn restarts(setup: Setup) {
    let outcome = restart_stress::run(setup, 50);
    let loads = [
        "a service's echo",
        "an echo into the kernel",
        "an echo out of the kernel",
        "bulk",
    ];
    for (load, pause) in loads.into_iter().zip(outcome.pauses) {
        println!(
            "| {RESTARTS}: longest pause of {load} | ms | | {} | |",
            pause.as_millis()
        );
    }
    let restart_stress::Totals {
        requests,
        bytes,
        scan_attempts,
        ..
    } = outcome;
    println!(
        "| {RESTARTS}: requests, MB checked, probes; none failed | | | {requests}, {}, {scan_attempts} | |",
        bytes / 1_000_000
    );
}

/// Creates a million kernel flows, then lists them while measuring a service's round trips.
pub(crate) fn listing(setup: Setup) {
    const FLOWS: usize = 1_000_000;
    let (bed, address) = (Testbed::new(setup), SocketAddr::new(SERVER[0], 80));
    bed.server
        .run(&format!("ip route add 203.0.113.0/24 via {}", CLIENT[0]));
    let (_daemon, _service) = (bed.daemon(), bed.service("serve [::]:80"));
    let (socket, mut control) = (bed.server.udp(SocketAddr::new(SERVER[0], 7)), bed.control());
    let mut stream = bed.client.connect(address).unwrap();
    stream.write_all(b"E").unwrap();
    bed.server.run(&format!("ping -c1 {}", CLIENT[0]));
    for number in 0..FLOWS {
        let peer = IpAddr::from([203, 0, 113, 1 + (number % 250) as u8]);
        socket
            .send_to(b"", (peer, 1 + (number / 250) as u16))
            .unwrap();
        while number % 250 == 0 && control.status().unwrap().flows < number {}
    }
    let mut round_trips = |keep_going: &mut dyn FnMut() -> bool| {
        let mut times = Vec::new();
        while keep_going() {
            let start = Instant::now();
            stream
                .write_all(b"?")
                .and_then(|()| stream.read_exact(&mut [0]))
                .unwrap();
            times.push(start.elapsed());
        }
        times.sort();
        [times.len() * 99 / 100, times.len() - 1].map(|index| times[index].as_micros())
    };
    let start = Instant::now();
    let mut lister = bed.shell("usnetctl flows | wc -l");
    let [p99, longest] = round_trips(&mut || lister.is_running());
    let (time, lines) = (start.elapsed(), lister.success());
    assert!(lines.trim().parse::<usize>().unwrap() > FLOWS, "{lines}");
    let [idle_p99, idle_longest] = round_trips(&mut || start.elapsed() < 2 * time);
    println!("| {LISTING} | s | | {:.1} | |", time.as_secs_f64());
    println!("| {LISTING}: p99 and longest round trip meanwhile | µs | | {p99}, {longest} | |");
    println!("| {LISTING}: the same afterwards | µs | | {idle_p99}, {idle_longest} | |");
}

/// Endpoints, connections, rules and captures come and go. Fails if a process gains an fd or a
/// megabyte after the third minute, by when flows expire as fast as they are created.
pub(crate) fn soak(setup: Setup) {
    let bed = Testbed::new(setup);
    let (_daemon, steady) = (bed.daemon(), bed.service("serve [::]:80"));
    let _peer = bed.kernel_service(&bed.client, "[::]:80");
    let status = bed.control().status().unwrap();
    let processes = [status.supervisor, status.forwarder, steady.id()];
    let descriptors = |id| std::fs::read_dir(format!("/proc/{id}/fd")).unwrap().count();
    let (start, mut rounds, mut samples) = (Instant::now(), 0, Vec::new());
    println!(
        "| Minute | Rounds | Supervisor: KiB, descriptors | Forwarder | Service |\n|---|---|---|---|---|"
    );
    for minute in 1..=SOAK_MINUTES {
        while start.elapsed() < Duration::from_secs(60 * minute) {
            churn(&bed, rounds);
            rounds += 1;
        }
        wait_until("the endpoints to go", || bed.status().endpoints == 1);
        // Take the minimum, because the daemon opens a few fds briefly for its own work.
        let steady_count = |id| (0..200).map(|_| descriptors(id)).min().unwrap();
        let sample = processes.map(|id| (memory_of(id) / 1024, steady_count(id)));
        let cells = sample.map(|(memory, descriptors)| format!("{memory}, {descriptors}"));
        println!("| {minute} | {rounds} | {} |", cells.join(" | "));
        samples.push(sample);
    }
    for (first, last) in samples[2].iter().zip(samples.last().unwrap()) {
        assert!(
            last.0 < first.0 + 1024 && last.1 <= first.1,
            "{first:?} has grown to {last:?}"
        );
    }
    assert_eq!(bed.control().status().unwrap().crashes, 0);
}

fn churn(bed: &Testbed, round: usize) {
    let (port, version) = (8000 + (round % 1000) as u16, round % 2);
    let mut service = bed.service(&format!("serve [::]:{port}"));
    let ports = [port, 80].into_iter().cycle().take(20);
    let streams = ports.map(|port| bed.client.connect(SocketAddr::new(SERVER[version], port)));
    let outgoing = bed.server.connect(SocketAddr::new(CLIENT[version], 80));
    for stream in Vec::from_iter(streams.chain([outgoing])) {
        let mut stream = stream.unwrap();
        stream.write_all(b"E").unwrap();
        check_echo(&stream, 20_000, |stream| {
            stream.shutdown(Shutdown::Write).unwrap()
        });
    }
    let peer = SocketAddr::new(CLIENT[version], 80);
    bed.start("service_usnet", &format!("echo {peer} 20000 5 1"))
        .success();
    let commands = "usnetctl allow udp:9; usnetctl revoke udp:9; usnetctl reload; usnetctl metrics
        timeout --preserve-status 0.05 usnetctl capture || true";
    round
        .is_multiple_of(10)
        .then(|| bed.shell(commands).success());
    service.stop([Signal::SIGTERM, Signal::SIGKILL][round / 2 % 2]);
}
