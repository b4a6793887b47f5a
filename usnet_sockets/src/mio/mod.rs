//! The sockets of [`mio::net`], as event sources for a [`mio::Poll`].
//!
//! Each derefs to the blocking type of the same name, which has the other calls. As with mio's own,
//! make a call until it fails with `WouldBlock` before waiting for the next event. The events for
//! our stack's sockets say only whether they are readable or writable, and the call finds an error
//! or the end of the stream. Each interest in such a socket takes an eventfd.
//!
//! ```no_run
//! use mio::{Events, Interest, Poll, Token};
//! use usnet_sockets::mio::TcpListener; // was mio::net::TcpListener
//!
//! let (mut poll, mut listener) = (Poll::new()?, TcpListener::bind("[::]:8080".parse()?)?);
//! poll.registry().register(&mut listener, Token(0), Interest::READABLE)?;
//! poll.poll(&mut Events::with_capacity(16), None)?;
//! while let Ok((_stream, peer)) = listener.accept() {
//!     println!("{peer} has come");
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
        #[doc = concat!("As [`mio::net::", stringify!($name), "`].")]
        pub struct $name {
            #[cfg(target_os = "linux")]
            eventfds: EventFdSource,
            socket: crate::$name,
        }

        impl $name {
            /// Takes over a socket of this crate, which must be non-blocking.
            pub fn from_std(socket: crate::$name) -> $name {
                Self {
                    #[cfg(target_os = "linux")]
                    eventfds: EventFdSource::new(socket.$inner.clone()),
                    socket,
                }
            }

            fn nonblocking(socket: crate::$name) -> io::Result<Self> {
                socket.set_nonblocking(true).map(|()| Self::from_std(socket))
            }

            /// Makes the call on its descriptor, or on what stands in for one.
            fn with_source(
                &mut self,
                call: impl FnOnce(&mut dyn Source) -> io::Result<()>,
            ) -> io::Result<()> {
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
    /// As [`crate::TcpListener::bind`].
    pub fn bind(addr: SocketAddr) -> io::Result<TcpListener> {
        Self::nonblocking(crate::TcpListener::bind(addr)?)
    }

    /// Takes a connection that is waiting, or fails with `WouldBlock`.
    pub fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        let (stream, peer) = self.socket.accept()?;
        Ok((TcpStream::nonblocking(stream)?, peer))
    }
}

impl TcpStream {
    /// Begins to connect. It becomes writable when the handshake is over, and `take_error` says
    /// whether that has failed.
    pub fn connect(addr: SocketAddr) -> io::Result<TcpStream> {
        let connecting = crate::socket::connect(&GLOBAL_STACK, addr, true, None)?;
        Ok(Self::from_std(crate::TcpStream(connecting)))
    }
}

impl UdpSocket {
    /// Whether it leaves IPv4 alone.
    pub fn only_v6(&self) -> io::Result<bool> {
        self.socket.socket().ask(|kernel| kernel.only_v6())
    }

    /// As [`crate::UdpSocket::bind`].
    pub fn bind(addr: SocketAddr) -> io::Result<UdpSocket> {
        Self::nonblocking(crate::UdpSocket::bind(addr)?)
    }
}

crate::blocking::impl_read_and_write!(TcpStream, &TcpStream);
