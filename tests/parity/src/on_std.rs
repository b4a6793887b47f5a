//! The scenarios on std, socket2, Tokio and mio. The adapters here give socket2 the method names of
//! `usnet_sockets`.

use std::io;
use std::net::{self, SocketAddr};
use std::ops::Deref;
use std::os::fd::AsFd;
use std::thread::sleep as idle;
use std::time::Duration;

use mio::net as mio_net;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::net as tokio_net;

#[path = "scenarios/mod.rs"]
pub(crate) mod scenarios;

fn options(socket: &impl AsFd) -> SockRef<'_> {
    socket.into()
}

fn poll_state(socket: &impl AsFd) -> [bool; 5] {
    // nix does not know POLLRDHUP, and `revents` is `None` when it is set. So it gets its own entry.
    let rdhup = PollFlags::from_bits_retain(nix::libc::POLLRDHUP);
    let mut entries = [PollFlags::POLLIN | PollFlags::POLLOUT, rdhup]
        .map(|flags| PollFd::new(socket.as_fd(), flags));
    poll(&mut entries, PollTimeout::ZERO).unwrap();
    let has = |flag| entries[0].revents().unwrap().contains(flag);
    [
        has(PollFlags::POLLIN),
        has(PollFlags::POLLOUT),
        entries[1].revents().is_none(),
        has(PollFlags::POLLHUP),
        has(PollFlags::POLLERR),
    ]
}

macro_rules! unbound {
    ($($name:ident $kind:expr),+) => {$(
        struct $name(Socket);

        impl $name {
            fn new_v4() -> io::Result<Self> {
                Socket::new(Domain::IPV4, $kind, None).map(Self)
            }

            fn new_v6() -> io::Result<Self> {
                Socket::new(Domain::IPV6, $kind, None).map(Self)
            }
        }

        impl Deref for $name {
            type Target = Socket;

            fn deref(&self) -> &Socket {
                &self.0
            }
        }
    )+};
}

unbound!(TcpSocket Type::STREAM, UnboundUdpSocket Type::DGRAM);

impl TcpSocket {
    fn bind(&self, address: SocketAddr) -> io::Result<()> {
        self.0.bind(&address.into())
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.0.local_addr()?.as_socket().unwrap())
    }

    fn set_nodelay(&self, on: bool) -> io::Result<()> {
        self.0.set_tcp_nodelay(on)
    }

    fn set_ttl(&self, ttl: u32) -> io::Result<()> {
        self.0.set_ttl_v4(ttl)
    }

    fn nodelay(&self) -> io::Result<bool> {
        self.0.tcp_nodelay()
    }

    fn ttl(&self) -> io::Result<u32> {
        self.0.ttl_v4()
    }

    fn set_zero_linger(&self) -> io::Result<()> {
        self.0.set_linger(Some(Duration::ZERO))
    }

    fn listen(self, backlog: u32) -> io::Result<net::TcpListener> {
        self.0.listen(backlog as i32).map(|()| self.0.into())
    }

    fn connect(self, peer: SocketAddr) -> io::Result<net::TcpStream> {
        match self.0.connect(&peer.into()) {
            Err(error) if error.raw_os_error() != Some(nix::libc::EINPROGRESS) => Err(error),
            _ => Ok(self.0.into()),
        }
    }

    fn connect_timeout(self, peer: SocketAddr, timeout: Duration) -> io::Result<net::TcpStream> {
        self.0
            .connect_timeout(&peer.into(), timeout)
            .map(|()| self.0.into())
    }
}

impl UnboundUdpSocket {
    fn bind(self, address: SocketAddr) -> io::Result<net::UdpSocket> {
        self.0.bind(&address.into()).map(|()| self.0.into())
    }
}
