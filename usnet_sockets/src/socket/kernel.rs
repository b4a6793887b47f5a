//! The kernel's sockets, for local peers and for `USNET_SOCKETS=host`.

use std::cell::Cell;
use std::io::ErrorKind::{Interrupted, WouldBlock};
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use socket2::SockRef;

use super::{Datagrams, Group, Listener, Socket, Stream, Waitable};
use crate::events::Events;
use crate::fd;

/// Large enough for any datagram.
const SCRATCH_LEN: usize = 65_536;
/// A writable socket accepts this many bytes without blocking, unless `SO_SNDBUF` is tiny.
const NO_COPY_WRITE_LEN: usize = 4096;

/// Runs `work` on a thread-local buffer of `len` bytes, but at most [`SCRATCH_LEN`].
fn with_scratch<T>(len: usize, work: impl FnOnce(&mut [u8]) -> T) -> T {
    thread_local!(static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });
    let mut scratch = SCRATCH.try_with(Cell::take).unwrap_or_default();
    let len = len.min(SCRATCH_LEN);
    scratch.resize(scratch.len().max(len), 0);
    let result = work(&mut scratch[..len]);
    let _ = SCRATCH.try_with(|place| place.set(scratch));
    result
}

macro_rules! impl_socket {
    ($($kind:ty),+) => {$(
        impl Socket for $kind {
            fn waitable(&self) -> Waitable<'_> {
                Waitable::Descriptor(self.as_fd())
            }

            fn kernel(&self) -> Option<SockRef<'_>> {
                Some(self.into())
            }

            fn local_addr(&self) -> io::Result<SocketAddr> {
                self.local_addr()
            }
        }
    )+};
}

impl_socket!(TcpStream, TcpListener, UdpSocket);

impl Stream for TcpStream {
    fn duplicate(self: Arc<Self>) -> io::Result<Arc<dyn Stream>> {
        Ok(Arc::new(self.try_clone()?))
    }

    fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.peer_addr()
    }

    fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        self.shutdown(how)
    }

    fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Read::read(&mut &*self, buffer)
    }

    fn read_vectored(&self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        Read::read_vectored(&mut &*self, buffers)
    }

    #[cfg(feature = "tokio")]
    fn read_into(&self, limit: usize, put: &mut dyn FnMut(&[u8])) -> io::Result<usize> {
        with_scratch(limit, |buffer| {
            Stream::read(self, buffer).inspect(|&len| put(&buffer[..len]))
        })
    }

    fn read_in_place(&self, take: &mut dyn FnMut(&[u8]) -> usize) -> io::Result<usize> {
        with_scratch(SCRATCH_LEN, |buffer| {
            let used = match self.peek(buffer)? {
                0 => 0,
                len => take(&buffer[..len]),
            };
            (&mut &*self).read_exact(&mut buffer[..used]).map(|()| used)
        })
    }

    fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.peek(buffer)
    }

    fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        Write::write(&mut &*self, bytes)
    }

    fn write_vectored(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        Write::write_vectored(&mut &*self, parts)
    }

    fn write_in_place(&self, fill: &mut dyn FnMut(&mut [u8]) -> usize) -> io::Result<usize> {
        let timeout = match SockRef::from(self).nonblocking()? {
            true => Some(Duration::ZERO),
            false => self.write_timeout()?,
        };
        if fd::wait(self.as_fd(), Events::WRITABLE, timeout)?.is_empty() {
            return Err(Errno::EAGAIN.into());
        }
        // An empty write reports a broken connection before `fill` produces data for it.
        Stream::write(self, &[]).map(drop)?;
        let mut buffer = [0; NO_COPY_WRITE_LEN];
        let used = fill(&mut buffer);
        let mut rest = &buffer[..used];
        while !rest.is_empty() {
            match Stream::write(self, rest) {
                Ok(len) => rest = &rest[len..],
                Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => {
                    fd::wait(self.as_fd(), Events::WRITABLE, None)?;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(used)
    }

    #[cfg(target_os = "linux")]
    fn tcp_info(&self) -> io::Result<usnet_stack::tcp::TcpInfo> {
        super::kernel_info::tcp_info(self.as_fd())
    }

    #[cfg(target_os = "linux")]
    fn quick_ack(&self, change: Option<bool>) -> io::Result<bool> {
        match change {
            Some(on) => SockRef::from(self).set_tcp_quickack(on).map(|()| on),
            None => SockRef::from(self).tcp_quickack(),
        }
    }
}

impl Listener for TcpListener {
    fn duplicate(self: Arc<Self>) -> io::Result<Arc<dyn Listener>> {
        Ok(Arc::new(self.try_clone()?))
    }

    fn accept(&self) -> io::Result<(Arc<dyn Stream>, SocketAddr)> {
        let (stream, peer) = self.accept()?;
        Ok((Arc::new(stream), peer))
    }
}

impl Datagrams for UdpSocket {
    fn duplicate(self: Arc<Self>) -> io::Result<Arc<dyn Datagrams>> {
        Ok(Arc::new(self.try_clone()?))
    }

    fn connect(&self, peer: SocketAddr) -> io::Result<()> {
        self.connect(peer)
    }

    fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.peer_addr()
    }

    fn send(&self, payload: &[u8], to: Option<SocketAddr>) -> io::Result<usize> {
        to.map_or_else(|| self.send(payload), |to| self.send_to(payload, to))
    }

    fn receive(
        &self,
        limit: usize,
        peek: bool,
        put: &mut dyn FnMut(&[u8]),
    ) -> io::Result<(usize, SocketAddr)> {
        let receive = match peek {
            true => Self::peek_from,
            false => Self::recv_from,
        };
        with_scratch(limit, |buffer| {
            receive(self, buffer).inspect(|&(len, _)| put(&buffer[..len]))
        })
    }

    fn set_membership(&self, group: Group, is_member: bool) -> io::Result<()> {
        match (group, is_member) {
            (Group::V4(group, interface), true) => self.join_multicast_v4(&group, &interface),
            (Group::V4(group, interface), false) => self.leave_multicast_v4(&group, &interface),
            (Group::V6(group, interface), true) => self.join_multicast_v6(&group, interface),
            (Group::V6(group, interface), false) => self.leave_multicast_v6(&group, interface),
        }
    }
}
