//! Runs the same scenarios on kernel sockets or on ours, and prints the result of each call. The
//! end-to-end test `parity` compares the two outputs.
//!
//! Usage: `parity std|usnet GROUP 4|6 NAMESPACE`. It runs in a testbed's server namespace. The peer
//! is the kernel's stack in NAMESPACE.

#![forbid(unsafe_code)]
#![allow(clippy::duplicate_mod)]

#[macro_use]
mod fixture;
mod on_std;
mod on_usnet;

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [side, group, version, namespace] = &arguments[..] else {
        panic!("usage: parity std|usnet GROUP 4|6 NAMESPACE");
    };
    let run = match &side[..] {
        "std" => on_std::scenarios::run,
        _ => on_usnet::scenarios::run,
    };
    // Die before the test times out, so that the test can show which call hung.
    nix::unistd::alarm::set(usnet_tests::rig::TIMEOUT.as_secs() as u32 * 9 / 10);
    run(group, version == "6", namespace);
}
