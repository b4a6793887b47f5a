//! A blocking connection to usnetd.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use usnet_devices::backend::netmap;
use usnet_devices::channel::{ring, unix};
use usnet_devices::queue::Queues;
use usnet_packet::host::Interface;
use usnet_sys::Seqpacket;

use crate::{
    CaptureCounts, Channel, ChannelKind, Claim, EndpointStatus, Explanation, Filter, FlowStatus,
    PacketQuery, Port, Reply, Request, Status, VERSION, Versioned,
};

/// The environment variable that names the control socket.
pub const SOCKET_VARIABLE: &str = "USNETD_SOCKET";
/// The control socket's path if that variable is unset or empty.
pub const DEFAULT_SOCKET: &str = "/run/usnetd/control";

/// The control socket's path for this process.
pub fn socket_path() -> PathBuf {
    let named = std::env::var_os(SOCKET_VARIABLE).filter(|path| !path.is_empty());
    named.map_or_else(|| DEFAULT_SOCKET.into(), PathBuf::from)
}

/// How long the daemon may take to answer one request.
const TIMEOUT: Duration = Duration::from_secs(10);

/// An endpoint's end of its channel.
pub struct Attached {
    /// The channel's queues.
    pub queues: Queues,
    /// Whether the kernel answers ARP and neighbour discovery for the host's addresses.
    pub kernel: bool,
}

impl Attached {
    /// Opens the channel that a [`Reply::Attached`] describes, from the descriptors that came with it.
    pub fn open(reply: Reply, mut descriptors: Vec<OwnedFd>) -> io::Result<Self> {
        let Reply::Attached {
            capabilities,
            channel,
            kernel,
            ..
        } = reply
        else {
            return Err(io::Error::other(format!(
                "unexpected reply from usnetd: {reply:?}"
            )));
        };
        let missing = || io::Error::other("usnetd has sent no descriptor for the channel");
        let mut descriptor = || descriptors.pop().ok_or_else(missing);
        let queues = match channel {
            Channel::Pipe { nmreq } => netmap::open(&nmreq, descriptor()?, capabilities.mtu)?,
            Channel::Socket => unix::open(descriptor()?, capabilities.mtu)?,
            Channel::Ring(layout) => ring::open(layout, descriptors, capabilities)?,
        };
        Ok(Self { queues, kernel })
    }
}

/// The error for a failed `connect` to the control socket.
pub(crate) fn unreachable(path: &Path, error: io::Error) -> io::Error {
    let advice = match error.kind() {
        ErrorKind::PermissionDenied => "run as root or in usnetd's --allow-group".into(),
        _ => format!("start usnetd, or set {SOCKET_VARIABLE} to its control socket"),
    };
    let message = format!(
        "cannot reach usnetd at {}: {error}; {advice}",
        path.display()
    );
    io::Error::new(error.kind(), message)
}

pub(crate) fn lost(path: &Path, why: impl std::fmt::Display) -> io::Error {
    let message = format!("lost usnetd at {}: {why}", path.display());
    io::Error::new(ErrorKind::NotConnected, message)
}

/// A connection to the control socket. Closing it detaches its endpoint and releases its claims.
///
/// Every error message names usnetd. If the connection is lost, the error's kind is `NotConnected`.
#[derive(Debug)]
pub struct Client {
    socket: Seqpacket,
    path: PathBuf,
}

impl Client {
    /// Connects to the control socket at `path`.
    pub fn connect(path: &Path) -> io::Result<Self> {
        let socket = Seqpacket::connect(path, TIMEOUT).map_err(|it| unreachable(path, it))?;
        let path = path.into();
        Ok(Self { socket, path })
    }

    fn call(&mut self, body: Request, fds: &[BorrowedFd<'_>]) -> io::Result<(Reply, Vec<OwnedFd>)> {
        // A daemon that refuses a connection sends the reason and closes, perhaps before our
        // request. So after `EPIPE` or `ECONNRESET` a reply may still be waiting.
        let version = VERSION;
        let request = Versioned { version, body };
        let reply = match self.socket.send_with_fds(&request, fds) {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error),
            _ => self.socket.receive().or_else(|error| match error.kind() {
                ErrorKind::ConnectionReset => self.socket.receive(),
                _ => Err(error),
            }),
        };
        match reply {
            Ok((Reply::Refused(refusal), _)) => Err(refusal.into()),
            Ok(reply) => Ok(reply),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                Err(self.disconnect(format_args!("no answer in {TIMEOUT:?}")))
            }
            Err(error) => Err(self.disconnect(error)),
        }
    }

    /// Shuts the connection down, since a late reply would be mistaken for the next request's.
    fn disconnect(&self, why: impl std::fmt::Display) -> io::Error {
        self.socket.hang_up();
        lost(&self.path, why)
    }

    fn unexpected(&self, reply: &Reply) -> io::Error {
        self.disconnect(format_args!("unexpected reply {reply:?}"))
    }

    /// Sends a request whose reply is [`Reply::Done`].
    fn execute(&mut self, request: Request, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        match self.call(request, descriptors)?.0 {
            Reply::Done => Ok(()),
            reply => Err(self.unexpected(&reply)),
        }
    }

    /// Shuts the connection down. A poller that watches it then reports a hang-up.
    pub fn hang_up(&self) {
        self.socket.hang_up();
    }

    /// The interfaces that the switch has taken over.
    pub fn interfaces(&mut self) -> io::Result<Vec<Interface>> {
        match self.call(Request::Interfaces, &[])?.0 {
            Reply::Interfaces { interfaces } => Ok(interfaces),
            reply => Err(self.unexpected(&reply)),
        }
    }

    /// Becomes an endpoint on `interface`, with one queue each way. The daemon uses the first kind
    /// in `channels` that it supports. Frames may arrive with any
    /// [`Offload`](usnet_packet::Offload).
    pub fn attach(&mut self, interface: &str, channels: &[ChannelKind]) -> io::Result<Attached> {
        let request = Request::Attach {
            interface: interface.into(),
            pairs: 1,
            offloads: true,
            channels: channels.into(),
            stack: None,
            addresses: Vec::new(),
            inspectable: false,
        };
        let (reply, descriptors) = self.call(request, &[])?;
        Attached::open(reply, descriptors)
    }

    /// Claims a port. `shadow` is the kernel's listening or UDP socket on that port; the daemon
    /// makes it ignore the switch's interfaces.
    pub fn claim(&mut self, claim: Claim, shadow: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let shared = false;
        self.execute(Request::Claim { claim, shared }, shadow.as_slice())
    }

    /// Releases a claim. Frames that the endpoint has already flushed are still sent.
    pub fn release(&mut self, claim: Claim) -> io::Result<()> {
        self.execute(Request::Release(claim), &[])
    }

    /// The state of the daemon.
    pub fn status(&mut self) -> io::Result<Status> {
        match self.call(Request::Status, &[])?.0 {
            Reply::Status(status) => Ok(status),
            reply => Err(self.unexpected(&reply)),
        }
    }

    /// All claims on `interface`.
    pub fn ports(&mut self, interface: &str) -> io::Result<Vec<Port>> {
        let mut all = Vec::<Port>::new();
        loop {
            let after = all.last().map(|port| port.claim);
            let interface = interface.into();
            match self.call(Request::Ports { interface, after }, &[])?.0 {
                Reply::Ports { ports } if ports.is_empty() => return Ok(all),
                Reply::Ports { ports } => all.extend(ports),
                reply => return Err(self.unexpected(&reply)),
            }
        }
    }

    /// All endpoints.
    pub fn endpoints(&mut self) -> io::Result<Vec<EndpointStatus>> {
        let mut all = Vec::<EndpointStatus>::new();
        loop {
            let after = all.last().map(|last| last.endpoint);
            match self.call(Request::Endpoints { after }, &[])?.0 {
                Reply::Endpoints { endpoints } if endpoints.is_empty() => return Ok(all),
                Reply::Endpoints { endpoints } => all.extend(endpoints),
                reply => return Err(self.unexpected(&reply)),
            }
        }
    }

    /// Visits the flows that this user may see. One that begins or ends meanwhile may be missed.
    pub fn flows(&mut self, mut visit: impl FnMut(FlowStatus) -> io::Result<()>) -> io::Result<()> {
        let mut cursor = Some(0);
        while let Some(from) = cursor {
            cursor = match self.call(Request::Flows { from }, &[])?.0 {
                Reply::Flows { flows, next } => {
                    flows.into_iter().try_for_each(&mut visit).map(|()| next)?
                }
                reply => return Err(self.unexpected(&reply)),
            };
        }
        Ok(())
    }

    /// What the switch would do with a packet, on each interface.
    pub fn explain(&mut self, query: PacketQuery) -> io::Result<Vec<Explanation>> {
        match self.call(Request::Explain(query), &[])?.0 {
            Reply::Explanations { explanations } => Ok(explanations),
            reply => Err(self.unexpected(&reply)),
        }
    }

    /// Returns a socket on which the endpoint's service answers one [`Query`](crate::Query). The
    /// service is not trusted, and may never answer.
    pub fn inspect(&mut self, of: &EndpointStatus) -> io::Result<Seqpacket> {
        let ((ours, theirs), endpoint, process) = (Seqpacket::pair()?, of.endpoint, of.process);
        self.execute(Request::Inspect { endpoint, process }, &[theirs.as_fd()])?;
        Ok(ours)
    }

    /// Starts a capture into `socket`, which must be a non-blocking `SOCK_SEQPACKET` socket.
    pub fn capture(&mut self, filter: Filter, socket: BorrowedFd<'_>) -> io::Result<()> {
        self.execute(Request::Capture(filter), &[socket])
    }

    /// Ends the capture.
    pub fn end_capture(&mut self) -> io::Result<CaptureCounts> {
        match self.call(Request::EndCapture, &[])?.0 {
            Reply::Captured(counts) => Ok(counts),
            reply => Err(self.unexpected(&reply)),
        }
    }
}

impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
