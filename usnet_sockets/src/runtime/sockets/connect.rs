//! Outgoing connections, from a port of the pool or the program's own.

use std::borrow::Cow;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrIn, SockaddrIn6, sockopt};
use usnet_control::Protocol;
use usnet_packet::{Tuple, protocol};

use super::endpoint::Purpose;
use super::running::Running;
use super::stream::Connected;
use super::ways::{Course, Errand};
use super::{Driver, loopback, narrowed, wide};
use crate::options::Options;
use crate::socket::ConnectOutcome;
use crate::stack::{Path, Socket};

/// How many ports are added at a time, and the most there may be. That is also the most
/// connections to one address and port; each port serves any number of destinations.
const GROWTH: usize = 32;
const MAX_PORTS: usize = 512;
/// Up to this many, ports are added before a tuple in TIME-WAIT is used again. Each is a descriptor.
const AMPLE: usize = 128;

/// Ports that the kernel has allotted and keeps clear of, and that the switch gives to us.
#[derive(Default)]
pub(super) struct Ports {
    numbers: Vec<u16>,
    twins: Vec<OwnedFd>,
}

pub(super) fn dial(
    running: Arc<Running>,
    peer: SocketAddr,
    from: Option<(SocketAddr, &socket2::Socket)>,
    options: Options,
    timeout: Option<Duration>,
) -> io::Result<ConnectOutcome> {
    running.enter()?;
    let errand = Errand::new(from.map(|from| from.0), peer, options.marks.device);
    errand.check_scope()?;
    let (interface, local) = match running.connection_course(errand)? {
        Course::Kernel => return Ok(ConnectOutcome::Kernel(peer)),
        Course::Loopback => return Ok(ConnectOutcome::Kernel(loopback(peer))),
        Course::Ours { .. } if peer.port() == 0 => return Err(Errno::ECONNREFUSED.into()),
        Course::Ours {
            interface, source, ..
        } => (interface, source),
    };
    let tuple = Tuple {
        protocol: protocol::TCP,
        local,
        local_port: from.map_or(0, |from| from.0.port()),
        remote: errand.peer,
        remote_port: peer.port(),
    };
    let twin = from.map(|from| from.1.try_clone()).transpose()?;
    let dial = if twin.is_some() {
        Driver::dial_bound
    } else {
        Driver::dial
    };
    let socket = dial(&running, Path { interface, tuple }, options)?;
    let stream = Connected::new(running, socket, peer.is_ipv6()).establish(twin, timeout)?;
    Ok(ConnectOutcome::Ours(Arc::new(stream)))
}

/// Binds a kernel socket that never listens to a free port of both IP versions.
fn reserve() -> nix::Result<(OwnedFd, u16)> {
    let open = |family| socket::socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC, None);
    match open(AddressFamily::Inet6) {
        Err(Errno::EAFNOSUPPORT) => {
            let twin = open(AddressFamily::Inet)?;
            socket::bind(twin.as_raw_fd(), &SockaddrIn::new(0, 0, 0, 0, 0))?;
            let port = socket::getsockname::<SockaddrIn>(twin.as_raw_fd())?.port();
            Ok((twin, port))
        }
        twin => {
            let twin = twin?;
            socket::setsockopt(&twin, sockopt::Ipv6V6Only, &false)?;
            let any = std::net::SocketAddrV6::new(Ipv6Addr::UNSPECIFIED, 0, 0, 0);
            socket::bind(twin.as_raw_fd(), &SockaddrIn6::from(any))?;
            let port = socket::getsockname::<SockaddrIn6>(twin.as_raw_fd())?.port();
            Ok((twin, port))
        }
    }
}

impl Driver {
    /// Sends the SYN from the path's own port, under a claim for that one connection.
    fn dial_bound(&self, path: Path, options: Options) -> io::Result<Arc<Socket>> {
        let claims = [narrowed(&path)];
        self.attachment
            .lock()
            .claim(&claims, None, &Purpose::OnLink(path.interface))?;
        let socket = self
            .stack
            .connect(self.now(), path, &[path.tuple.local_port], true, options);
        if !matches!(&socket, Ok(Some(socket)) if socket.report_end()) {
            self.attachment.lock().release(&claims, None);
        }
        Ok(socket?.ok_or(Errno::EADDRNOTAVAIL)?)
    }

    /// Sends the SYN from a port of the pool.
    fn dial(&self, path: Path, options: Options) -> io::Result<Arc<Socket>> {
        let (mut ports, mut reuse) = (self.ports.lock(), false);
        loop {
            let usable = self.usable_ports(&ports);
            reuse |= usable.len() >= AMPLE;
            if let Some(socket) = self
                .stack
                .connect(self.now(), path, &usable, reuse, options)?
            {
                return Ok(socket);
            }
            if let Err(error) = self.add_ports(&mut ports)
                && std::mem::replace(&mut reuse, true)
            {
                return Err(error);
            }
        }
    }

    /// Those that the switch gives to us. The answers to any other would go to another endpoint.
    fn usable_ports<'a>(&self, ports: &'a Ports) -> Cow<'a, [u16]> {
        let (refused, mut usable) = (self.refused_ports.lock(), Cow::from(&ports.numbers));
        if !refused.is_empty() {
            usable.to_mut().retain(|port| !refused.contains(port));
        }
        usable
    }

    fn add_ports(&self, ports: &mut Ports) -> io::Result<()> {
        let (before, mut failure) = (ports.numbers.len(), io::Error::from(Errno::EADDRNOTAVAIL));
        // One that another endpoint holds without a twin is skipped.
        for _ in 0..GROWTH.min(MAX_PORTS - before) {
            let claimed = reserve().map_err(io::Error::from).and_then(|(twin, port)| {
                let claims = wide(
                    Protocol::TCP,
                    &[Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()],
                    port,
                );
                self.attachment
                    .lock()
                    .claim(&claims, None, &Purpose::Dialling)
                    .map(|()| (twin, port))
            });
            match claimed {
                Ok((twin, port)) => {
                    ports.twins.push(twin);
                    ports.numbers.push(port);
                }
                Err(error) => failure = error,
            }
        }
        if ports.numbers.len() > before {
            Ok(())
        } else {
            Err(failure)
        }
    }
}
