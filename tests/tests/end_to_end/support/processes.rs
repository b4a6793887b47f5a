//! Runs and inspects programs: their output, their threads, and the forwarder's replacement.

use std::fs;
use std::path::{Path, PathBuf};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use usnet_tests::rig::{Testbed, wait_until};

#[track_caller]
pub(crate) fn assert_has(text: &str, parts: &[&str]) {
    let missing = parts.iter().find(|part| !text.contains(**part));
    assert!(missing.is_none(), "no {missing:?} in:\n{text}");
}

/// Kills the forwarder, and waits for the next.
pub(crate) fn crash_forwarder(bed: &Testbed, signal: Signal) {
    let before = bed.control().status().unwrap();
    kill(Pid::from_raw(before.forwarder as i32), signal).unwrap();
    wait_until("another forwarder", || {
        (bed.control().status()).is_ok_and(|now| now.crashes == before.crashes + 1)
    });
}

pub(crate) fn curl(bed: &Testbed, arguments: &str) -> String {
    bed.client.run(&format!(
        "curl --silent --show-error --fail --globoff --noproxy * {arguments}"
    ))
}

/// The directories in `/proc` of a process's threads that have this name.
pub(crate) fn threads_named(process: u32, name: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(format!("/proc/{process}/task")).unwrap();
    let has_name = |thread: &PathBuf| {
        fs::read_to_string(thread.join("comm")).is_ok_and(|comm| comm.trim_end() == name)
    };
    let all = all.flatten().map(|thread| thread.path());
    all.filter(has_name).collect()
}

pub(crate) fn thread_status(thread: &Path) -> String {
    fs::read_to_string(thread.join("status")).unwrap()
}

/// Waits until the thread is busy-polling: an idle thread that sleeps would not be runnable 100
/// times in a row.
pub(crate) fn wait_for_polling(thread: &Path) {
    wait_until("the polling", || {
        (0..100).all(|_| thread_status(thread).contains("State:\tR"))
    });
}
