//! The privileged half: a supervisor thread that passes datagrams between the prototype's socket
//! and the forwarder, without parsing them.
//!
//! Replies must come from the socket itself, and the unprivileged forwarder could not send to
//! root's clients. The forwarder never gets the socket, so it can only reply to the sender of
//! the current datagram.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use caps::{CapSet, Capability};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, UnixAddr, UnixCredentials, recv, recvmsg,
    sendmsg, setsockopt, sockopt,
};
use nix::unistd::{Gid, geteuid, setfsgid, setfsuid};
use usnet_sys::{Seqpacket, unread_bytes};

use super::unread::UnreadReplies;
use crate::ipc::{LegacyEvent, LegacyResponse};

const MAX_REQUEST_LEN: usize = 4096;
/// Holds the unread replies of all clients. The kernel doubles the value.
const SEND_BUFFER: usize = 32 << 20;

/// A handle on the thread that serves one forwarder. Dropping it ends the thread.
pub(crate) struct LegacySocket {
    forwarder: Arc<Seqpacket>,
    thread: Option<JoinHandle<()>>,
}

impl LegacySocket {
    /// Starts the thread, and returns the forwarder's socket to it. `group` is `--allow-group`.
    pub(crate) fn start(socket: OwnedFd, group: Option<Gid>) -> io::Result<(Self, OwnedFd)> {
        setsockopt(&socket, sockopt::SndBufForce, &SEND_BUFFER)?;
        let (ours, forwarders_end) = Seqpacket::pair()?;
        let forwarder = Arc::new(ours);
        let proxy = Proxy {
            unread: UnreadReplies::new(unread_bytes(socket.as_fd())?),
            socket: Arc::new(socket.into()),
            group,
            forwarder: Arc::clone(&forwarder),
        };
        let builder = std::thread::Builder::new().name("usnetd-legacy".into());
        let thread = Some(builder.spawn(|| proxy.run())?);
        Ok((Self { forwarder, thread }, forwarders_end.into()))
    }
}

impl Drop for LegacySocket {
    fn drop(&mut self) {
        self.forwarder.hang_up();
        self.thread.take().map(JoinHandle::join);
    }
}

struct Proxy {
    socket: Arc<UnixDatagram>,
    group: Option<Gid>,
    forwarder: Arc<Seqpacket>,
    unread: UnreadReplies,
}

impl Proxy {
    fn run(mut self) {
        // `reply` must not bypass file permissions. setfsuid drops this capability only for root.
        let drop_override = || caps::drop(None, CapSet::Effective, Capability::CAP_DAC_OVERRIDE);
        if geteuid().is_root() || drop_override().is_ok() {
            while self.wait() && self.serve_one().is_ok() {}
        }
    }

    /// Waits for a datagram. Returns false if the forwarder has hung up.
    fn wait(&self) -> bool {
        let mut fds = [
            PollFd::new(self.socket.as_fd(), PollFlags::POLLIN),
            PollFd::new(self.forwarder.as_fd(), PollFlags::empty()),
        ];
        while poll(&mut fds, PollTimeout::NONE) == Err(Errno::EINTR) {}
        fds[1].any() == Some(false)
    }

    fn serve_one(&mut self) -> io::Result<()> {
        let Some((address, peer, text)) = self.receive()? else {
            return self.forwarder.send(&LegacyEvent::Unreadable);
        };
        let client = (peer.uid(), address.to_string());
        self.unread.record_reads(unread_bytes(self.socket.as_fd())?);
        if !self.unread.may_reply_to(&client) {
            return self.forwarder.send(&LegacyEvent::Unanswered);
        }
        self.forwarder.send(&LegacyEvent::Datagram {
            sender: client.1.clone(),
            process: peer.pid(),
            user: peer.uid(),
            text,
        })?;
        let (response, fds) = self.forwarder.receive()?;
        let bytes = match response {
            LegacyResponse::Nothing => return Ok(()),
            LegacyResponse::Text(text) => text.into_bytes(),
            LegacyResponse::Bytes(bytes) => bytes,
        };
        if self.reply(&address, peer, &bytes, &fds).is_err() {
            return self.forwarder.send(&LegacyEvent::Unanswered);
        }
        let total = unread_bytes(self.socket.as_fd())?;
        self.unread.record_reply(client, total);
        Ok(())
    }

    /// `None` for a datagram that carries fds, is too long, or comes from an unbound socket.
    fn receive(&self) -> io::Result<Option<(UnixAddr, UnixCredentials, String)>> {
        // The control buffer has room for the credentials only, so the kernel installs no fds.
        let (fd, mut control) = (self.socket.as_raw_fd(), nix::cmsg_space!(UnixCredentials));
        let peeked = recvmsg::<()>(fd, &mut [], Some(&mut control), MsgFlags::MSG_PEEK)?;
        let first = peeked.cmsgs().ok().and_then(|mut all| all.next());
        let Some(ControlMessageOwned::ScmCredentials(peer)) = first else {
            // The datagram has fds. Dequeuing closes them, and `SO_LINGER` can make that block.
            if !usnet_sys::close_with_timeout(DequeueOnDrop(Arc::clone(&self.socket))) {
                // It may still be queued; do not spin on it.
                std::thread::sleep(Duration::from_millis(100));
            }
            return Ok(None);
        };
        // Not `recvmsg`, because nix panics on the address of an unbound sender.
        let mut text = [0; MAX_REQUEST_LEN + 1];
        let (len, sender) = self.socket.recv_from(&mut text)?;
        let address = (sender.as_pathname().map(UnixAddr::new))
            .or(sender.as_abstract_name().map(UnixAddr::new_abstract))
            .and_then(Result::ok)
            .filter(|_| len <= MAX_REQUEST_LEN);
        Ok(address.map(|address| (address, peer, String::from_utf8_lossy(&text[..len]).into())))
    }

    /// Sends with the client's fsuid and fsgid, since its path may by now lead to another user's
    /// socket.
    fn reply(
        &self,
        to: &UnixAddr,
        peer: UnixCredentials,
        bytes: &[u8],
        fds: &[OwnedFd],
    ) -> nix::Result<usize> {
        let fds = Vec::from_iter(fds.iter().map(AsRawFd::as_raw_fd));
        let rights = (!fds.is_empty()).then_some(ControlMessage::ScmRights(&fds));
        let (socket, parts) = (self.socket.as_raw_fd(), [IoSlice::new(bytes)]);
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        let send = || sendmsg(socket, &parts, rights.as_slice(), flags, Some(to));
        let (own_group, own_user) = (setfsgid(peer.gid().into()), setfsuid(peer.uid().into()));
        let mut sent = send();
        // The client reached our socket, so `--allow-group` is among its supplementary groups.
        if let (Err(Errno::EACCES), Some(group)) = (sent, self.group) {
            setfsgid(group);
            sent = send();
        }
        setfsuid(own_user);
        setfsgid(own_group);
        sent
    }
}

/// Lets [`usnet_sys::close_with_timeout`] throw the socket's next datagram away on another thread.
struct DequeueOnDrop(Arc<UnixDatagram>);

impl Drop for DequeueOnDrop {
    fn drop(&mut self) {
        let _ = recv(self.0.as_raw_fd(), &mut [], MsgFlags::MSG_DONTWAIT);
    }
}
