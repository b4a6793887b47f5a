//! What a scenario has to work with: addresses, the kernel's sockets at the far end, and waiting.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::mpsc;
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};
use std::{fs, panic};

use usnet_tests::rig::{CLIENT, Host, PATIENCE, SERVER, SILENT, number_after, wait_until};

/// Prints a call, and what it gave.
macro_rules! note {
    ($($call:expr),+ $(,)?) => {{$(
        let outcome: std::io::Result<_> = $call;
        let outcome = outcome.map_err(|error| (error.kind(), error.raw_os_error(), error.to_string()));
        println!("  {}: {} = {outcome:?}", line!(), stringify!($call).split_whitespace().collect::<String>());
    )+}};
}

/// Prints a value.
macro_rules! see {
    ($($value:expr),+ $(,)?) => {{$(
        println!("  {}: {} = {:?}", line!(), stringify!($value).split_whitespace().collect::<String>(), $value);
    )+}};
}

/// Prints what must be so on both sides.
macro_rules! sure {
    ($($fact:expr),+ $(,)?) => {{$(
        assert!($fact);
        println!("  {}: {}", line!(), stringify!($fact).split_whitespace().collect::<String>());
    )+}};
}

/// A timeout that is meant to run out.
pub(crate) const BRIEF: Duration = Duration::from_millis(30);

pub(crate) struct Scene {
    pub(crate) ipv6: bool,
    pub(crate) here: IpAddr,
    pub(crate) there: IpAddr,
    pub(crate) any: IpAddr,
    pub(crate) loopback: IpAddr,
    pub(crate) group: IpAddr,
    /// A neighbour that answers nothing, a port that nobody has, and an address without a route.
    pub(crate) silent: SocketAddr,
    pub(crate) closed: SocketAddr,
    pub(crate) unrouted: SocketAddr,
    pub(crate) peer: Host,
    /// Lets time pass, as a program that drives the stack itself must.
    idle: fn(Duration),
}

impl Scene {
    pub(crate) fn new(ipv6: bool, namespace: &str, idle: fn(Duration)) -> Self {
        let version = usize::from(ipv6);
        let pick = |both: [&str; 2]| both[version].parse::<IpAddr>().unwrap();
        Self {
            ipv6,
            here: SERVER[version],
            there: CLIENT[version],
            any: [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()][version],
            loopback: pick(["127.0.0.1", "::1"]),
            group: pick(["233.252.0.1", "ff05::db8:0:1"]),
            silent: (SILENT[version], 80).into(),
            closed: (CLIENT[version], 1).into(),
            unrouted: (pick(["203.0.113.1", "2001:db8:1::1"]), 80).into(),
            peer: Host::at(namespace),
            idle,
        }
    }

    pub(crate) fn here(&self, port: u16) -> SocketAddr {
        (self.here, port).into()
    }

    pub(crate) fn until(&self, mut condition: impl FnMut() -> bool) {
        let deadline = Instant::now() + PATIENCE / 4;
        while !condition() {
            assert!(Instant::now() < deadline, "gave up waiting");
            (self.idle)(Duration::from_micros(200));
        }
    }

    /// Does `work` at the far end.
    pub(crate) fn far<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        thread::scope(|scope| {
            let working = scope.spawn(|| self.peer.inside(work));
            self.until(|| working.is_finished());
            working
                .join()
                .unwrap_or_else(|panic| panic::resume_unwind(panic))
        })
    }

    pub(crate) fn far_listener(&self) -> (TcpListener, SocketAddr) {
        let listener = self.far(|| TcpListener::bind((self.there, 0))).unwrap();
        let address = listener.local_addr().unwrap();
        (listener, address)
    }

    pub(crate) fn far_accept(&self, listener: &TcpListener) -> TcpStream {
        self.far(|| listener.accept()).unwrap().0
    }

    pub(crate) fn far_connect(&self, to: SocketAddr) -> TcpStream {
        self.far(|| TcpStream::connect(to)).unwrap()
    }

    pub(crate) fn far_udp(&self) -> (UdpSocket, SocketAddr) {
        let socket = self.far(|| UdpSocket::bind((self.there, 0))).unwrap();
        let address = socket.local_addr().unwrap();
        (socket, address)
    }

    /// The next datagram at the far end, and its sender.
    pub(crate) fn far_receive(&self, socket: &UdpSocket) -> (Vec<u8>, SocketAddr) {
        let mut buffer = vec![0; 65_536];
        let (len, from) = self.far(|| socket.recv_from(&mut buffer)).unwrap();
        (buffer[..len].into(), from)
    }

    /// Whether `work` sends packets to the far end that match `all`, and each has the hop limit and
    /// the DSCP given.
    pub(crate) fn marked(&self, all: &str, (hops, dscp): (u8, u8), work: impl FnOnce()) -> bool {
        let marks = match self.ipv6 {
            true => format!("ip6 hoplimit {hops} ip6 dscp {dscp}"),
            false => format!("ip ttl {hops} ip dscp {dscp}"),
        };
        let chain = "add chain inet seen early { type filter hook prerouting priority 0; }";
        let rules = format!(
            "add rule inet seen early {all} {marks} counter accept; add rule inet seen early {all} counter"
        );
        self.peer.run(&format!(
            "nft flush ruleset; add table inet seen; {chain}; {rules}"
        ));
        work();
        let listed = self.peer.run("nft list ruleset");
        let mut counts = listed
            .lines()
            .filter(|line| line.contains("packets"))
            .map(|line| number_after::<u64>("packets", line) > 0);
        counts.next().unwrap() && !counts.next().unwrap()
    }
}

/// Starts `call` on a thread, and returns once that sleeps.
pub(crate) fn blocked<'a, T: Send + 'a>(
    scope: &'a Scope<'a, '_>,
    call: impl FnOnce() -> T + Send + 'a,
) -> ScopedJoinHandle<'a, T> {
    let (tell, told) = mpsc::channel();
    let calling = scope.spawn(move || {
        tell.send(nix::unistd::gettid()).unwrap();
        call()
    });
    let status = format!("/proc/self/task/{}/status", told.recv().unwrap());
    wait_until("the thread to block", || {
        fs::read_to_string(&status)
            .unwrap()
            .contains("S (sleeping)")
    });
    calling
}

pub(crate) fn reset(stream: TcpStream) {
    socket2::SockRef::from(&stream)
        .set_linger(Some(Duration::ZERO))
        .unwrap();
}
