//! Outgoing connections: which stack carries one, and the pool of ports that ours draws on.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrIn, SockaddrIn6, sockopt};
use usnet_devices::os::network::Way;
use usnet_devices::packet::{Tuple, protocol};

use super::endpoint::Purpose;
use super::{Driver, loopback, wide};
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

pub(crate) enum Dialled {
    /// Its SYN has been sent.
    Ours(Arc<Socket>),
    /// It is the kernel's to make: the peer is on this host, or behind none of our devices.
    Kernel(SocketAddr),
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
    pub(crate) fn dial(&self, peer: SocketAddr) -> io::Result<Dialled> {
        let (remote, scope) = match peer {
            SocketAddr::V6(peer) if peer.ip().is_unicast_link_local() => match peer.scope_id() {
                0 => return Err(Errno::EINVAL.into()),
                scope => (IpAddr::V6(*peer.ip()), scope),
            },
            _ => (peer.ip().to_canonical(), 0),
        };
        let kernels = self.tables.lock().way_to(remote, scope);
        if matches!(kernels, Ok(Way::Local)) {
            return Ok(Dialled::Kernel(peer));
        }
        if self.get_ready()?.contains(&remote) {
            // Our own listeners' twins are there.
            return Ok(Dialled::Kernel(SocketAddr::new(
                loopback(remote),
                peer.port(),
            )));
        }
        let (interface, source) = match (self.stack.own_way(remote), kernels) {
            (Some(own), _) if !own.by_gateway => (own.interface, own.source),
            (_, Ok(Way::Out { interface, source })) if self.stack.has_link(interface) => {
                (interface, source)
            }
            (Some(own), _) => (own.interface, own.source),
            (None, way) => {
                way?;
                tracing::info!("the kernel connects to {peer}: none of our devices leads there");
                return Ok(Dialled::Kernel(peer));
            }
        };
        if peer.port() == 0 {
            return Err(Errno::ECONNREFUSED.into());
        }

        let tuple = Tuple {
            protocol: protocol::TCP,
            local: source,
            local_port: 0,
            remote,
            remote_port: peer.port(),
        };
        let mut ports = self.ports.lock();
        let (path, mut reuse) = (Path { interface, tuple }, false);
        loop {
            reuse |= ports.numbers.len() >= AMPLE;
            if let Some(socket) = self
                .stack
                .connect(self.now(), path, &ports.numbers, reuse)?
            {
                return Ok(Dialled::Ours(socket));
            }
            if let Err(error) = self.add_ports(&mut ports)
                && std::mem::replace(&mut reuse, true)
            {
                return Err(error);
            }
        }
    }

    fn add_ports(&self, ports: &mut Ports) -> io::Result<()> {
        let (before, mut failure) = (ports.numbers.len(), io::Error::from(Errno::EADDRNOTAVAIL));
        // One that another endpoint holds without a twin is skipped.
        for _ in 0..GROWTH.min(MAX_PORTS - before) {
            let claimed = reserve().map_err(io::Error::from).and_then(|(twin, port)| {
                let claims = wide(
                    &[Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()],
                    port,
                );
                self.attachment
                    .lock()
                    .claim(&claims, &Purpose::Dialling)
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
