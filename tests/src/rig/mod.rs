//! Test hosts, the veth pairs between them, and the real programs that run on them.

mod emulated_nic;
mod host;
mod injector;
mod process;
mod programs;
mod setup;
mod testbed;

use std::str::FromStr;
use std::time::{Duration, Instant};

pub use emulated_nic::EMULATED_NICS;
pub use host::{Host, TakeoverGuard};
pub use injector::Injector;
pub use process::Process;
pub use programs::{debian_server, program};
pub use setup::Setup;
pub use testbed::{CLIENT, SECOND, SERVER, Testbed, UNASSIGNED};

/// How long any step may take before it counts as hung. A passing test never waits this long.
pub const TIMEOUT: Duration = Duration::from_secs(100);

/// An nftables match for the probes with which the switch asks the host's firewall.
pub const IS_PROBE: &str = "@th,192,64 0xfe1075736e65743f";

/// Polls until `poll` returns a value.
#[track_caller]
pub fn wait_for<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Waits until `condition` holds.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// Whether this is the guest that `scripts/test-guest` boots.
pub fn in_guest() -> bool {
    std::fs::read_to_string("/proc/cmdline").is_ok_and(|line| line.contains("usnet.guest"))
}

/// Whether the kernel has tcx, which came with Linux 6.6.
pub fn has_tcx() -> bool {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let numbers = release.split(|c: char| !c.is_ascii_digit());
    numbers.map_while(|it| it.parse::<u32>().ok()).ge([6, 6])
}

/// Whether netmap's module is loaded.
pub fn has_netmap() -> bool {
    std::fs::exists("/dev/netmap").unwrap_or(false)
}

/// The number that follows `label` in a program's report.
#[track_caller]
pub fn number_after<T: FromStr>(label: &str, report: &str) -> T {
    let word = report
        .split_once(label)
        .and_then(|(_, rest)| rest.split_whitespace().next());
    word.and_then(|word| word.parse().ok())
        .unwrap_or_else(|| panic!("no number after {label:?} in {report}"))
}

/// How many requests wrk's report counts, and whether any failed.
pub fn parse_wrk_report(report: &str) -> (u64, bool) {
    let counted = report
        .lines()
        .find_map(|line| line.trim().split_once(" requests in"));
    let (requests, _) = counted.unwrap_or_else(|| panic!("{report}"));
    let has_failed = report.contains("Socket errors") || report.contains("Non-2xx");
    (requests.parse().unwrap(), has_failed)
}

/// Reads the kB figure after `label` in a file from `/proc`, and returns it in bytes.
pub fn kilobytes(report: &str, label: &str) -> usize {
    number_after::<usize>(label, report) * 1024
}

/// A process's anonymous memory and page tables in bytes. Excludes its code and the shared rings.
pub fn memory_of(process: u32) -> usize {
    let read = |file| std::fs::read_to_string(format!("/proc/{process}/{file}")).unwrap();
    kilobytes(&read("smaps_rollup"), "\nAnonymous:") + kilobytes(&read("status"), "\nVmPTE:")
}
