//! Replacements for the sockets of [`mio::net`]. They are event sources for a [`mio::Poll`].
//!
//! Each type dereferences to this crate's blocking type of the same name, which has the remaining
//! methods. As with mio's own sockets, repeat a call until it fails with `WouldBlock` before
//! waiting for the next event.
//!
//! For a socket on the userspace stack, an event says only "readable" or "writable"; the next call
//! reports any error or end of file. Each registered direction uses one eventfd, and each thread keeps up
//! to 32 of them for its next sockets.
//!
//! ```no_run
//! use mio::{Events, Interest, Poll, Token};
//! use usnet_sockets::mio::TcpListener; // was mio::net::TcpListener
//!
//! let (mut poll, mut listener) = (Poll::new()?, TcpListener::bind("[::]:8080".parse()?)?);
//! poll.registry().register(&mut listener, Token(0), Interest::READABLE)?;
//! poll.poll(&mut Events::with_capacity(16), None)?;
//! while let Ok((_stream, peer)) = listener.accept() {
//!     println!("connection from {peer}");
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#[cfg(target_os = "linux")]
mod eventfd;

use std::fmt;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::SocketAddr;
use std::ops::Deref;
use std::os::fd::AsRawFd;

use mio::event::Source;
pub use mio::net::{UnixDatagram, UnixListener, UnixStream};
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

use crate::global::GLOBAL_STACK;
use crate::socket::Waitable;
#[cfg(target_os = "linux")]
use eventfd::EventFdSource;

macro_rules! sources {
    ($($name:ident . $inner:tt),+) => {$(
        #[doc = concat!("A non-blocking socket, like [`mio::net::", stringify!($name), "`].")]
        pub struct $name {
            #[cfg(target_os = "linux")]
            eventfds: EventFdSource,
            socket: crate::$name,
        }

        impl $name {
            /// Converts one of this crate's sockets. It must already be in non-blocking mode.
            pub fn from_std(socket: crate::$name) -> $name {
                Self {
                    #[cfg(target_os = "linux")]
                    eventfds: EventFdSource::new(socket.$inner.clone()),
                    socket,
                }
            }

            /// Passes `call` the kernel socket's fd, or the eventfds that stand in for our socket.
            fn with_source(&mut self, call: impl FnOnce(&mut dyn Source) -> io::Result<()>) -> io::Result<()> {
                match self.socket.socket().waitable() {
                    Waitable::Descriptor(descriptor) => call(&mut SourceFd(&descriptor.as_raw_fd())),
                    #[cfg(target_os = "linux")]
                    Waitable::Ours(_) => call(&mut self.eventfds),
                    #[cfg(not(target_os = "linux"))]
                    Waitable::Ours(_) => Err(io::ErrorKind::Unsupported.into()),
                }
            }
        }

        impl Source for $name {
            fn register(&mut self, registry: &Registry, token: Token, interests: Interest) -> io::Result<()> {
                self.with_source(|source| source.register(registry, token, interests))
            }

            fn reregister(&mut self, registry: &Registry, token: Token, interests: Interest) -> io::Result<()> {
                self.with_source(|source| source.reregister(registry, token, interests))
            }

            fn deregister(&mut self, registry: &Registry) -> io::Result<()> {
                self.with_source(|source| source.deregister(registry))
            }
        }

        impl Deref for $name {
            type Target = crate::$name;

            fn deref(&self) -> &crate::$name {
                &self.socket
            }
        }

        impl From<$name> for crate::$name {
            fn from(source: $name) -> Self {
                source.socket
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.socket.fmt(f)
            }
        }
    )+};
}

sources!(TcpListener.0, TcpStream.0, UdpSocket.inner);

impl TcpListener {
    /// Binds to `addr` and listens; see [`crate::TcpListener::bind`]. If usnetd has not answered within
    /// 100 ms, it returns a listener that starts to accept later, or then reports why it cannot.
    pub fn bind(addr: SocketAddr) -> io::Result<TcpListener> {
        let listener = crate::socket::listen(&GLOBAL_STACK, addr, true)?;
        crate::TcpListener::claimed(listener, true).map(Self::from_std)
    }

    /// Accepts a connection, or fails with `WouldBlock` if none is waiting.
    pub fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        let (stream, peer) = self.socket.accept()?;
        stream.set_nonblocking(true)?;
        Ok((TcpStream::from_std(stream), peer))
    }
}

impl TcpStream {
    /// Starts to connect. The stream becomes writable when the handshake has finished, and
    /// `take_error` then tells whether it failed.
    pub fn connect(addr: SocketAddr) -> io::Result<TcpStream> {
        let connecting = crate::socket::connect(&GLOBAL_STACK, addr, true, None)?;
        Ok(Self::from_std(crate::TcpStream(connecting)))
    }
}

impl UdpSocket {
    /// Returns whether the socket is restricted to IPv6 (`IPV6_V6ONLY`).
    pub fn only_v6(&self) -> io::Result<bool> {
        self.socket.socket().ask(|kernel| kernel.only_v6())
    }

    /// Creates a socket bound to `addr`; see [`crate::UdpSocket::bind`]. If usnetd has not answered
    /// within 100 ms, it returns a socket that becomes writable later.
    pub fn bind(addr: SocketAddr) -> io::Result<UdpSocket> {
        let socket = crate::socket::bind_udp(&GLOBAL_STACK, addr, true)?;
        crate::UdpSocket::claimed(socket, GLOBAL_STACK, true).map(Self::from_std)
    }
}

crate::blocking::impl_read_and_write!(TcpStream, &TcpStream);
