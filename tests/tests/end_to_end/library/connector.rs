//! `hyper::Connector`, with hyper-util's `HttpConnector` on the kernel as the oracle.

use std::io::Write;
use std::net::TcpListener;

use usnet_tests::rig::{CLIENT, Process, SECOND, Setup, Testbed};

use super::dns::start_with;

/// `CLIENT` drops TCP, and `SECOND` is the same host's working address. The dead addresses share a
/// longer prefix with the server's, so the C library's sorting keeps them first too.
const HOSTS: &str = "\
198.51.100.2 dead4.test dead-first.test dead.test
2001:db8::2 dead6.test dead.test
198.51.100.7 dead6.test dead-first.test live.test
2001:db8::7 dead4.test live.test
";

/// Its peer listens on port 80 of `SECOND`. The server has a second pair of addresses, ending in 8,
/// which the routes do not prefer.
struct Network {
    _daemon: Process,
    listener: TcpListener,
    bed: Testbed,
}

impl Network {
    fn new() -> Self {
        let bed = Testbed::new(Setup::PACKET);
        let ([live4, live6], [dead4, dead6]) = (SECOND, CLIENT);
        bed.client
            .run(&format!("ip address add {live4}/24 dev wire"));
        bed.client
            .run(&format!("ip address add {live6}/64 dev wire nodad"));
        bed.server.run("ip address add 198.51.100.8/24 dev wire");
        bed.server
            .run("ip address add 2001:db8::8/64 dev wire nodad");
        bed.client.run(&format!(
            "nft add table inet dead; add counter inet dead dropped; \
             add chain inet dead input {{ type filter hook input priority 0; }}; \
             add rule inet dead input ip daddr {dead4} meta l4proto tcp counter name dropped drop; \
             add rule inet dead input ip6 daddr {dead6} meta l4proto tcp counter name dropped drop"
        ));
        Self {
            _daemon: bed.daemon(),
            listener: bed.client.inside(|| TcpListener::bind("[::]:80")).unwrap(),
            bed,
        }
    }

    fn start(&self, stack: &str, arguments: &str) -> Process {
        let mut command = (self.bed).command("connector", &format!("{stack} http://{arguments}"));
        command.env("RESOLV_MULTI", "on");
        start_with(&self.bed, [HOSTS, ""], command)
    }

    /// Returns the report of one attempt. If that connects, the peer sends two bytes and closes.
    fn report(&self, stack: &str, arguments: &str) -> String {
        let segments = self.bed.server.counter("TcpOutSegs");
        let mut process = self.start(stack, arguments);
        process.wait_for_text("\n");
        if process.stdout().contains(" to ") {
            self.listener.accept().unwrap().0.write_all(b"hi").unwrap();
            assert!(process.success().ends_with("ended Ok(2)\n"));
            let used_kernel = self.bed.server.counter("TcpOutSegs") > segments;
            assert_eq!(used_kernel, stack == "kernel", "{stack} {arguments}");
        }
        process.success()
    }

    #[track_caller]
    fn assert_both_report(&self, arguments: &str, expected: &str) {
        for stack in STACKS {
            let report = self.report(stack, arguments);
            assert!(report.contains(expected), "{stack} {arguments}: {report}");
        }
    }

    fn dropped(&self) -> u64 {
        self.bed.client.nft_counter("inet dead dropped")
    }
}

/// The library goes first: a kernel connection that has ended may still send its last ACK.
const STACKS: [&str; 2] = ["usnet", "kernel"];

/// TCP takes over two minutes to give up on a dead address, which is longer than the rig waits.
pub(crate) fn a_dead_first_address_is_passed_over() {
    let network = Network::new();
    for stack in STACKS {
        // Whichever IP version the resolver puts first, one of the first two names has it dead.
        for cases in [
            &[("dead4.test", SECOND[1]), ("dead6.test", SECOND[0])][..],
            &[("dead-first.test attempt_delay=50", SECOND[0])],
            &[("dead-first.test timeout=6000", SECOND[0])],
        ] {
            let dropped = network.dropped();
            for (arguments, peer) in cases {
                let report = network.report(stack, arguments);
                assert!(
                    report.contains(&format!(" to {peer}\n")),
                    "{stack} {arguments}: {report}"
                );
            }
            assert!(network.dropped() > dropped, "{stack} {cases:?}");
        }
    }
}

pub(crate) fn failures_are_those_of_hyper_util() {
    let network = Network::new();
    for (arguments, error) in [
        ("dead.test timeout=200", "TimedOut"),
        ("dead.test timeout=200 eyeballs=off", "TimedOut"),
        ("dead.test timeout=200 attempt_delay=50", "TimedOut"),
        ("live.test:81", "ConnectionRefused"),
        ("live.test from=198.51.100.9", "AddrNotAvailable"),
        ("198.51.100.7 from=2001:db8::8", "NotConnected"),
        // ENODEV has no kind of its own.
        ("live.test interface=missing", "Uncategorized"),
    ] {
        network.assert_both_report(arguments, error);
    }
}

pub(crate) fn local_addresses_and_options_are_applied() {
    let network = Network::new();
    let defaults = network.report("usnet", "198.51.100.7");
    assert!(
        defaults.contains("nodelay true, keepalive false, linger None"),
        "{defaults}"
    );
    for stack in STACKS {
        for (arguments, expected) in [
            (
                "live.test from=198.51.100.8",
                "198.51.100.8 to 198.51.100.7\n",
            ),
            ("live.test from=2001:db8::8", "2001:db8::8 to 2001:db8::7\n"),
            (
                "198.51.100.7 from=198.51.100.8,2001:db8::8",
                "198.51.100.8 to ",
            ),
            (
                "[2001:db8::7] from=198.51.100.8,2001:db8::8",
                "2001:db8::8 to ",
            ),
            (
                "[2001:db8::7] from=198.51.100.1,2001:db8::1",
                "2001:db8::1 to ",
            ),
            ("198.51.100.7 interface=wire reuse=true", "198.51.100.1 to "),
            (
                "198.51.100.7 nodelay=false retries=3 linger=5000",
                "nodelay false, keepalive true, linger Some(5s)",
            ),
            (
                "198.51.100.7 send=20000 receive=30000",
                "buffers 40000 60000",
            ),
            // A value that the socket refuses does not fail the connection.
            ("198.51.100.7 retries=0", " to "),
        ] {
            let report = network.report(stack, arguments);
            assert!(report.contains(expected), "{stack} {arguments}: {report}");
        }
    }
}

/// With the default for any one of the three parameters, that would take minutes.
pub(crate) fn keep_alive_ends_a_connection_to_a_peer_that_is_gone() {
    let network = Network::new();
    let mut clients = STACKS
        .map(|stack| network.start(stack, "198.51.100.7 keepalive=1000 interval=1000 retries=2"));
    for client in &mut clients {
        client.wait_for_text("keepalive true");
    }
    (network.bed.client).run("nft add rule inet dead input meta l4proto tcp drop");
    for client in &mut clients {
        assert!(client.success().ends_with("ended Err(TimedOut)\n"));
    }
}

/// The porting guide gives this as the way to find a dependency that stayed on the kernel.
pub(crate) fn ss_lists_only_the_connections_that_are_the_kernels() {
    let network = Network::new();
    let mut clients = STACKS.map(|stack| network.start(stack, "198.51.100.7"));
    for client in &mut clients {
        client.wait_for_text(" to ");
    }
    let listing = network.bed.server.run("ss -tnp state established");
    let is_listed = clients
        .each_ref()
        .map(|it| listing.contains(&format!("pid={},", it.id())));
    assert_eq!(is_listed, [false, true], "{listing}");
}
