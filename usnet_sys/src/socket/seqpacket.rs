//! JSON messages and descriptors over a `SOCK_SEQPACKET` Unix socket.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use derive_more::From;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{
    self, AddressFamily, Backlog, ControlMessage, MsgFlags, SockFlag, SockType, UnixAddr,
    UnixCredentials, sockopt,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::SockRef;

use super::message::receive;

/// The longest message, in bytes.
pub const MAX_MESSAGE_LEN: usize = 64 * 1024;

fn open(flags: SockFlag) -> nix::Result<OwnedFd> {
    let flags = flags | SockFlag::SOCK_CLOEXEC;
    socket::socket(AddressFamily::Unix, SockType::SeqPacket, flags, None)
}

fn retry_on_eintr<T>(mut call: impl FnMut() -> nix::Result<T>) -> nix::Result<T> {
    loop {
        match call() {
            Err(Errno::EINTR) => {}
            result => return result,
        }
    }
}

/// A listening socket. Neither it nor the connections that it accepts ever block.
#[derive(Debug, From)]
pub struct SeqpacketListener(OwnedFd);

impl SeqpacketListener {
    /// Listens at `path`, which must not exist.
    pub fn bind(path: &Path) -> io::Result<Self> {
        let listener = open(SockFlag::SOCK_NONBLOCK)?;
        socket::bind(listener.as_raw_fd(), &UnixAddr::new(path)?)?;
        socket::listen(&listener, Backlog::MAXALLOWABLE)?;
        Ok(Self(listener))
    }

    /// The next waiting connection.
    pub fn accept(&self) -> io::Result<Seqpacket> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        Ok(Seqpacket(socket::accept4(&self.0, flags)?))
    }
}

/// One end of a connection.
#[derive(Debug, From)]
pub struct Seqpacket(OwnedFd);

impl Seqpacket {
    /// Connects to `path`, with a [timeout](Self::set_timeout) for this and every later call.
    pub fn connect(path: &Path, timeout: Duration) -> io::Result<Self> {
        let connection = Self(open(SockFlag::empty())?);
        connection.set_timeout(timeout)?;
        let address = UnixAddr::new(path)?;
        retry_on_eintr(|| socket::connect(connection.0.as_raw_fd(), &address))?;
        Ok(connection)
    }

    /// Connects to `path`. Neither this nor any later call blocks.
    pub fn connect_nonblocking(path: &Path) -> io::Result<Self> {
        let connection = Self(open(SockFlag::SOCK_NONBLOCK)?);
        socket::connect(connection.0.as_raw_fd(), &UnixAddr::new(path)?)?;
        Ok(connection)
    }

    /// Makes a call that would block for longer than `timeout` fail with `WouldBlock`.
    pub fn set_timeout(&self, timeout: Duration) -> io::Result<()> {
        SockRef::from(self).set_write_timeout(Some(timeout))?;
        SockRef::from(self).set_read_timeout(Some(timeout))
    }

    /// Two blocking ends that are connected to each other.
    pub fn pair() -> io::Result<(Self, Self)> {
        Self::pair_with(SockFlag::empty())
    }

    /// As [`Self::pair`], but neither end ever blocks.
    pub fn nonblocking_pair() -> io::Result<(Self, Self)> {
        Self::pair_with(SockFlag::SOCK_NONBLOCK)
    }

    fn pair_with(flags: SockFlag) -> io::Result<(Self, Self)> {
        let (kind, flags) = (SockType::SeqPacket, flags | SockFlag::SOCK_CLOEXEC);
        let (one, other) = socket::socketpair(AddressFamily::Unix, kind, None, flags)?;
        Ok((Self(one), Self(other)))
    }

    /// The peer's process and user (`SO_PEERCRED`).
    pub fn peer(&self) -> io::Result<UnixCredentials> {
        Ok(socket::getsockopt(&self.0, sockopt::PeerCredentials)?)
    }

    /// Whether the other end has been closed.
    pub fn is_hung_up(&self) -> bool {
        self.poll(PollFlags::empty())
    }

    /// Whether [`Self::receive`] would return without waiting.
    pub fn is_readable(&self) -> bool {
        self.poll(PollFlags::POLLIN)
    }

    /// Whether [`Self::send`] would return without waiting.
    pub fn is_writable(&self) -> bool {
        self.poll(PollFlags::POLLOUT)
    }

    fn poll(&self, events: PollFlags) -> bool {
        retry_on_eintr(|| poll(&mut [PollFd::new(self.as_fd(), events)], PollTimeout::ZERO))
            == Ok(1)
    }

    /// Shuts the connection down in both directions.
    pub fn hang_up(&self) {
        let _ = socket::shutdown(self.0.as_raw_fd(), socket::Shutdown::Both);
    }

    /// Sends one message, with copies of `fds`.
    pub fn send_with_fds(&self, message: &impl Serialize, fds: &[impl AsFd]) -> io::Result<()> {
        let text = serde_json::to_vec(message)?;
        if text.len() > MAX_MESSAGE_LEN {
            return Err(too_long());
        }
        let raw = Vec::from_iter(fds.iter().map(|fd| fd.as_fd().as_raw_fd()));
        let rights = [ControlMessage::ScmRights(&raw)];
        let rights = if raw.is_empty() { &[][..] } else { &rights };
        let (fd, text) = (self.0.as_raw_fd(), [IoSlice::new(&text)]);
        retry_on_eintr(|| socket::sendmsg::<()>(fd, &text, rights, MsgFlags::MSG_NOSIGNAL, None))?;
        Ok(())
    }

    /// Sends one message without descriptors.
    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        self.send_with_fds(message, &[] as &[OwnedFd])
    }

    /// Receives one message. The error is `UnexpectedEof` once the other end is closed, and
    /// `InvalidData`, after which the connection is still usable, for a message that is not a `T`.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut descriptors = Vec::new();
        Ok((self.receive_into(&mut descriptors)?, descriptors))
    }

    /// As [`Self::receive`], but the caller gets the descriptors of a bad message too.
    pub fn receive_into<T: DeserializeOwned>(&self, fds: &mut Vec<OwnedFd>) -> io::Result<T> {
        let mut text = vec![0; MAX_MESSAGE_LEN];
        match retry_on_eintr(|| receive(self.as_fd(), &mut text, fds))? {
            (0, _) => Err(io::ErrorKind::UnexpectedEof.into()),
            (_, flags) if flags & libc::MSG_TRUNC != 0 => Err(too_long()),
            (_, flags) if flags & libc::MSG_CTRUNC != 0 => Err(Errno::EMFILE.into()),
            (len, _) => serde_json::from_slice(&text[..len])
                .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error)),
        }
    }
}

fn too_long() -> io::Error {
    let message = format!("the message is longer than {MAX_MESSAGE_LEN} bytes");
    io::Error::new(io::ErrorKind::InvalidData, message)
}

impl From<Seqpacket> for OwnedFd {
    fn from(connection: Seqpacket) -> Self {
        connection.0
    }
}

impl From<SeqpacketListener> for OwnedFd {
    fn from(listener: SeqpacketListener) -> Self {
        listener.0
    }
}

impl AsFd for Seqpacket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsFd for SeqpacketListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
