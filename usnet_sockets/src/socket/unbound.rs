//! A socket before it listens, connects or receives datagrams. Until then it is a kernel socket, so
//! the kernel validates its options and allocates its port.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsFd;
use std::panic::RefUnwindSafe;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use nix::errno::Errno;
use parking_lot::Mutex;
use socket2::{Domain, SockRef, Type};
use usnet_stack::options::Options;

use super::pending;
use super::settings::check_timeout;
use super::stack::{Bound, ConnectOutcome, StackRef, UserStack, any, may_use_wire};
use super::traits::{Datagrams, Listener, Socket, Stream};
use super::watch::Waitable;

pub(crate) struct Unbound {
    pub(crate) stack: StackRef,
    kernel: socket2::Socket,
    ipv6: bool,
    options: Mutex<Options>,
    /// The address that the program bound, and our stack unless the kernel serves that address.
    bound: OnceLock<(SocketAddr, Option<Arc<dyn UserStack>>)>,
}

// No call runs the program's code while it holds the lock.
impl RefUnwindSafe for Unbound {}

impl Unbound {
    pub(crate) fn new(stack: &StackRef, ipv6: bool, kind: Type) -> io::Result<Self> {
        let domain = if ipv6 { Domain::IPV6 } else { Domain::IPV4 };
        Ok(Self {
            stack: stack.clone(),
            kernel: socket2::Socket::new(domain, kind, None)?,
            ipv6,
            options: Mutex::default(),
            bound: OnceLock::new(),
        })
    }

    pub(crate) fn bind(&self, mut address: SocketAddr) -> io::Result<()> {
        let user_stack = self.stack.for_address(address)?;
        if let Some(user_stack) = &user_stack {
            pending::wait(user_stack.attachment(None)?, self.is_nonblocking())?;
        }
        let shadow = (user_stack.as_ref()).map_or(Ok(address), |it| it.shadow_address(address))?;
        self.kernel.bind(&shadow.into())?;
        address.set_port(self.local_addr()?.port());
        self.bound.get_or_init(|| (address, user_stack));
        Ok(())
    }

    pub(crate) fn is_nonblocking(&self) -> bool {
        self.options.lock().nonblocking
    }

    /// What [`Self::connect`] would wait for first.
    #[cfg(feature = "tokio")]
    pub(crate) fn before_connect(&self, peer: SocketAddr) -> io::Result<pending::Pending> {
        self.stack
            .before_connect(self.bound.get().map(|bound| bound.0), peer)
    }

    /// Binds to the wildcard address if need be. The stack is `None` for a kernel socket.
    fn into_bound(self) -> io::Result<(Bound, Option<Arc<dyn UserStack>>)> {
        if self.bound.get().is_none() {
            self.bind(any(self.ipv6))?;
        }
        let (address, user_stack) = self.bound.into_inner().ok_or(Errno::EINVAL)?;
        let bound = Bound {
            shadow: self.kernel,
            address,
            options: self.options.into_inner(),
            is_inherited: false,
        };
        Ok((bound, user_stack))
    }

    /// This and [`Self::into_datagrams`] do not wait for their [claims](Socket::pending).
    pub(crate) fn listen(self, backlog: u32) -> io::Result<Arc<dyn Listener>> {
        match self.into_bound()? {
            (bound, Some(user_stack)) => user_stack.listen(bound, backlog as usize),
            (Bound { shadow, .. }, None) => {
                shadow.listen(backlog.try_into().unwrap_or(i32::MAX))?;
                Ok(Arc::new(TcpListener::from(shadow)))
            }
        }
    }

    pub(crate) fn into_datagrams(self) -> io::Result<Arc<dyn Datagrams>> {
        match self.into_bound()? {
            (bound, Some(user_stack)) => user_stack.bind_udp(bound),
            (Bound { shadow, .. }, None) => Ok(Arc::new(UdpSocket::from(shadow))),
        }
    }

    pub(crate) fn connect(
        self,
        mut peer: SocketAddr,
        timeout: Option<Duration>,
    ) -> io::Result<Arc<dyn Stream>> {
        check_timeout(timeout)?;
        // As in socket2, a `connect` with a timeout leaves the socket in blocking mode.
        if timeout.is_some() {
            (&self as &dyn Socket).set_nonblocking(false)?;
        }
        let (options, from) = (*self.options.lock(), self.bound.get().map(|bound| bound.0));
        let only_v6 = self.ipv6 && self.kernel.only_v6()?;
        if self.ipv6 == peer.is_ipv6()
            && may_use_wire(from.unwrap_or(any(self.ipv6)), only_v6, peer)
            && let Some(user_stack) = self.stack.user_stack()?
        {
            let from = from.map(|address| (address, &self.kernel));
            match user_stack.connect(peer, from, options, timeout)? {
                ConnectOutcome::Ours(stream) => return Ok(stream),
                ConnectOutcome::Kernel(instead) => peer = instead,
            }
        }
        let outcome = match timeout {
            Some(timeout) => match self.kernel.connect_timeout(&peer.into(), timeout) {
                // socket2's own timeout has no errno, and another text than std's.
                Err(error)
                    if error.kind() == ErrorKind::TimedOut && error.raw_os_error().is_none() =>
                {
                    Err(timed_out())
                }
                outcome => outcome,
            },
            None => loop {
                let outcome = self.kernel.connect(&peer.into());
                let errno = outcome.as_ref().err().and_then(io::Error::raw_os_error);
                match errno.map(Errno::from_raw) {
                    Some(Errno::EINTR) => {}
                    Some(Errno::EINPROGRESS) if options.nonblocking => break Ok(()),
                    Some(Errno::EISCONN) => break Ok(()),
                    _ => break outcome,
                }
            },
        };
        outcome.map(|()| Arc::new(TcpStream::from(self.kernel)) as _)
    }
}

/// Connects with default options. Unlike [`Unbound::connect`], it opens no fd if our stack is used.
pub(crate) fn connect(
    stack: &StackRef,
    mut peer: SocketAddr,
    nonblocking: bool,
    timeout: Option<Duration>,
) -> io::Result<Arc<dyn Stream>> {
    check_timeout(timeout)?;
    if may_use_wire(any(peer.is_ipv6()), false, peer)
        && let Some(user_stack) = stack.user_stack()?
    {
        let options = Options {
            nonblocking,
            ..Options::default()
        };
        match user_stack.connect(peer, None, options, timeout)? {
            ConnectOutcome::Ours(stream) => return Ok(stream),
            ConnectOutcome::Kernel(instead) => peer = instead,
        }
    }
    let socket = Unbound::new(&StackRef::Kernel, peer.is_ipv6(), Type::STREAM)?;
    (&socket as &dyn Socket).set_nonblocking(nonblocking)?;
    socket.connect(peer, timeout)
}

/// A bound socket with default options, as std makes one.
fn bound(
    stack: &StackRef,
    address: SocketAddr,
    kind: Type,
    nonblocking: bool,
) -> io::Result<Unbound> {
    let socket = Unbound::new(stack, address.is_ipv6(), kind)?;
    if kind == Type::STREAM {
        socket.kernel.set_reuse_address(true)?;
    }
    if nonblocking {
        (&socket as &dyn Socket).set_nonblocking(true)?;
    }
    socket.bind(address).map(|()| socket)
}

/// Listens with default options. It does not wait for the [claim](Socket::pending).
pub(crate) fn listen(
    stack: &StackRef,
    address: SocketAddr,
    nonblocking: bool,
) -> io::Result<Arc<dyn Listener>> {
    bound(stack, address, Type::STREAM, nonblocking)?.listen(u32::MAX)
}

/// Binds a UDP socket with default options. It does not wait for the [claim](Socket::pending).
pub(crate) fn bind_udp(
    stack: &StackRef,
    address: SocketAddr,
    nonblocking: bool,
) -> io::Result<Arc<dyn Datagrams>> {
    let open = || bound(stack, address, Type::DGRAM, nonblocking);
    let Some(user_stack) = stack.for_address(address)?.filter(|_| address.port() == 0) else {
        return open()?.into_datagrams();
    };
    let socket = user_stack.bind_any_udp(address, &|| Ok(open()?.into_bound()?.0))?;
    // It may have been opened for an earlier call.
    socket.configure(&mut |options| options.nonblocking = nonblocking)?;
    Ok(socket)
}

/// The error that std's `connect_timeout` returns when it times out.
pub(crate) fn timed_out() -> io::Error {
    io::Error::new(ErrorKind::TimedOut, "connection timed out")
}

impl Socket for Unbound {
    fn waitable(&self) -> Waitable<'_> {
        Waitable::Descriptor(self.kernel.as_fd())
    }

    fn kernel(&self) -> Option<SockRef<'_>> {
        Some((&self.kernel).into())
    }

    fn configure(&self, change: &mut dyn FnMut(&mut Options)) -> io::Result<()> {
        change(&mut self.options.lock());
        Ok(())
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        match self.bound.get() {
            Some(&(address, _)) => Ok(address),
            None => Ok((self.kernel.local_addr()?.as_socket()).ok_or(Errno::EAFNOSUPPORT)?),
        }
    }
}
