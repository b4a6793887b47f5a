//! A listening port: its kernel twin, its claims, and its queue in the stack.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::task::{Poll, Waker, ready};

use nix::sys::socket::{
    self, AddressFamily, Backlog, SockFlag, SockType, SockaddrStorage, getsockopt, setsockopt,
    sockopt,
};
use usnet_devices::control::Claim;
use usnet_devices::os::{self, Context};

use super::endpoint::Purpose;
use super::{Driver, Token, ensure_usable, loopback, narrowed, wide};
use crate::stack::{Arrival, Listener, Socket};

/// Listens until it is dropped.
pub(crate) struct Listening {
    pub(crate) driver: &'static Driver,
    /// Holds the port in the kernel, and serves the peers that do not come through the switch.
    twin: Arc<TcpListener>,
    pub(crate) bound: SocketAddr,
    listener: Arc<Listener>,
    claims: Vec<Claim>,
}

pub(crate) enum Accepted {
    Wire(Arc<Socket>),
    Kernel(TcpStream, SocketAddr),
}

/// The kernel's listener, as std makes it, and if `shared` with `SO_REUSEPORT`.
pub(crate) fn kernel_listener(address: SocketAddr, shared: bool) -> io::Result<TcpListener> {
    if !shared {
        return TcpListener::bind(address);
    }
    let family = match address {
        SocketAddr::V4(_) => AddressFamily::Inet,
        SocketAddr::V6(_) => AddressFamily::Inet6,
    };
    let listener = socket::socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    setsockopt(&listener, sockopt::ReuseAddr, &true)?;
    setsockopt(&listener, sockopt::ReusePort, &true)?;
    socket::bind(listener.as_raw_fd(), &SockaddrStorage::from(address))?;
    socket::listen(&listener, Backlog::MAXALLOWABLE)?;
    Ok(listener.into())
}

impl Listening {
    pub(crate) fn bind(
        driver: &'static Driver,
        address: SocketAddr,
        shared: bool,
    ) -> io::Result<Self> {
        // First, so that without a daemon the kernel does not listen for even a moment.
        let is_own = driver.get_ready()?.contains(&address.ip().to_canonical());
        let mut attachment = driver.attachment.lock();
        driver.ensure_attached(&mut attachment)?;
        // The kernel cannot bind an address that is ours alone.
        let stand_in = SocketAddr::new(loopback(address.ip().to_canonical()), address.port());
        let twin = Arc::new(kernel_listener(
            if is_own { stand_in } else { address },
            shared,
        )?);
        twin.set_nonblocking(true)?;
        let mut bound = address;
        bound.set_port(twin.local_addr()?.port());
        let mut addresses = vec![bound.ip().to_canonical()];
        if matches!(addresses[0], IpAddr::V6(any) if any.is_unspecified())
            && !getsockopt(&*twin, sockopt::Ipv6V6Only)?
        {
            addresses.push(Ipv4Addr::UNSPECIFIED.into());
        }

        let claims = wide(&addresses, bound.port());
        if shared && claims.iter().any(|claim| attachment.has(claim)) {
            let why = "this process listens there already; share that listener between threads";
            return Err(io::Error::new(ErrorKind::AddrInUse, why));
        }
        let listener = driver.stack.listen(&addresses, bound.port());
        let claimed = attachment.claim(
            &claims,
            &Purpose::Listening {
                listener: Arc::clone(&listener),
                twin: Arc::clone(&twin),
                shared,
            },
        );
        let mut exposed: Vec<_> = driver.exposed.lock().iter().copied().collect();
        let shielded = is_own || exposed.is_empty();
        // A socket has one filter, so ours must repeat the daemon's.
        exposed.extend(attachment.endpoints.iter().map(|endpoint| endpoint.link));
        drop(attachment);
        let listening = Self {
            driver,
            bound,
            twin,
            listener,
            claims,
        };
        claimed?;
        // The switch lets us speak for an address only once we have claimed a port on it.
        driver.stack.announce(driver.now());
        if !shielded {
            os::shield(listening.twin.as_fd(), &exposed)
                .context("keeping the kernel's socket on this port from the wire")?;
        }
        driver
            .twins
            .lock()
            .insert(listening.token(), Arc::clone(&listening.listener));
        driver
            .poller
            .watch(listening.twin.as_fd(), listening.token())?;
        Ok(listening)
    }

    fn token(&self) -> u64 {
        Token::FIRST_TWIN + self.twin.as_raw_fd() as u64
    }

    pub(crate) fn poll_accept(&self, waker: &Waker) -> Poll<io::Result<Accepted>> {
        loop {
            ensure_usable()?;
            if let Arrival::Wire(socket) = ready!(self.listener.poll_accept(waker))? {
                return Poll::Ready(Ok(Accepted::Wire(socket)));
            }
            match self.twin.accept() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => {
                    // There may be more, and the poller reports only new ones.
                    self.listener.announce_twin();
                    return Poll::Ready(
                        result.map(|(stream, peer)| Accepted::Kernel(stream, peer)),
                    );
                }
            }
        }
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        // A forked child shares the poller and the connection to usnetd with its parent.
        if ensure_usable().is_err() {
            return;
        }
        let driver = self.driver;
        driver.poller.forget(self.twin.as_fd());
        driver.twins.lock().remove(&self.token());
        // Accepted connections live on, each under a claim of its own, so that the port is free
        // for another process at once.
        let mut attachment = driver.attachment.lock();
        for path in driver.stack.unlisten(driver.now(), &self.listener) {
            if let Err(error) =
                attachment.claim(&[narrowed(&path)], &Purpose::Surviving(path.interface))
            {
                tracing::error!("a connection is lost with its listener: {error}");
            }
        }
        attachment.release(&self.claims);
    }
}
