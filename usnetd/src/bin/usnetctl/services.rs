//! The services behind the endpoints: names them, and asks them questions. A service may be stopped or
//! hostile, so every wait and every answer has a bound.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use serde::Serialize;
use usnet_control::{Client, EndpointStatus, Query, Report, SocketStatus};
use usnet_sys::{PidFd, Seqpacket, close_with_timeout};
use usnetd::host::listeners::process_name;

/// How long a service may be silent.
const TIMEOUT: Duration = Duration::from_secs(2);
/// How long the answers of all of one user's services may take together.
const TIME_PER_USER: Duration = Duration::from_secs(30);
/// The most sockets that are taken from one service. They need about 200 MB.
const MAX_SOCKETS: usize = 1 << 20;
/// How many services are pinged at once. Each needs a descriptor.
const MAX_PINGS: usize = 256;

/// Whether a service's event loop runs.
#[derive(Clone, Copy, PartialEq, Serialize, derive_more::Display)]
#[serde(rename_all = "kebab-case")]
#[display(rename_all = "kebab-case")]
pub(crate) enum Activity {
    Reading,
    /// It has not answered a ping.
    NotReading,
    /// A signal or a debugger has stopped its process.
    Stopped,
}

impl Activity {
    /// What is wrong, as the end of a sentence.
    pub(crate) fn problem(self) -> Option<&'static str> {
        match self {
            Self::Reading => None,
            Self::NotReading => Some("is not reading its packets"),
            Self::Stopped => Some("is stopped, and is not reading its packets"),
        }
    }
}

#[derive(Clone, Serialize)]
pub(crate) struct Service {
    #[serde(flatten)]
    pub(crate) status: EndpointStatus,
    /// The process name (`comm`), which the process can set to anything.
    pub(crate) program: Option<String>,
    /// `None` before [`ping`], or if that could not find out.
    pub(crate) state: Option<Activity>,
}

impl Service {
    /// As in `nginx (pid 812, endpoint 3)`.
    pub(crate) fn name(&self) -> String {
        let endpoint = self.status.endpoint;
        match (&self.program, self.status.process) {
            (Some(program), Some(pid)) => format!("{program} (pid {pid}, endpoint {endpoint})"),
            _ => format!("endpoint {endpoint}"),
        }
    }

    /// Whether usnetd would let this user ask it.
    pub(crate) fn is_visible(&self) -> bool {
        let viewer = nix::unistd::geteuid().as_raw();
        viewer == 0 || (viewer == self.status.user && self.status.relay.is_none())
    }

    /// Whether it is a further endpoint of a stack that has one with a lower number.
    pub(crate) fn is_duplicate(&self) -> bool {
        (self.status.first_endpoint).is_some_and(|first| first != self.status.endpoint)
    }

    /// Whether its process has exited, or does so in a moment.
    pub(crate) fn is_exiting(&self) -> bool {
        let ends = |process: PidFd| process.ends_within(Duration::from_millis(200));
        let is_gone = |error: io::Error| error.raw_os_error() == Some(libc::ESRCH);
        (self.status.process).is_some_and(|pid| PidFd::of(pid).map_or_else(is_gone, ends))
    }

    fn is_stopped(&self) -> bool {
        let stat = (self.status.process).and_then(|pid| fs::read(format!("/proc/{pid}/stat")).ok());
        // The state follows the name, which is in parentheses and may contain any.
        let state = stat.and_then(|it| it.rsplit(|&byte| byte == b')').next()?.get(1).copied());
        matches!(state, Some(b'T' | b't'))
    }
}

/// One entry for each endpoint.
pub(crate) fn all(daemon: &mut Client) -> io::Result<Vec<Service>> {
    let all = daemon.endpoints()?.into_iter().map(|status| Service {
        program: status.process.and_then(|id| process_name(id as u32)),
        state: None,
        status,
    });
    Ok(all.collect())
}

/// Sets each service's `state`.
pub(crate) fn ping(daemon: &mut Client, services: &mut [Service]) {
    for group in services.chunks_mut(MAX_PINGS) {
        let send = |it: &Service| {
            let can_be_asked = it.is_visible() && it.status.first_endpoint.is_some();
            can_be_asked.then(|| start(daemon, it, &Query::Ping))
        };
        let sockets = Vec::from_iter(group.iter().map(send));
        let deadline = Instant::now() + TIMEOUT;
        for (service, socket) in group.iter_mut().zip(&sockets) {
            let outcome = match socket {
                Some(Ok(socket)) => receive(socket, deadline).map_err(|it| it.kind()),
                Some(Err(error)) => Err(error.kind()),
                None => Err(ErrorKind::Unsupported),
            };
            service.state = match outcome {
                // To close the socket, it must have read our message.
                Ok(_) | Err(ErrorKind::ConnectionAborted) => Some(Activity::Reading),
                _ if service.is_stopped() => Some(Activity::Stopped),
                Err(ErrorKind::TimedOut | ErrorKind::QuotaExceeded) => Some(Activity::NotReading),
                Err(_) => None,
            };
        }
        // Unread messages can hold descriptors whose `close` blocks.
        close_with_timeout(sockets);
    }
}

fn start(daemon: &mut Client, service: &Service, query: &Query) -> io::Result<Seqpacket> {
    let socket = daemon.inspect(&service.status)?;
    match socket.send(query) {
        Err(error) if error.kind() == ErrorKind::InvalidData => Err(error),
        // If the service has closed its end, `receive` says so.
        _ => Ok(socket),
    }
}

fn receive(socket: &Seqpacket, deadline: Instant) -> io::Result<Report> {
    let timed_out = || io::Error::new(ErrorKind::TimedOut, "it has not answered in time");
    let left = deadline.saturating_duration_since(Instant::now());
    if left.is_zero() && !socket.is_readable() {
        return Err(timed_out());
    }
    socket.set_timeout(left.max(Duration::from_millis(1)))?;
    let mut descriptors = Vec::new();
    let received = socket.receive_into(&mut descriptors);
    let has_descriptors = !descriptors.is_empty();
    if has_descriptors {
        close_with_timeout(descriptors);
    }
    match received.map_err(|it| it.kind()) {
        Ok(report) if !has_descriptors => Ok(report),
        Err(ErrorKind::WouldBlock) => Err(timed_out()),
        Err(ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => {
            let why = "it has hung up; it may be out of descriptors, or busy with other listings";
            Err(io::Error::new(ErrorKind::ConnectionAborted, why))
        }
        _ => Err(io::Error::new(
            ErrorKind::InvalidData,
            "its answer is malformed",
        )),
    }
}

/// Asks services for their sockets, one after another.
#[derive(Default)]
pub(crate) struct Asker {
    /// The time that each user's services have taken so far.
    spent: BTreeMap<u32, Duration>,
}

impl Asker {
    /// Adds the answer to `sockets`. After an error, they have the part that came.
    pub(crate) fn ask(
        &mut self,
        daemon: &mut Client,
        service: &Service,
        query: &Query,
        sockets: &mut Vec<SocketStatus>,
    ) -> io::Result<()> {
        let (spent, started) = (
            self.spent.entry(service.status.user).or_default(),
            Instant::now(),
        );
        let too_slow =
            || io::Error::other(format!("its user's services have taken {TIME_PER_USER:?}"));
        let end = started + TIME_PER_USER.checked_sub(*spent).ok_or_else(too_slow)?;
        let socket = start(daemon, service, query)?;
        let outcome = loop {
            match receive(&socket, Instant::now() + TIMEOUT) {
                Ok(Report::End) => break Ok(()),
                Ok(_) if Instant::now() > end => break Err(too_slow()),
                Ok(Report::Sockets(more)) if sockets.len() + more.len() > MAX_SOCKETS => {
                    break Err(io::Error::other(format!(
                        "it has more than {MAX_SOCKETS} sockets; use a filter"
                    )));
                }
                Ok(Report::Sockets(more)) => sockets.extend(more),
                Err(error) => break Err(error),
            }
        };
        close_with_timeout(socket);
        *spent += started.elapsed();
        outcome
    }
}
