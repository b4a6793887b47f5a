//! What the scenarios share: addresses, the peer's kernel sockets, and waiting.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::mpsc;
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};
use std::{fs, panic};

use usnet_tests::rig::{CLIENT, Host, SERVER, TIMEOUT, UNASSIGNED, number_after, wait_until};

/// Prints each call and its `io::Result`.
macro_rules! print_result {
    ($($call:expr),+ $(,)?) => {{$(
        let outcome: std::io::Result<_> = $call;
        let outcome = outcome.map_err(|error| (error.kind(), error.raw_os_error(), error.to_string()));
        println!("  {}: {} = {outcome:?}", line!(), stringify!($call).split_whitespace().collect::<String>());
    )+}};
}

/// Prints each expression and its value.
macro_rules! print_value {
    ($($value:expr),+ $(,)?) => {{$(
        println!("  {}: {} = {:?}", line!(), stringify!($value).split_whitespace().collect::<String>(), $value);
    )+}};
}

/// Asserts each condition, and prints it.
macro_rules! check {
    ($($fact:expr),+ $(,)?) => {{$(
        assert!($fact);
        println!("  {}: {}", line!(), stringify!($fact).split_whitespace().collect::<String>());
    )+}};
}

/// A timeout that is expected to expire.
pub(crate) const SHORT_TIMEOUT: Duration = Duration::from_millis(30);

pub(crate) struct Fixture {
    pub(crate) ipv6: bool,
    pub(crate) local_ip: IpAddr,
    pub(crate) peer_ip: IpAddr,
    pub(crate) any: IpAddr,
    pub(crate) loopback: IpAddr,
    pub(crate) group: IpAddr,
    /// A neighbour that never answers.
    pub(crate) silent: SocketAddr,
    /// A port on the peer that nothing listens on.
    pub(crate) closed: SocketAddr,
    /// An address without a route.
    pub(crate) unrouted: SocketAddr,
    pub(crate) peer: Host,
    /// Sleeps, and meanwhile drives a stack that has no background thread.
    idle: fn(Duration),
}

impl Fixture {
    pub(crate) fn new(ipv6: bool, namespace: &str, idle: fn(Duration)) -> Self {
        let version = usize::from(ipv6);
        let pick = |both: [&str; 2]| both[version].parse::<IpAddr>().unwrap();
        Self {
            ipv6,
            local_ip: SERVER[version],
            peer_ip: CLIENT[version],
            any: [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()][version],
            loopback: pick(["127.0.0.1", "::1"]),
            group: pick(["233.252.0.1", "ff05::db8:0:1"]),
            silent: (UNASSIGNED[version], 80).into(),
            closed: (CLIENT[version], 1).into(),
            unrouted: (pick(["203.0.113.1", "2001:db8:1::1"]), 80).into(),
            peer: Host::at(namespace),
            idle,
        }
    }

    pub(crate) fn local_addr(&self, port: u16) -> SocketAddr {
        (self.local_ip, port).into()
    }

    pub(crate) fn wait_until(&self, mut condition: impl FnMut() -> bool) {
        let deadline = Instant::now() + TIMEOUT / 4;
        while !condition() {
            assert!(Instant::now() < deadline, "gave up waiting");
            (self.idle)(Duration::from_micros(200));
        }
    }

    /// Runs `work` in the peer's network namespace, and keeps our stack running meanwhile.
    pub(crate) fn on_peer<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        thread::scope(|scope| {
            let worker = scope.spawn(|| self.peer.inside(work));
            self.wait_until(|| worker.is_finished());
            worker
                .join()
                .unwrap_or_else(|panic| panic::resume_unwind(panic))
        })
    }

    pub(crate) fn peer_listener(&self) -> (TcpListener, SocketAddr) {
        let listener = self
            .on_peer(|| TcpListener::bind((self.peer_ip, 0)))
            .unwrap();
        let address = listener.local_addr().unwrap();
        (listener, address)
    }

    pub(crate) fn peer_accept(&self, listener: &TcpListener) -> TcpStream {
        self.on_peer(|| listener.accept()).unwrap().0
    }

    pub(crate) fn peer_connect(&self, to: SocketAddr) -> TcpStream {
        self.on_peer(|| TcpStream::connect(to)).unwrap()
    }

    pub(crate) fn peer_udp(&self) -> (UdpSocket, SocketAddr) {
        let socket = self.on_peer(|| UdpSocket::bind((self.peer_ip, 0))).unwrap();
        let address = socket.local_addr().unwrap();
        (socket, address)
    }

    /// Receives a datagram on the peer, and returns it with its sender.
    pub(crate) fn peer_receive(&self, socket: &UdpSocket) -> (Vec<u8>, SocketAddr) {
        let mut buffer = vec![0; 65_536];
        let (len, from) = self.on_peer(|| socket.recv_from(&mut buffer)).unwrap();
        (buffer[..len].into(), from)
    }

    /// Whether `work` sends the peer packets that match the nftables `filter`, and all of them have
    /// this hop limit and DSCP.
    pub(crate) fn packets_have(
        &self,
        filter: &str,
        (hops, dscp): (u8, u8),
        work: impl FnOnce(),
    ) -> bool {
        let marks = match self.ipv6 {
            true => format!("ip6 hoplimit {hops} ip6 dscp {dscp}"),
            false => format!("ip ttl {hops} ip dscp {dscp}"),
        };
        let chain = "add chain inet seen early { type filter hook prerouting priority 0; }";
        let rules = format!(
            "add rule inet seen early {filter} {marks} counter accept; add rule inet seen early {filter} counter"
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

/// Starts `call` on a new thread, and returns once that thread is blocked.
pub(crate) fn spawn_blocked<'a, T: Send + 'a>(
    scope: &'a Scope<'a, '_>,
    call: impl FnOnce() -> T + Send + 'a,
) -> ScopedJoinHandle<'a, T> {
    let (sender, receiver) = mpsc::channel();
    let thread = scope.spawn(move || {
        sender.send(nix::unistd::gettid()).unwrap();
        call()
    });
    let status = format!("/proc/self/task/{}/status", receiver.recv().unwrap());
    wait_until("the thread to block", || {
        fs::read_to_string(&status)
            .unwrap()
            .contains("S (sleeping)")
    });
    thread
}

/// Closes `stream` with an RST.
pub(crate) fn reset(stream: TcpStream) {
    socket2::SockRef::from(&stream)
        .set_linger(Some(Duration::ZERO))
        .unwrap();
}
