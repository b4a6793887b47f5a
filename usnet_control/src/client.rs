//! A blocking connection to usnetd.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use usnet_devices::backend::netmap;
use usnet_devices::channel::{ring, unix};
use usnet_packet::host::Interface;
use usnet_sys::Seqpacket;

use crate::{
    Attached, CaptureCounts, Channel, ChannelKind, Claim, Code, EndpointStatus, Explanation,
    Filter, FlowStatus, PacketQuery, Port, Reply, Request, SOCKET_VARIABLE, Status, VERSION,
    Versioned,
};

/// How long the daemon may take over one request.
const PATIENCE: Duration = Duration::from_secs(10);

/// A connection to the control socket. Its endpoint and claims end with it.
///
/// Every error names usnetd. If the connection is lost the kind is `NotConnected`.
#[derive(Debug)]
pub struct Client {
    socket: Seqpacket,
    path: PathBuf,
}

impl Client {
    /// Connects to the control socket at `path`.
    pub fn connect(path: &Path) -> io::Result<Self> {
        let socket = Seqpacket::connect(path, PATIENCE).map_err(|error| {
            let advice = match error.kind() {
                ErrorKind::PermissionDenied => "run as root or in usnetd's --allow-group".into(),
                _ => format!("start usnetd, or set {SOCKET_VARIABLE} to its control socket"),
            };
            let message = format!(
                "cannot reach usnetd at {}: {error}; {advice}",
                path.display()
            );
            io::Error::new(error.kind(), message)
        })?;
        Ok(Self {
            socket,
            path: path.into(),
        })
    }

    fn call(
        &mut self,
        body: Request,
        descriptors: &[BorrowedFd<'_>],
    ) -> io::Result<(Reply, Vec<OwnedFd>)> {
        // A daemon that turns a connection away says why and hangs up, perhaps before we ask.
        let sent = self.socket.send_with_fds(
            &Versioned {
                version: VERSION,
                body,
            },
            descriptors,
        );
        let answer = match sent {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error),
            _ => self.socket.receive().or_else(|error| match error.kind() {
                ErrorKind::ConnectionReset => self.socket.receive(),
                _ => Err(error),
            }),
        };
        match answer {
            Ok((Reply::Refused(refusal), _)) => {
                let kind = match refusal.code {
                    Code::Invalid => ErrorKind::InvalidInput,
                    Code::Version => ErrorKind::Unsupported,
                    Code::NotFound => ErrorKind::NotFound,
                    Code::InUse => ErrorKind::AddrInUse,
                    Code::Denied => ErrorKind::PermissionDenied,
                    Code::Limit => ErrorKind::QuotaExceeded,
                    Code::Failed => ErrorKind::Other,
                };
                Err(io::Error::new(
                    kind,
                    format!("usnetd refused: {}", refusal.message),
                ))
            }
            Ok(answer) => Ok(answer),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                Err(self.lost(format_args!("no answer in {PATIENCE:?}")))
            }
            Err(error) => Err(self.lost(error)),
        }
    }

    /// Hangs up, since a late reply would be taken for the next request's.
    fn lost(&self, why: impl std::fmt::Display) -> io::Error {
        self.socket.hang_up();
        io::Error::new(
            ErrorKind::NotConnected,
            format!("lost usnetd at {}: {why}", self.path.display()),
        )
    }

    fn unexpected(&self, reply: &Reply) -> io::Error {
        self.lost(format_args!("unexpected reply {reply:?}"))
    }

    fn order(&mut self, request: Request, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        match self.call(request, descriptors)?.0 {
            Reply::Done => Ok(()),
            reply => Err(self.unexpected(&reply)),
        }
    }

    /// Ends the connection, which a poller that watches it then reports.
    pub fn hang_up(&self) {
        self.socket.hang_up();
    }

    /// Whether the connection has ended.
    pub fn is_lost(&self) -> bool {
        self.socket.is_hung_up()
    }

    /// The interfaces that the switch holds.
    pub fn interfaces(&mut self) -> io::Result<Vec<Interface>> {
        let reply = self.call(Request::Interfaces, &[])?.0;
        self.listed(reply)
    }

    fn listed(&self, reply: Reply) -> io::Result<Vec<Interface>> {
        match reply {
            Reply::Interfaces { interfaces } => Ok(interfaces),
            reply => Err(self.unexpected(&reply)),
        }
    }

    /// As [`Self::interfaces`]. From now on the connection serves only [`Self::news`].
    pub fn watch(&mut self) -> io::Result<Vec<Interface>> {
        let reply = self.call(Request::Watch, &[])?.0;
        self.listed(reply)
    }

    /// The interfaces, if they have changed since the last call. It does not wait.
    pub fn changed_interfaces(&mut self) -> io::Result<Option<Vec<Interface>>> {
        let mut latest = None;
        while self.socket.is_readable() {
            let (reply, _) = self.socket.receive().map_err(|error| self.lost(error))?;
            latest = Some(self.listed(reply)?);
        }
        Ok(latest)
    }

    /// Becomes an endpoint on `interface`, with one queue each way on the first of `channels` that
    /// the daemon can give. Frames may arrive with any [`Offload`](usnet_packet::Offload).
    pub fn attach(&mut self, interface: &str, channels: &[ChannelKind]) -> io::Result<Attached> {
        self.attach_by(interface, channels, 1)
    }

    /// The same with so many ring pairs, up to [`ring::MAX_PAIRS`]. A flow's frames arrive on the pair
    /// that its [symmetric hash](usnet_packet::Tuple::symmetric_hash) comes to, modulo their number.
    pub fn attach_rings(&mut self, interface: &str, pairs: usize) -> io::Result<Attached> {
        self.attach_by(interface, &[ChannelKind::Ring], pairs)
    }

    fn attach_by(
        &mut self,
        interface: &str,
        channels: &[ChannelKind],
        pairs: usize,
    ) -> io::Result<Attached> {
        let request = Request::Attach {
            interface: interface.into(),
            pairs,
            offloads: true,
            channels: channels.into(),
        };
        let (reply, mut descriptors) = self.call(request, &[])?;
        let Reply::Attached {
            capabilities,
            channel,
            kernel,
        } = reply
        else {
            return Err(self.unexpected(&reply));
        };
        let mut only = || {
            descriptors
                .pop()
                .ok_or_else(|| self.lost("it sent no descriptor"))
        };
        let queues = match channel {
            Channel::Pipe { nmreq } => netmap::open(&nmreq, only()?, capabilities.mtu)?,
            Channel::Socket => unix::open(only()?, capabilities.mtu)?,
            Channel::Ring(layout) => ring::open(layout, descriptors, capabilities)?,
        };
        Ok(Attached { queues, kernel })
    }

    /// Claims a port. `twin` is the kernel's listening or UDP socket on it, which from now on ignores
    /// the switch's interfaces.
    pub fn claim(&mut self, claim: Claim, twin: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let shared = false;
        self.order(Request::Claim { claim, shared }, twin.as_slice())
    }

    /// As [`Self::claim`], for a share of the port's flows.
    pub fn claim_shared(&mut self, claim: Claim, twin: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let shared = true;
        self.order(Request::Claim { claim, shared }, twin.as_slice())
    }

    /// Gives a claim up. Frames that were flushed before are still sent.
    pub fn release(&mut self, claim: Claim) -> io::Result<()> {
        self.order(Request::Release(claim), &[])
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
            match self
                .call(
                    Request::Ports {
                        interface: interface.into(),
                        after,
                    },
                    &[],
                )?
                .0
            {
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
        let mut place = Some(0);
        while let Some(from) = place {
            place = match self.call(Request::Flows { from }, &[])?.0 {
                Reply::Flows { flows, next } => {
                    flows.into_iter().try_for_each(&mut visit).map(|()| next)?
                }
                reply => return Err(self.unexpected(&reply)),
            };
        }
        Ok(())
    }

    /// What would become of a packet on each interface.
    pub fn explain(&mut self, question: PacketQuery) -> io::Result<Vec<Explanation>> {
        match self.call(Request::Explain(question), &[])?.0 {
            Reply::Explanations { explanations } => Ok(explanations),
            reply => Err(self.unexpected(&reply)),
        }
    }

    /// Has frames copied to `outlet`, a `SOCK_SEQPACKET` socket that does not block.
    pub fn capture(&mut self, filter: Filter, outlet: BorrowedFd<'_>) -> io::Result<()> {
        self.order(Request::Capture(filter), &[outlet])
    }

    /// Ends that.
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
