//! A testbed whose relays do not outlive it, and a record of what its kernel's TCP receives.

use std::io::Read;
use std::net::{IpAddr, TcpListener, TcpStream};
use std::ops::Deref;

use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{setsockopt, sockopt};
use nix::unistd::Pid;
use socket2::{Domain, Protocol, Socket, Type};
use usnet_packet::ETHERNET_HEADER_LEN;
use usnet_testkit::stack::relay::Grammar;
use usnet_tests::rig::{Host, Setup, TIMEOUT, Testbed, number_after};

use crate::support::at;

pub(super) struct Site(pub(super) Testbed);

impl Default for Site {
    fn default() -> Self {
        Self(Testbed::new(Setup::PACKET))
    }
}

impl Deref for Site {
    type Target = Testbed;

    fn deref(&self) -> &Testbed {
        &self.0
    }
}

impl Site {
    pub(super) fn relays(&self) -> Vec<u32> {
        self.server.processes_named("usnetd-relay")
    }

    /// How many connections the relays list.
    pub(super) fn relayed(&self) -> usize {
        self.ctl("connections").matches("usnetd-relay").count()
    }

    /// One of the relay's TCP counters, by the name that `nstat` gives it.
    pub(super) fn counter(&self, name: &str) -> u32 {
        let (metrics, name) = (
            self.ctl("metrics"),
            format!("\nusnetd_service_{name}_total{{"),
        );
        (metrics.split_once(&name)).map_or(0, |(_, rest)| number_after("}", rest))
    }

    pub(super) fn kill_relays(&self) {
        for relay in self.relays() {
            let _ = kill(Pid::from_raw(relay as i32), Signal::SIGKILL);
        }
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        self.kill_relays();
    }
}

/// The caller's end of a new connection between kernel sockets, and the callee's.
pub(super) fn pair(from: &Host, to: &Host, address: IpAddr, port: u16) -> [TcpStream; 2] {
    let listener = to.inside(|| TcpListener::bind(at(address, port))).unwrap();
    let caller = from.connect(listener.local_addr().unwrap()).unwrap();
    let (callee, _) = listener.accept().unwrap();
    callee.set_read_timeout(Some(TIMEOUT)).unwrap();
    callee.set_write_timeout(Some(TIMEOUT)).unwrap();
    [caller, callee]
}

/// Gets a copy of each IPv4 packet that a host's TCP receives.
pub(super) struct TcpInput(Socket);

impl TcpInput {
    pub(super) fn of(host: &Host) -> Self {
        let raw = || Socket::new(Domain::IPV4, Type::RAW.nonblocking(), Some(Protocol::TCP));
        let socket = host.inside(raw).unwrap();
        setsockopt(&socket, sockopt::RcvBufForce, &(256 << 20)).unwrap();
        Self(socket)
    }

    /// Asserts that the packets so far fit the relay's grammar.
    pub(super) fn check(&self) -> Grammar {
        let (mut grammar, mut frame) = (Grammar::default(), vec![0; 70_000]);
        while let Ok(len) = (&self.0).read(&mut frame[ETHERNET_HEADER_LEN..]) {
            grammar.check(&frame[..ETHERNET_HEADER_LEN + len]);
        }
        assert!(grammar.segments > 0);
        grammar
    }
}
