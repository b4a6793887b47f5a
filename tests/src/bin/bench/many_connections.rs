//! The cost of 100,000 connections, established or half-open.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, SocketAddrV4, TcpStream};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::time::Duration;

use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrIn, sockopt};
use usnet_tests::rig::{SERVER, Setup, Testbed, kilobytes, wait_until};
use usnet_tests::syn_flood::SynFlood;

use crate::links::{Server, Side};
use crate::loads::round_trips;
use crate::statistics::{median, row};

pub(crate) const OPEN: &str = "100,000 open";
pub(crate) const HALF_OPEN: &str = "100,000 half open";
pub(crate) const COUNT: u32 = 100_000;
/// The kernel's connections are spread over this many processes, to stay below `RLIMIT_NOFILE`.
pub(crate) const KERNEL_PROCESSES: u16 = 10;
/// The number of legitimate clients during the flood.
const CLIENTS: u32 = 1000;

pub(crate) fn at(port: u16) -> SocketAddr {
    SocketAddr::new(SERVER[0], port)
}

/// The server's memory plus the kernel's slabs, after waiting for both to stabilise.
fn memory(server: &Server) -> f64 {
    std::thread::sleep(Duration::from_secs(5));
    let slabs = kilobytes(&fs::read_to_string("/proc/meminfo").unwrap(), "\nSlab:");
    (server.memory() + slabs) as f64
}

/// Opens a connection that the server keeps, and echoes one byte. `TCP_REPAIR` closes the client's
/// end without a FIN or RST, so that only the server's end uses memory.
pub(crate) fn leave_open(index: u32, to: SocketAddr) -> io::Result<()> {
    let from = SocketAddrV4::new(
        [198, 51, 100, 10 + (index % 2) as u8].into(),
        1024 + (index / 2) as u16,
    );
    let socket = socket::socket(
        AddressFamily::Inet,
        SockType::Stream,
        SockFlag::SOCK_CLOEXEC,
        None,
    )?;
    socket::bind(socket.as_raw_fd(), &SockaddrIn::from(from))?;
    socket::connect(socket.as_raw_fd(), &socket::SockaddrStorage::from(to))?;
    let mut stream = TcpStream::from(socket);
    stream.write_all(b"H\0\0\0\x01x")?;
    stream.read_exact(&mut [0])?;
    Ok(socket::setsockopt(&stream, sockopt::TcpRepair, &1)?)
}

/// A testbed whose client has the addresses that [`leave_open`] uses.
pub(crate) fn testbed_for_all(setup: Setup) -> Testbed {
    let bed = Testbed::new(setup);
    for host in [10, 11] {
        bed.client
            .run(&format!("ip address add 198.51.100.{host}/24 dev wire"));
    }
    bed
}

/// Leaves [`COUNT`] connections open, to these ports in turn.
pub(crate) fn open_all(bed: &Testbed, ports: Range<u16>) {
    let mut all = (0..COUNT).zip(ports.cycle());
    (bed.client
        .inside(|| all.try_for_each(|(index, port)| leave_open(index, at(port)))))
    .unwrap();
}

pub(crate) fn open(setup: Setup, runs: u64, time: Duration) {
    let [kernel, usnet] = Side::BOTH.map(|side| {
        let bed = testbed_for_all(setup);
        let processes = if side == Side::Kernel {
            KERNEL_PROCESSES
        } else {
            1
        };
        // The service on port 80 gets none of these connections, and is the baseline.
        let server = Server::start(&bed, side, (80..=80 + processes).map(at));
        let before = memory(&server);
        open_all(&bed, 81..81 + processes);
        let each = (memory(&server) - before) / f64::from(COUNT) / 1e3;
        // Alternate often, because thread placement affects the round trip more than the load does.
        let pairs = (0..runs * 30)
            .map(|_| [80, 81].map(|port| round_trips(&bed.client, at(port), time / 30).latency[0]));
        let (alone, loaded): (Vec<_>, Vec<_>) = pairs.map(<(_, _)>::from).unzip();
        assert_eq!(
            bed.client.counter("TcpOutRsts"),
            0,
            "not all are still open"
        );
        (each, median(loaded) / median(alone))
    });
    row(
        &format!("{OPEN}: memory for each"),
        "KB",
        [vec![kernel.0], vec![usnet.0]],
    );
    row(
        &format!("{OPEN}: round trip of one more"),
        "times that alone",
        [vec![kernel.1], vec![usnet.1]],
    );
}

pub(crate) fn half_open(setup: Setup) {
    let [kernel, usnet] = Side::BOTH.map(|side| {
        let bed = Testbed::new(setup);
        let (mut flood, server) = (
            SynFlood::new(&bed, at(80)),
            Server::start(&bed, side, [at(80)]),
        );
        let ask = || {
            let (mut stream, mut answer) = (bed.client.connect(at(80))?, String::new());
            stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
            stream.read_to_string(&mut answer).map(|_| answer)
        };
        let (before, mut served) = (memory(&server), 0);
        for _ in 0..CLIENTS {
            flood.send(COUNT / CLIENTS);
            served += u32::from(ask().is_ok_and(|answer| answer.ends_with("Hello, world\n")));
        }
        wait_until("an answer to each SYN", || flood.replies() >= COUNT.into());
        (
            f64::from(served * 100) / f64::from(CLIENTS),
            (memory(&server) - before) / 1e6,
        )
    });
    row(
        &format!("{HALF_OPEN}: clients served"),
        "%",
        [vec![kernel.0], vec![usnet.0]],
    );
    // The kernel's figure is within the noise of its slabs, so no ratio is shown.
    println!(
        "| {HALF_OPEN}: memory for all | MB | {:.1} | {:.1} | |",
        kernel.1, usnet.1
    );
}
