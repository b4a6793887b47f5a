//! Carries datagrams between the prototype's socket and the forwarder, without reading them.
//!
//! Replies must come from the socket itself, and the forwarder may not write to root's clients. It
//! does not get the socket either: it can answer only whoever sent the datagram in hand.

use std::collections::HashMap;
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use caps::{CapSet, Capability};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, UnixAddr, UnixCredentials, recvmsg, sendmsg,
    setsockopt, sockopt,
};
use nix::unistd::{Gid, setfsgid, setfsuid};
use usnet_sys::Seqpacket;

use crate::ipc::{LegacyEvent, LegacyResponse};

const MAX_REQUEST_LEN: usize = 4096;
/// Replies that nobody has read count against the socket's one buffer. The kernel doubles this.
const SEND_BUFFER: usize = 32 << 20;
/// A client with this much unread is not heard until it reads, and only so many of one
/// user can have any.
const MAX_UNREAD: usize = 32 << 10;
const MAX_DEBTORS: usize = 128;

/// The thread that serves one forwarder. Dropping this ends it.
pub(super) struct Relay(Arc<Seqpacket>, Option<JoinHandle<Option<()>>>);

impl Relay {
    /// Returns the forwarder's end too.
    pub(super) fn start(socket: OwnedFd, group: Option<Gid>) -> io::Result<(Self, OwnedFd)> {
        setsockopt(&socket, sockopt::SndBufForce, &SEND_BUFFER)?;
        let (ours, theirs) = Seqpacket::pair()?;
        let ours = Arc::new(ours);
        let mut carrier = Carrier {
            unread: Unread {
                total: usnet_sys::unread_bytes(socket.as_fd())?,
                ..Unread::default()
            },
            socket: Arc::new(socket.into()),
            group,
            forwarder: Arc::clone(&ours),
        };
        let thread = std::thread::Builder::new()
            .name("usnetd-relay".into())
            .spawn(move || {
                // Only root loses this by taking on a client's rights to files.
                if !nix::unistd::geteuid().is_root() {
                    caps::drop(None, CapSet::Effective, Capability::CAP_DAC_OVERRIDE).ok()?;
                }
                while carrier.wait() && carrier.carry_one().is_ok() {}
                Some(())
            })?;
        Ok((Self(ours, Some(thread)), theirs.into()))
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.0.hang_up();
        self.1.take().map(JoinHandle::join);
    }
}

struct Carrier {
    socket: Arc<UnixDatagram>,
    group: Option<Gid>,
    forwarder: Arc<Seqpacket>,
    unread: Unread,
}

impl Carrier {
    /// Waits for a datagram, and says whether the forwarder is still there.
    fn wait(&self) -> bool {
        let mut both = [
            PollFd::new(self.socket.as_fd(), PollFlags::POLLIN),
            PollFd::new(self.forwarder.as_fd(), PollFlags::empty()),
        ];
        while poll(&mut both, PollTimeout::NONE) == Err(nix::errno::Errno::EINTR) {}
        both[1].any() == Some(false)
    }

    fn carry_one(&mut self) -> io::Result<()> {
        let Some((address, peer, text)) = self.receive()? else {
            return self.forwarder.send(&LegacyEvent::Unreadable);
        };
        let sender = (peer.uid(), address.to_string());
        self.unread
            .settle(usnet_sys::unread_bytes(self.socket.as_fd())?);
        if !self.unread.has_credit(&sender) {
            return self.forwarder.send(&LegacyEvent::Unanswered);
        }
        self.forwarder.send(&LegacyEvent::Datagram {
            sender: sender.1.clone(),
            process: peer.pid(),
            user: peer.uid(),
            text,
        })?;
        let (response, descriptors) = self.forwarder.receive()?;
        let bytes = match &response {
            LegacyResponse::Nothing => return Ok(()),
            LegacyResponse::Text(text) => text.as_bytes(),
            LegacyResponse::Bytes(bytes) => bytes,
        };
        if self.reply(&address, peer, bytes, &descriptors).is_err() {
            return self.forwarder.send(&LegacyEvent::Unanswered);
        }
        self.unread
            .charge(sender, usnet_sys::unread_bytes(self.socket.as_fd())?);
        Ok(())
    }

    fn receive(&self) -> io::Result<Option<(UnixAddr, UnixCredentials, String)>> {
        // There is no room for descriptors, so the kernel opens none.
        let (fd, mut space) = (self.socket.as_raw_fd(), nix::cmsg_space!(UnixCredentials));
        let first = recvmsg::<()>(fd, &mut [], Some(&mut space), MsgFlags::MSG_PEEK)?
            .cmsgs()
            .ok()
            .and_then(|mut all| all.next());
        let Some(ControlMessageOwned::ScmCredentials(peer)) = first else {
            // It has descriptors, which whoever takes it must close.
            if !usnet_sys::close_with_timeout(Skip(Arc::clone(&self.socket))) {
                // It may be there still.
                std::thread::sleep(Duration::from_millis(100));
            }
            return Ok(None);
        };
        // Not in the same call: nix panics on the address of a sender that has none.
        let mut text = [0; MAX_REQUEST_LEN + 1];
        let (len, sender) = self.socket.recv_from(&mut text)?;
        let address = sender
            .as_pathname()
            .map(UnixAddr::new)
            .or(sender.as_abstract_name().map(UnixAddr::new_abstract));
        let address = address
            .and_then(Result::ok)
            .filter(|_| len <= MAX_REQUEST_LEN);
        Ok(address.map(|address| (address, peer, String::from_utf8_lossy(&text[..len]).into())))
    }

    /// With the client's own rights to files: its path may lead to another's socket by now.
    fn reply(
        &self,
        to: &UnixAddr,
        peer: UnixCredentials,
        bytes: &[u8],
        descriptors: &[OwnedFd],
    ) -> nix::Result<usize> {
        let raw: Vec<_> = descriptors.iter().map(AsRawFd::as_raw_fd).collect();
        let rights = [ControlMessage::ScmRights(&raw)];
        let (group, user) = (setfsgid(peer.gid().into()), setfsuid(peer.uid().into()));
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        let send = || {
            sendmsg(
                self.socket.as_raw_fd(),
                &[IoSlice::new(bytes)],
                &rights[..raw.len().min(1)],
                flags,
                Some(to),
            )
        };
        let sent = match (send(), self.group) {
            // It reached us, so it is in that group.
            (Err(nix::errno::Errno::EACCES), Some(allowed)) => {
                setfsgid(allowed);
                send()
            }
            (sent, _) => sent,
        };
        setfsuid(user);
        setfsgid(group);
        sent
    }
}

/// Takes the next datagram when it is dropped.
struct Skip(Arc<UnixDatagram>);

impl Drop for Skip {
    fn drop(&mut self) {
        let _ = nix::sys::socket::recv(self.0.as_raw_fd(), &mut [], MsgFlags::MSG_DONTWAIT);
    }
}

/// Who has left how much unread. The kernel tells only the total, so what has been read is credited
/// to the smallest debts first: a client that reads never has more than one reply's worth.
#[derive(Default)]
struct Unread {
    /// By user and address.
    debts: HashMap<(u32, String), usize>,
    total: usize,
}

impl Unread {
    fn settle(&mut self, total: usize) {
        let mut read = self.total.saturating_sub(total);
        self.total -= read;
        let mut debts: Vec<_> = self.debts.values_mut().collect();
        debts.sort_unstable();
        for debt in debts {
            let paid = read.min(*debt);
            (*debt, read) = (*debt - paid, read - paid);
        }
        self.debts.retain(|_, debt| *debt > 0);
    }

    fn has_credit(&self, client: &(u32, String)) -> bool {
        let debtors = self.debts.keys().filter(|(user, _)| *user == client.0);
        self.debts
            .get(client)
            .map_or(debtors.count() < MAX_DEBTORS, |&debt| debt < MAX_UNREAD)
    }

    fn charge(&mut self, client: (u32, String), total: usize) {
        let added = total.saturating_sub(self.total);
        *self.debts.entry(client).or_default() += added;
        self.total += added;
    }
}
