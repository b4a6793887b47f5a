//! A socket before it listens, connects or gets datagrams. Until then it is a kernel socket, which
//! checks the options and allots the port.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsFd;
use std::panic::RefUnwindSafe;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::io::Errno;
use socket2::{Domain, SockRef, Type};

use super::{
    Bound, Carrier, Datagrams, Dialled, Listener, Socket, Stream, Waitable, is_loopback, may_cross,
};
use crate::Stack;
use crate::options::Options;

pub(crate) struct Unbound {
    pub(crate) stack: Stack,
    kernel: socket2::Socket,
    ipv6: bool,
    options: Mutex<Options>,
    /// The program's address, and the stack unless the socket stays the kernel's.
    bound: OnceLock<(SocketAddr, Option<Arc<dyn Carrier>>)>,
}

// No call runs the program's code while it holds the lock.
impl RefUnwindSafe for Unbound {}

impl Unbound {
    pub(crate) fn new(stack: &Stack, ipv6: bool, kind: Type) -> io::Result<Self> {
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
        let carrier = match is_loopback(address) {
            true => None,
            false => self.stack.carrier()?,
        };
        let twin = carrier
            .as_ref()
            .map_or(Ok(address), |ours| ours.twin_address(address))?;
        self.kernel.bind(&twin.into())?;
        address.set_port(self.local_addr()?.port());
        self.bound.get_or_init(|| (address, carrier));
        Ok(())
    }

    /// Its stack, unless it stays the kernel's.
    fn into_bound(self) -> io::Result<(Bound, Option<Arc<dyn Carrier>>)> {
        if self.bound.get().is_none() {
            self.bind(any(self.ipv6))?;
        }
        let (address, carrier) = self.bound.into_inner().ok_or(Errno::INVAL)?;
        let (twin, options) = (self.kernel, self.options.into_inner());
        Ok((
            Bound {
                twin,
                address,
                options,
            },
            carrier,
        ))
    }

    pub(crate) fn listen(self, backlog: u32) -> io::Result<Arc<dyn Listener>> {
        match self.into_bound()? {
            (bound, Some(carrier)) => carrier.listen(bound, backlog as usize),
            (Bound { twin, .. }, None) => {
                twin.listen(backlog.try_into().unwrap_or(i32::MAX))?;
                Ok(Arc::new(TcpListener::from(twin)))
            }
        }
    }

    pub(crate) fn into_datagrams(self) -> io::Result<Arc<dyn Datagrams>> {
        match self.into_bound()? {
            (bound, Some(carrier)) => carrier.bind_udp(bound),
            (Bound { twin, .. }, None) => Ok(Arc::new(UdpSocket::from(twin))),
        }
    }

    pub(crate) fn connect(
        self,
        mut peer: SocketAddr,
        timeout: Option<Duration>,
    ) -> io::Result<Arc<dyn Stream>> {
        if timeout == Some(Duration::ZERO) {
            return Err(zero_timeout());
        }
        // As socket2 does.
        if timeout.is_some() {
            (&self as &dyn Socket).set_nonblocking(false)?;
        }
        let (options, from) = (*self.options.lock(), self.bound.get().map(|bound| bound.0));
        let only_v6 = self.ipv6 && self.kernel.only_v6()?;
        if self.ipv6 == peer.is_ipv6()
            && may_cross(from.unwrap_or(any(self.ipv6)), only_v6, peer)
            && let Some(carrier) = self.stack.carrier()?
        {
            let from = from.map(|address| (address, &self.kernel));
            match carrier.dial(peer, from, options, timeout)? {
                Dialled::Ours(stream) => return Ok(stream),
                Dialled::Kernel(instead) => peer = instead,
            }
        }
        let outcome = match timeout {
            Some(timeout) => self
                .kernel
                .connect_timeout(&peer.into(), timeout)
                .map_err(|error| {
                    let is_ours =
                        error.kind() == ErrorKind::TimedOut && error.raw_os_error().is_none();
                    if is_ours { timed_out() } else { error }
                }),
            None => Ok(
                rustix::io::retry_on_intr(|| rustix::net::connect(&self.kernel, &peer)).or_else(
                    |error| match error {
                        Errno::INPROGRESS if options.nonblocking => Ok(()),
                        Errno::ISCONN => Ok(()),
                        error => Err(error),
                    },
                )?,
            ),
        };
        outcome.map(|()| Arc::new(TcpStream::from(self.kernel)) as _)
    }
}

/// Connects without options. Unless the kernel is to carry it, that takes no descriptor.
pub(crate) fn connect(
    stack: &Stack,
    mut peer: SocketAddr,
    nonblocking: bool,
    timeout: Option<Duration>,
) -> io::Result<Arc<dyn Stream>> {
    if timeout == Some(Duration::ZERO) {
        return Err(zero_timeout());
    }
    if may_cross(any(peer.is_ipv6()), false, peer)
        && let Some(carrier) = stack.carrier()?
    {
        let options = Options {
            nonblocking,
            ..Options::default()
        };
        match carrier.dial(peer, None, options, timeout)? {
            Dialled::Ours(stream) => return Ok(stream),
            Dialled::Kernel(instead) => peer = instead,
        }
    }
    let socket = Unbound::new(&Stack::KERNEL, peer.is_ipv6(), Type::STREAM)?;
    (&socket as &dyn Socket).set_nonblocking(nonblocking)?;
    socket.connect(peer, timeout)
}

/// In std's words, as is the next.
pub(crate) fn timed_out() -> io::Error {
    io::Error::new(ErrorKind::TimedOut, "connection timed out")
}

pub(super) fn zero_timeout() -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, "cannot set a 0 duration timeout")
}

fn any(ipv6: bool) -> SocketAddr {
    match ipv6 {
        true => (Ipv6Addr::UNSPECIFIED, 0).into(),
        false => (Ipv4Addr::UNSPECIFIED, 0).into(),
    }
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
            None => Ok(self
                .kernel
                .local_addr()?
                .as_socket()
                .ok_or(Errno::AFNOSUPPORT)?),
        }
    }

    fn take_error(&self) -> io::Result<Option<io::Error>> {
        self.kernel.take_error()
    }
}
