//! Shadow sockets. Each listener and UDP socket has a kernel socket on the same address, which
//! reserves the port and serves local peers. The first event loop watches them here.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::loop_handle::{LoopHandle, token};
use super::stack::AnyInbox;
use crate::events::Events;
use crate::fd;

/// A shadow socket, and the inbox that its events go to.
#[derive(Clone)]
pub(crate) struct Shadow {
    /// Weak, so that the port is free as soon as the program drops its socket.
    pub(super) socket: Weak<dyn AsFd + Send + Sync>,
    pub(super) inbox: Arc<dyn AnyInbox>,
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
