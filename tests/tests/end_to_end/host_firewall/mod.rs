//! The host's firewall applies to services. The kernel is the oracle: each table of expected
//! results is first checked against the same program on kernel sockets.

pub(crate) mod input;
pub(crate) mod output;
pub(crate) mod routes;
pub(crate) mod tools;

use usnet_tests::rig::{Host, Testbed};

use crate::support::UdpEchoServer;

fn nft(host: &Host, script: &str) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, script).unwrap();
    host.run(&format!("nft --file {}", file.path().display()));
}

/// Runs `test` against echo servers on port 8080: first on kernel sockets, then as services behind
/// usnetd. `test` gets an offset for its source ports, so that the runs share no conntrack entries.
fn on_both_stacks(bed: &Testbed, load_rules: impl Fn(), test: impl Fn(u16)) {
    load_rules();
    let servers = (
        bed.kernel_service(&bed.server, "[::]:8080"),
        UdpEchoServer::on(&bed.server, 8080),
    );
    test(0);
    drop(servers);
    load_rules();
    let _daemon = bed.daemon();
    let _services = ["serve", "udp-echo"].map(|mode| bed.service(&format!("{mode} [::]:8080")));
    test(100);
}
