//! A worker's non-blocking connection to the supervisor's firewall thread.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::time::Duration;

use crate::ipc::firewall::{MAX_BATCH, Reply, Request, Rules, receive_batch, send_batch};

/// How long conntrack updates are delayed, so that the supervisor wakes once for many of them.
const BATCHING_DELAY: Duration = Duration::from_millis(10);
/// How soon a send is retried after `EAGAIN`.
const RETRY_DELAY: Duration = Duration::from_millis(1);
/// With this many requests unsent, the supervisor counts as behind.
const BACKLOG: usize = 4096;
/// Further requests are dropped. Conntrack's own timeouts then remove the entries.
const MAX_UNSENT: usize = 1 << 20;

pub(super) struct RequestQueue {
    socket: OwnedFd,
    unsent: VecDeque<Request>,
    /// When to send. For requests that are not urgent, the first flush after them sets it.
    deadline: Option<Duration>,
    is_closed: bool,
}

impl RequestQueue {
    pub(super) fn new(socket: OwnedFd) -> Self {
        Self {
            socket,
            unsent: VecDeque::new(),
            deadline: None,
            is_closed: false,
        }
    }

    /// A flow check, or a request that fills a batch, goes out at the next flush.
    pub(super) fn push(&mut self, request: Request) {
        if matches!(request, Request::Check(_)) || self.unsent.len() + 1 == MAX_BATCH {
            self.deadline = Some(Duration::ZERO);
        }
        if self.unsent.len() < MAX_UNSENT {
            self.unsent.push_back(request);
        }
    }

    pub(super) fn is_backlogged(&self) -> bool {
        self.unsent.len() >= BACKLOG
    }

    /// Whether background work can be added without delaying queries.
    pub(super) fn is_nearly_empty(&self) -> bool {
        self.unsent.len() < MAX_BATCH
    }

    pub(super) fn is_closed(&self) -> bool {
        self.is_closed
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        self.deadline
    }

    pub(super) fn flush(&mut self, time: Duration) {
        if self.unsent.is_empty() || *self.deadline.get_or_insert(time + BATCHING_DELAY) > time {
            return;
        }
        while !self.unsent.is_empty() {
            let (front, _) = self.unsent.as_slices();
            let count = front.len().min(MAX_BATCH);
            let sent = send_batch(&self.socket, &front[..count]);
            if sent.is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
                self.deadline = Some(time + RETRY_DELAY);
                return;
            }
            self.unsent.drain(..count);
        }
        self.deadline = None;
    }

    /// The next batch of replies. If the supervisor's thread has ended, this reports
    /// [`Rules::UNKNOWN`] once, so that every new flow is queried and denied.
    pub(super) fn receive(&mut self) -> Option<Vec<Reply>> {
        match receive_batch(&self.socket) {
            Ok(replies) => Some(replies),
            Err(error) if error.kind() == ErrorKind::WouldBlock || self.is_closed => None,
            Err(_) => {
                self.is_closed = true;
                Some(vec![Reply::Rules(Rules::UNKNOWN)])
            }
        }
    }
}
