//! A server, its router and a far host, with the service on one of the two stacks.

use std::net::{IpAddr, SocketAddr};
use std::process::Command;

use usnet_tests::pattern::{DATAGRAM_LEN, pattern};
use usnet_tests::rig::{Host, Process, Setup, Testbed};

use crate::support::{add_host_behind_router, echo};

/// Runs shell commands on a host.
#[track_caller]
pub(super) fn sh(host: &Host, script: &str) -> String {
    host.spawn(Command::new("sh").args(["-ec", script]))
        .success()
}

/// The router is the testbed's client, and the server's default gateway.
pub(super) struct Site {
    pub(super) is_usnet: bool,
    pub(super) daemon: Option<Process>,
    pub(super) bed: Testbed,
    pub(super) far: Host,
    pub(super) far_addresses: [IpAddr; 2],
}

/// Runs a test on the kernel's sockets, which shows that its assertions are right, and then on usnet.
pub(super) fn on_both_stacks(bed: impl Fn() -> Testbed, test: impl Fn(&mut Site)) {
    for is_usnet in [false, true] {
        eprintln!("on {}", if is_usnet { "usnet" } else { "the kernel" });
        test(&mut Site::new(bed(), is_usnet));
    }
}

pub(super) fn default_testbed() -> Testbed {
    Testbed::new(Setup::PACKET)
}

impl Site {
    pub(super) fn new(bed: Testbed, is_usnet: bool) -> Self {
        let (far, far_addresses) = add_host_behind_router(&bed);
        Self {
            is_usnet,
            daemon: None,
            bed,
            far,
            far_addresses,
        }
    }

    /// Starts usnetd on `wire`, if this is usnet's turn.
    pub(super) fn take_over(&mut self, arguments: &str) {
        self.daemon = self.is_usnet.then(|| self.bed.daemon_with(arguments));
    }

    /// Starts the test service on the server.
    pub(super) fn start(&self, arguments: &str) -> Process {
        let program = ["service_kernel", "service_usnet"][usize::from(self.is_usnet)];
        self.bed.start(program, arguments)
    }

    /// Starts a TCP and UDP echo server on the server.
    pub(super) fn answer(&self, address: SocketAddr) -> Process {
        let mut service = self.start(&format!("answer {address}"));
        service.wait_for_text("listening");
        service
    }

    /// Starts one on the far host's port 80.
    pub(super) fn answer_far(&self) -> Process {
        let mut command = self.bed.command("service_kernel", "answer [::]:80");
        let mut server = self.far.spawn(&mut command);
        server.wait_for_text("listening");
        server
    }

    /// The far host's address of the same IP version.
    pub(super) fn far_like(&self, address: IpAddr) -> IpAddr {
        self.far_addresses[usize::from(address.is_ipv6())]
    }

    /// Checks the server's echo from the far host, over TCP and UDP.
    pub(super) fn assert_answers(&self, address: SocketAddr) {
        let accepted = self.bed.server.counter("TcpPassiveOpens");
        echo(&self.far, address, 50_000);
        let socket = self.far.udp((self.far_like(address.ip()), 0).into());
        let (sent, mut received) = (pattern(DATAGRAM_LEN), vec![0; 2 * DATAGRAM_LEN]);
        socket.send_to(&sent, address).unwrap();
        let (len, from) = socket.recv_from(&mut received).unwrap();
        assert!(from == address && received[..len] == sent, "from {from}");
        let by_kernel = self.bed.server.counter("TcpPassiveOpens") - accepted;
        assert_eq!(by_kernel, u64::from(!self.is_usnet));
    }

    /// Has the service call the far host from an address, which may be a wildcard. Returns the address
    /// that it got, and whether the kernel made the connection.
    pub(super) fn call(&self, from: IpAddr) -> (IpAddr, bool) {
        let connected = self.bed.server.counter("TcpActiveOpens");
        let [to, from] = [(self.far_like(from), 80), (from, 0)].map(SocketAddr::from);
        let local = self.start(&format!("call {to} {from}")).success();
        let by_kernel = self.bed.server.counter("TcpActiveOpens") > connected;
        (local.trim().parse().unwrap(), by_kernel)
    }
}
