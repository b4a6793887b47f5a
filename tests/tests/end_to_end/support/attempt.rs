//! Tries connections and datagrams, and classifies what the client observes.

use std::io::{ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};
use socket2::{Domain, Socket, Type};
use usnet_tests::rig::{Host, TIMEOUT};

/// What a client sees.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Observed {
    Service,
    Silence,
    Refusal,
    /// Any other error.
    Unreachable,
}

impl Observed {
    fn of(error: ErrorKind) -> Self {
        match error {
            ErrorKind::ConnectionRefused => Self::Refusal,
            _ => Self::Unreachable,
        }
    }
}

/// A TCP connect or a UDP datagram to an echo server, whose result is not yet known.
pub(crate) struct Attempt {
    socket: Socket,
    is_tcp: bool,
    name: String,
}

impl Attempt {
    fn begin(host: &Host, from: SocketAddr, to: SocketAddr, kind: Type) -> Self {
        let socket = host.inside(|| Socket::new(Domain::for_address(to), kind.nonblocking(), None));
        let socket = socket.unwrap();
        socket.set_reuse_address(true).unwrap();
        socket.set_linger(Some(Duration::ZERO)).unwrap();
        socket.bind(&from.into()).unwrap();
        let _in_progress = socket.connect(&to.into());
        let is_tcp = kind == Type::STREAM;
        let name = format!("{} from {from} to {to}", if is_tcp { "tcp" } else { "udp" });
        Self {
            socket,
            is_tcp,
            name,
        }
    }

    pub(crate) fn tcp(host: &Host, from: SocketAddr, to: SocketAddr) -> Self {
        Self::begin(host, from, to, Type::STREAM)
    }

    pub(crate) fn udp(host: &Host, from: SocketAddr, to: SocketAddr) -> Self {
        let attempt = Self::begin(host, from, to, Type::DGRAM);
        attempt.socket.send(b"?").unwrap();
        attempt
    }

    pub(crate) fn outcome(&self, timeout: Duration) -> Observed {
        let mut socket = &self.socket;
        let wanted = if self.is_tcp {
            PollFlags::POLLOUT
        } else {
            PollFlags::POLLIN
        };
        if poll(
            &mut [PollFd::new(socket.as_fd(), wanted)],
            timeout.as_millis().min(60_000) as u16,
        ) == Ok(0)
        {
            return Observed::Silence;
        }
        socket.set_nonblocking(false).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        let sent = if self.is_tcp {
            socket.write_all(b"E?")
        } else {
            Ok(())
        };
        let echoed = sent.and_then(|()| socket.read_exact(&mut [0]));
        echoed.map_or_else(|error| Observed::of(error.kind()), |()| Observed::Service)
    }
}

/// Checks each attempt's result. Those that expect a reply are awaited first, so those that expect
/// silence have had at least as long.
#[track_caller]
pub(crate) fn check(attempts: impl IntoIterator<Item = (Attempt, Observed)>) {
    let mut attempts = Vec::from_iter(attempts);
    attempts.sort_by_key(|(_, expected)| *expected == Observed::Silence);
    let mut grace = Duration::from_millis(50);
    for (attempt, expected) in &attempts {
        let timeout = match expected {
            Observed::Silence => std::mem::take(&mut grace),
            _ => TIMEOUT,
        };
        assert_eq!(attempt.outcome(timeout), *expected, "{}", attempt.name);
    }
}
