//! A worker's end of its connection to the supervisor's firewall thread. It never waits.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::time::Duration;

use crate::ipc::firewall::{MAX_BATCH, Reply, Request, Rules, receive_batch, send_batch};

/// How long requests that nobody waits for are gathered, so that the supervisor wakes once for many.
const GATHERING: Duration = Duration::from_millis(10);
/// How soon a send is tried again that found the socket full.
const RETRY: Duration = Duration::from_millis(1);
/// With this many unsent, the supervisor has fallen behind, and new questions wait.
const BACKLOG: usize = 4096;
/// Beyond this many, requests are lost. Conntrack's own timers then end its entries.
const MAX_UNSENT: usize = 1 << 20;

pub(super) struct SupervisorLink {
    socket: OwnedFd,
    unsent: VecDeque<Request>,
    /// When they are to be sent. It is set at the first flush after a request.
    due: Option<Duration>,
    is_broken: bool,
}

impl SupervisorLink {
    pub(super) fn new(socket: OwnedFd) -> Self {
        Self {
            socket,
            unsent: VecDeque::new(),
            due: None,
            is_broken: false,
        }
    }

    pub(super) fn request(&mut self, request: Request) {
        if matches!(request, Request::Check(_)) || self.unsent.len() + 1 == MAX_BATCH {
            self.due = Some(Duration::ZERO);
        }
        if self.unsent.len() < MAX_UNSENT {
            self.unsent.push_back(request);
        }
    }

    pub(super) fn keeps_up(&self) -> bool {
        self.unsent.len() < BACKLOG
    }

    /// Whether work that nobody waits for may be added, without holding questions up.
    pub(super) fn has_time_to_spare(&self) -> bool {
        self.unsent.len() < MAX_BATCH
    }

    pub(super) fn is_broken(&self) -> bool {
        self.is_broken
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        self.due
    }

    pub(super) fn flush(&mut self, time: Duration) {
        if self.unsent.is_empty() || *self.due.get_or_insert(time + GATHERING) > time {
            return;
        }
        while !self.unsent.is_empty() {
            let (front, _) = self.unsent.as_slices();
            let count = front.len().min(MAX_BATCH);
            if send_batch(&self.socket, &front[..count])
                .is_err_and(|it| it.kind() == ErrorKind::WouldBlock)
            {
                self.due = Some(time + RETRY);
                return;
            }
            self.unsent.drain(..count);
        }
        self.due = None;
    }

    /// The next list of replies. If the supervisor's thread has ended, the last says that there may be any rules.
    pub(super) fn receive(&mut self) -> Option<Vec<Reply>> {
        match receive_batch(&self.socket) {
            Ok(replies) => Some(replies),
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            Err(_) => (!std::mem::replace(&mut self.is_broken, true))
                .then(|| vec![Reply::Rules(Rules::UNKNOWN)]),
        }
    }
}
