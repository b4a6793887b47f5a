//! A connection to usnetd that never blocks: requests go out at once, and replies are read later.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use usnet_sys::Seqpacket;

use crate::client::{lost, unreachable};
use crate::{Reply, Request, VERSION, Versioned};

/// A non-blocking connection to the control socket. The replies come in the order of the requests.
/// usnetd disconnects a client that lets them pile up, so keep only a few requests unanswered.
#[derive(Debug)]
pub struct Pipeline {
    socket: Seqpacket,
    path: PathBuf,
}

impl Pipeline {
    /// Connects to the control socket at `path`. The error is `WouldBlock` if its backlog is full.
    pub fn connect(path: &Path) -> io::Result<Self> {
        let socket = Seqpacket::connect_nonblocking(path).map_err(|it| unreachable(path, it))?;
        let path = path.into();
        Ok(Self { socket, path })
    }

    /// Sends a request. If usnetd has gone, [`Self::receive`] reports that.
    pub fn send(&self, body: Request, fds: &[impl AsFd]) -> io::Result<()> {
        let version = VERSION;
        match self.socket.send_with_fds(&Versioned { version, body }, fds) {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
                ) =>
            {
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// The next reply, if one has arrived. After an error the connection is lost. The exception is
    /// `EMFILE`: a message is then lost, because this process has no room for its descriptors.
    pub fn receive(&self) -> io::Result<Option<(Reply, Vec<OwnedFd>)>> {
        // A daemon that refuses a connection sends the reason and closes. `ECONNRESET` comes first.
        let received = self.socket.receive().or_else(|error| match error.kind() {
            ErrorKind::ConnectionReset => self.socket.receive(),
            _ => Err(error),
        });
        match received {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            Err(error) if error.raw_os_error() == Some(Errno::EMFILE as i32) => Err(error),
            received => received.map(Some).map_err(|error| self.disconnect(error)),
        }
    }

    /// Shuts the connection down, and returns a `NotConnected` error that says `why`.
    pub fn disconnect(&self, why: impl std::fmt::Display) -> io::Error {
        self.socket.hang_up();
        lost(&self.path, why)
    }
}

impl AsFd for Pipeline {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
