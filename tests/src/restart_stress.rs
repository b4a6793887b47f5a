//! Restarts the daemon repeatedly with `--on-crash closed`, under loads that detect any failure.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::pattern::check_blocks;
use crate::port_scan::PortScan;
use crate::rig::{CLIENT, Process, SERVER, Setup, Testbed, parse_wrk_report, wait_until};

const FLAGS: &str = "--on-crash closed --allow-kernel tcp:22";
/// Each load must make this many steps between two restarts, to show that it has recovered.
const STEPS: u64 = 20;

/// The totals of a run.
#[derive(Debug)]
pub struct Totals {
    /// Requests that wrk completed.
    pub requests: u64,
    /// Bytes checked in the bulk transfer.
    pub bytes: usize,
    /// Attempts to reach a closed kernel port.
    pub scan_attempts: u64,
    /// The longest stall of each load: an echo from a service, an echo into the kernel, an echo out
    /// of the kernel, and the bulk transfer.
    pub pauses: [Duration; 4],
}

/// Counts a load's steps, and times the longest.
#[derive(Default)]
struct Progress {
    steps: AtomicU64,
    longest: AtomicU64,
}

impl Progress {
    fn record_step(&self, since: Instant) {
        self.longest
            .fetch_max(since.elapsed().as_micros() as u64, Relaxed);
        self.steps.fetch_add(1, Relaxed);
    }
}

/// Tells the loads to stop, even if the test panics.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

fn echo_loop(mut stream: TcpStream, progress: &Progress, stop: &AtomicBool) {
    stream.write_all(b"E").unwrap();
    for number in (0_u64..).take_while(|_| !stop.load(Relaxed)) {
        let (start, mut echo) = (Instant::now(), [0; 8]);
        stream.write_all(&number.to_be_bytes()).unwrap();
        stream.read_exact(&mut echo).unwrap();
        assert_eq!(u64::from_be_bytes(echo), number);
        progress.record_step(start);
        thread::sleep(Duration::from_millis(1));
    }
}

/// Rotates through a clean restart and SIGKILL for the supervisor, the forwarder, or both.
fn restart(bed: &Testbed, daemon: &mut Process, number: usize) {
    let forwarder = bed.control().status().unwrap().forwarder;
    let kill_forwarder = || kill(Pid::from_raw(forwarder as i32), Signal::SIGKILL).unwrap();
    match number % 4 {
        0 => assert!(daemon.stop(Signal::SIGUSR2).success()),
        1 => drop(daemon.stop(Signal::SIGKILL)),
        2 => {
            kill_forwarder();
            let is_new = || {
                bed.control()
                    .status()
                    .is_ok_and(|now| now.forwarder != forwarder)
            };
            return wait_until("another forwarder", is_new);
        }
        _ => {
            daemon.signal(Signal::SIGSTOP);
            kill_forwarder();
            daemon.stop(Signal::SIGKILL);
        }
    }
    *daemon = bed.daemon_with(FLAGS);
}

/// Restarts the daemon `restarts` times. Panics if a request fails, a byte is wrong, or the port
/// scan reaches the kernel.
pub fn run(setup: Setup, restarts: usize) -> Totals {
    let bed = Testbed::new(setup);
    let (mut daemon, _service) = (bed.daemon_with(FLAGS), bed.service("serve [::]:80"));
    let _kernels = [&bed.server, &bed.client].map(|host| bed.kernel_service(host, "[::]:22"));
    let to = |address, port| SocketAddr::new(address, port);
    let echo_streams = [
        bed.client.connect(to(SERVER[1], 80)),
        bed.client.connect(to(SERVER[0], 22)),
        bed.server.connect(to(CLIENT[0], 22)),
    ];
    let mut bulk = bed.client.connect(to(SERVER[0], 80)).unwrap();
    bulk.write_all(b"P").unwrap();
    let wrk = format!("wrk -t1 -c16 -d20m --timeout 100s http://{}/", SERVER[0]);
    let (mut wrk, scan) = (bed.client.start(&wrk), PortScan::start(&bed));
    let (loads, stop) = (
        [(); 4].map(|()| Progress::default()),
        &AtomicBool::new(false),
    );

    let bytes = thread::scope(|scope| {
        let stop_loads = StopOnDrop(stop);
        for (stream, progress) in echo_streams.into_iter().zip(&loads) {
            scope.spawn(move || echo_loop(stream.unwrap(), progress, stop));
        }
        let transfer = scope.spawn(|| {
            let mut last = Instant::now();
            check_blocks(&bulk, |_| {
                loads[3].record_step(std::mem::replace(&mut last, Instant::now()));
                !stop.load(Relaxed)
            })
            .expect("the bulk transfer")
        });
        let recover = || {
            for progress in &loads {
                let goal = progress.steps.load(Relaxed) + STEPS;
                wait_until("each load to move", || progress.steps.load(Relaxed) >= goal);
            }
        };
        for number in 0..restarts {
            recover();
            restart(&bed, &mut daemon, number);
        }
        recover();
        drop(stop_loads);
        transfer.join().unwrap()
    });

    wrk.signal(Signal::SIGINT);
    let report = wrk.success();
    let (requests, has_failed) = parse_wrk_report(&report);
    assert!(!has_failed, "{report}");
    let (scan_attempts, seen) = scan.finish();
    assert_eq!(seen, 0, "scan attempts that reached the kernel");
    Totals {
        requests,
        bytes,
        scan_attempts,
        pauses: loads.map(|progress| Duration::from_micros(progress.longest.into_inner())),
    }
}
