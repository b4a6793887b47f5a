//! `TcpStream`.

use std::fmt;
use std::io::{self, Read, Write};
use std::net::{self, IpAddr, Shutdown, SocketAddr, SocketAddrV6, ToSocketAddrs};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::task::{Poll, Waker};

use nix::sys::socket::{getsockopt, setsockopt, sockopt};

use super::{each_address, is_loopback};
use crate::TcpKeepalive;
use crate::driver::{Dialled, Driver, block_on, ensure_usable};
use crate::stack::{Instant, Options, Socket, Stack};

/// A TCP connection, as [`std::net::TcpStream`]. It is closed when its last handle is dropped.
pub struct TcpStream(Inner);

enum Inner {
    Kernel(net::TcpStream),
    Switched(Arc<Switched>),
}

struct Switched {
    driver: &'static Driver,
    socket: Arc<Socket>,
    /// Whether the program sees an IPv6 socket, on which IPv4 addresses appear mapped.
    ipv6: bool,
}

impl Switched {
    fn call<T>(&self, call: impl FnOnce(&Stack, Instant, &Socket) -> T) -> io::Result<T> {
        ensure_usable()?;
        let result = call(&self.driver.stack, self.driver.now(), &self.socket);
        // The process may have begun to exit, and closed the socket, in between.
        ensure_usable().map(|()| result)
    }

    fn wait<T>(
        &self,
        mut poll: impl FnMut(&Stack, Instant, &Socket, &Waker) -> Poll<io::Result<T>>,
    ) -> io::Result<T> {
        block_on(|waker| self.call(|stack, now, socket| poll(stack, now, socket, waker))?)
    }

    fn configure<T>(&self, change: impl FnOnce(&mut Options) -> T) -> io::Result<T> {
        self.call(|stack, now, socket| stack.configure(now, socket, change))
    }

    fn address(&self, address: IpAddr, port: u16) -> SocketAddr {
        match address {
            IpAddr::V4(address) if self.ipv6 => (address.to_ipv6_mapped(), port).into(),
            IpAddr::V6(address) if address.is_unicast_link_local() => {
                SocketAddrV6::new(address, port, 0, self.socket.path.interface).into()
            }
            address => (address, port).into(),
        }
    }
}

impl Drop for Switched {
    fn drop(&mut self) {
        if self.call(Stack::close).is_err() {
            // In a forked child, freeing its buffers could wait for a thread that is not there.
            std::mem::forget(Arc::clone(&self.socket));
        }
    }
}

impl TcpStream {
    pub(super) fn kernel(stream: net::TcpStream) -> Self {
        Self(Inner::Kernel(stream))
    }

    pub(super) fn switched(driver: &'static Driver, socket: Arc<Socket>, ipv6: bool) -> Self {
        Self(Inner::Switched(Arc::new(Switched {
            driver,
            socket,
            ipv6,
        })))
    }

    /// Connects to the first of the addresses that accepts.
    ///
    /// The kernel's routes decide how: through `usnetd` where they lead out of one of its
    /// interfaces, and otherwise, as for this host's own addresses, by a kernel socket.
    ///
    /// # Errors
    ///
    /// Those of [`std::net::TcpStream::connect`]. For a peer on another host, also one that names
    /// `usnetd` and its control socket if the daemon cannot be reached.
    pub fn connect<A: ToSocketAddrs>(addr: A) -> io::Result<TcpStream> {
        each_address(addr, |peer| {
            if is_loopback(peer) || peer.ip().to_canonical().is_unspecified() {
                return net::TcpStream::connect(peer).map(Self::kernel);
            }
            let driver = Driver::get()?;
            match driver.dial(peer)? {
                Dialled::Kernel(peer) => net::TcpStream::connect(peer).map(Self::kernel),
                Dialled::Ours(socket) => {
                    let ipv6 = peer.is_ipv6();
                    let ours = Switched {
                        driver,
                        socket,
                        ipv6,
                    };
                    ours.wait(|stack, _, socket, waker| stack.poll_connected(socket, waker))?;
                    Ok(Self(Inner::Switched(Arc::new(ours))))
                }
            }
        })
    }

    /// The address of the other end.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        match &self.0 {
            Inner::Kernel(stream) => stream.peer_addr(),
            Inner::Switched(ours) => {
                let tuple = &ours.socket.path.tuple;
                Ok(ours.address(tuple.remote, tuple.remote_port))
            }
        }
    }

    /// The address of this end.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        match &self.0 {
            Inner::Kernel(stream) => stream.local_addr(),
            Inner::Switched(ours) => {
                let tuple = &ours.socket.path.tuple;
                Ok(ours.address(tuple.local, tuple.local_port))
            }
        }
    }

    /// Ends reading, writing or both, for all handles, and wakes the threads that are blocked in
    /// them. What was written before is still sent.
    pub fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        match &self.0 {
            Inner::Kernel(stream) => stream.shutdown(how),
            Inner::Switched(ours) => {
                ours.call(|stack, now, socket| stack.shutdown(now, socket, how))?
            }
        }
    }

    /// Turns Nagle's algorithm off, so that a small write does not wait for the one before it to be
    /// acknowledged; or on again.
    pub fn set_nodelay(&self, nodelay: bool) -> io::Result<()> {
        match &self.0 {
            Inner::Kernel(stream) => stream.set_nodelay(nodelay),
            Inner::Switched(ours) => ours.configure(|options| options.nodelay = nodelay),
        }
    }

    /// Whether Nagle's algorithm is off. At first it is on.
    pub fn nodelay(&self) -> io::Result<bool> {
        match &self.0 {
            Inner::Kernel(stream) => stream.nodelay(),
            Inner::Switched(ours) => ours.configure(|options| options.nodelay),
        }
    }

    /// Turns keep-alive on or off. With it, an idle connection fails with `TimedOut` if the peer
    /// has gone.
    pub fn set_keepalive(&self, keepalive: bool) -> io::Result<()> {
        match &self.0 {
            Inner::Kernel(stream) => Ok(setsockopt(stream, sockopt::KeepAlive, &keepalive)?),
            Inner::Switched(ours) => {
                ours.configure(|options| options.keepalive.enabled = keepalive)
            }
        }
    }

    /// Whether keep-alive is on. At first it is off.
    pub fn keepalive(&self) -> io::Result<bool> {
        match &self.0 {
            Inner::Kernel(stream) => Ok(getsockopt(stream, sockopt::KeepAlive)?),
            Inner::Switched(ours) => ours.configure(|options| options.keepalive.enabled),
        }
    }

    /// Turns keep-alive on, with these times.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if one is out of its range. Then nothing is changed.
    pub fn set_tcp_keepalive(&self, params: &TcpKeepalive) -> io::Result<()> {
        params.check()?;
        match &self.0 {
            Inner::Kernel(stream) => params.apply_in_kernel(stream),
            Inner::Switched(ours) => ours.configure(|options| params.apply(options)),
        }
    }

    /// Another handle on the same connection.
    pub fn try_clone(&self) -> io::Result<TcpStream> {
        Ok(Self(match &self.0 {
            Inner::Kernel(stream) => Inner::Kernel(stream.try_clone()?),
            Inner::Switched(ours) => Inner::Switched(Arc::clone(ours)),
        }))
    }
}

impl Read for &TcpStream {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        match &self.0 {
            Inner::Kernel(stream) => (&*stream).read(buf),
            Inner::Switched(ours) => {
                ours.wait(|stack, now, socket, waker| stack.poll_read(now, socket, buf, waker))
            }
        }
    }
}

impl Write for &TcpStream {
    /// Blocks until all of `buf` is in the socket's buffer, as a kernel socket does.
    fn write(&mut self, buf: &[u8]) -> io::Result<usize> {
        let mut written = 0;
        match &self.0 {
            Inner::Kernel(stream) => (&*stream).write(buf),
            Inner::Switched(ours) => ours.wait(|stack, now, socket, waker| {
                stack.poll_write_all(now, socket, buf, &mut written, waker)
            }),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for TcpStream {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        (&*self).read(buf)
    }
}

impl Write for TcpStream {
    fn write(&mut self, buf: &[u8]) -> io::Result<usize> {
        (&*self).write(buf)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for TcpStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("TcpStream");
        for (name, address) in [("addr", self.local_addr()), ("peer", self.peer_addr())] {
            if let Ok(address) = address {
                fields.field(name, &address);
            }
        }
        fields.finish()
    }
}

// As std's: no call runs the program's code while it holds a lock.
impl UnwindSafe for TcpStream {}
impl RefUnwindSafe for TcpStream {}
