//! Shadow sockets. Each listener and UDP socket has a kernel socket on the same address, which
//! reserves the port and serves local peers. The first event loop watches them here.

use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use socket2::SockRef;

use super::loop_handle::{LoopHandle, token};
use super::stack::AnyInbox;
use crate::events::Events;
use crate::fd;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ShadowKind {
    Listener { backlog: i32 },
    Udp,
}

/// A shadow socket, and the inbox that its events go to.
#[derive(Clone)]
pub(crate) struct Shadow {
    /// Weak, so that the port is free as soon as the program drops its socket.
    pub(super) socket: Weak<dyn AsFd + Send + Sync>,
    pub(super) inbox: Arc<dyn AnyInbox>,
    pub(super) kind: ShadowKind,
    /// Whether another process has created it.
    pub(super) is_inherited: bool,
    /// Whether it stands in on loopback for an address that the kernel does not have.
    pub(super) is_on_loopback: bool,
}

impl Shadow {
    /// Whether it is a listener that the next process may take over.
    pub(super) fn outlives_us(&self) -> bool {
        self.is_inherited && self.kind != ShadowKind::Udp
    }

    /// Stops listening until [`Self::resume`]. A socket that no daemon has filtered would otherwise take
    /// connections from the wire, once the daemon has given the interface back to the kernel.
    pub(super) fn suspend(&self) {
        if let (Some(socket), ShadowKind::Listener { .. }, false) =
            (self.socket.upgrade(), self.kind, self.is_inherited)
            && let socket = SockRef::from(&socket)
            && let Ok(address) = socket.local_addr()
        {
            let _ = socket.shutdown(Shutdown::Read);
            // A port that the kernel has chosen is given up with that.
            let _ = socket.bind(&address);
        }
    }

    /// Listens again. A UDP socket instead discards what it has received meanwhile.
    pub(super) fn resume(&self) {
        let Some(socket) = self.socket.upgrade().filter(|_| !self.is_inherited) else {
            return;
        };
        let socket = SockRef::from(&socket);
        match self.kind {
            ShadowKind::Listener { backlog } => _ = socket.listen(backlog),
            ShadowKind::Udp => while socket.recv(&mut [MaybeUninit::uninit()]).is_ok() {},
        }
    }
}

/// The events that are ready on a kernel socket. If `poll` fails, it counts as readable.
pub(super) fn ready_events(socket: BorrowedFd<'_>) -> Events {
    let interest = Events::READABLE | Events::WRITABLE;
    fd::wait(socket, interest, Some(Duration::ZERO)).unwrap_or(Events::READABLE)
}

fn token_of(socket: BorrowedFd<'_>) -> u64 {
    token::FIRST_SHADOW + socket.as_raw_fd() as u64
}

pub(crate) struct ShadowSockets {
    handle: Arc<LoopHandle>,
    by_token: Mutex<HashMap<u64, Shadow>>,
}

impl ShadowSockets {
    pub(super) fn new(handle: Arc<LoopHandle>) -> Self {
        let by_token = Mutex::default();
        Self { handle, by_token }
    }

    pub(super) fn add(&self, socket: BorrowedFd<'_>, shadow: Shadow) -> io::Result<()> {
        self.by_token.lock().insert(token_of(socket), shadow);
        self.handle.poller.watch(socket, token_of(socket))
    }

    /// Adds `EPOLLOUT`, after a send has failed with `EAGAIN`.
    pub(super) fn watch_writable(&self, socket: BorrowedFd<'_>) -> io::Result<()> {
        self.handle.poller.watch_writable(socket, token_of(socket))
    }

    pub(super) fn remove(&self, socket: BorrowedFd<'_>) {
        self.handle.poller.unwatch(socket);
        self.by_token.lock().remove(&token_of(socket));
    }

    pub(super) fn handle_event(&self, token: u64) {
        // Upgrade the `Weak` only under the lock, so that we never keep the fd open after `remove`.
        let ready = self.by_token.lock().get(&token).and_then(|shadow| {
            let events = ready_events(shadow.socket.upgrade()?.as_fd());
            Some((Arc::clone(&shadow.inbox), events))
        });
        if let Some((inbox, events)) = ready {
            inbox.report_shadow(events);
        }
    }
}
