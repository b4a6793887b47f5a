//! Runs the same scenarios on the kernel's sockets or on ours, and prints what each call gave.
//!
//! Usage: `parity std|usnet GROUP 4|6 NAMESPACE`. It runs on the server of a testbed. The peer is the
//! kernel in the client's namespace.

#![forbid(unsafe_code)]
#![allow(clippy::duplicate_mod)]

#[macro_use]
mod scene;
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
    // Sooner than the test gives up, so that it can say which call hangs.
    nix::unistd::alarm::set(usnet_tests::rig::PATIENCE.as_secs() as u32 * 9 / 10);
    run(group, version == "6", namespace);
}
