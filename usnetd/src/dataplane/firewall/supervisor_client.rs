//! A worker's non-blocking connection to the supervisor's firewall thread, and the background scan
//! that sends it requests about the open connections.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::time::Duration;

use crate::dataplane::transmit::Transmitter;
use crate::ipc::firewall::{
    FlowCheck, MAX_BATCH, Reply, Request, Rules, receive_batch, send_batch,
};
use crate::switch::{Seconds, Switch};

/// How long conntrack updates are delayed, so that the supervisor wakes once for many of them.
const BATCHING_DELAY: Duration = Duration::from_millis(10);
/// How soon a send is retried after `EAGAIN`.
const RETRY_DELAY: Duration = Duration::from_millis(1);
/// With this many requests unsent, no new queries are started.
const BACKLOG: usize = 4096;
/// Further requests are dropped. Conntrack's own timeouts then remove the entries.
const MAX_UNSENT: usize = 1 << 20;
/// Well below the 180 s timeout that a refresh gives a conntrack entry.
const REFRESH_INTERVAL: Duration = Duration::from_secs(40);
/// How many slots of the connection table are scanned in one iteration of the event loop.
const SCAN_STEP: usize = 256;

pub(super) struct RequestQueue {
    pub(super) socket: OwnedFd,
    unsent: VecDeque<Request>,
    /// When `unsent` is due. Without an urgent request, the next flush starts a `BATCHING_DELAY`.
    pub(super) deadline: Option<Duration>,
    pub(super) is_closed: bool,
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

    /// A request that a packet waits for, or one that fills a batch, goes out at the next flush.
    pub(super) fn push(&mut self, request: Request) {
        let is_update = matches!(
            request,
            Request::DeleteConntrack(_) | Request::RefreshConntrack(_)
        );
        if !is_update || self.unsent.len() + 1 == MAX_BATCH {
            self.deadline = Some(Duration::ZERO);
        }
        if self.unsent.len() < MAX_UNSENT {
            self.unsent.push_back(request);
        }
    }

    pub(super) fn is_backlogged(&self) -> bool {
        self.unsent.len() >= BACKLOG
    }

    /// Whether requests that can be repeated should be dropped, so that they stop no queries.
    pub(super) fn is_half_backlogged(&self) -> bool {
        self.unsent.len() >= BACKLOG / 2
    }

    /// Whether background work can be added without delaying queries.
    pub(super) fn is_nearly_empty(&self) -> bool {
        self.unsent.len() < MAX_BATCH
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

/// Scans the open connections: periodically to refresh their conntrack entries, and after a change to
/// the routes or IPsec policies to check that they are still allowed.
#[derive(Default)]
pub(super) struct ConnectionScan {
    /// The next slot of each scan, while it is running.
    refresh_cursor: Option<usize>,
    check_cursor: Option<usize>,
    /// Whether the routes have changed since the last check began.
    pub(super) is_check_due: bool,
    next_refresh: Duration,
}

impl ConnectionScan {
    pub(super) fn is_active(&self) -> bool {
        self.refresh_cursor.or(self.check_cursor).is_some() || self.is_check_due
    }

    pub(super) fn step(
        &mut self,
        switch: &Switch,
        tx: &Transmitter,
        supervisor: &mut RequestQueue,
        time: Duration,
    ) {
        if self.refresh_cursor.is_none() && time >= self.next_refresh {
            (self.refresh_cursor, self.next_refresh) = (Some(0), time + REFRESH_INTERVAL);
        }
        if self.check_cursor.is_none() && std::mem::take(&mut self.is_check_due) {
            self.check_cursor = Some(0);
        }
        if !supervisor.is_nearly_empty() {
            return;
        }
        let now = time.as_secs() as Seconds;
        let next_page = |cursor: &mut Option<usize>| {
            let page = cursor.and_then(|at| switch.connections.page(at..at + SCAN_STEP, now));
            *cursor = cursor.filter(|_| page.is_some()).map(|at| at + SCAN_STEP);
            page.into_iter().flatten()
        };
        for wire in next_page(&mut self.refresh_cursor).filter_map(|it| it.in_conntrack) {
            supervisor.push(Request::RefreshConntrack(wire));
        }
        for connection in next_page(&mut self.check_cursor) {
            supervisor.push(Request::Check(FlowCheck {
                token: None,
                tuple: connection.tuple,
                credentials: (connection.user, 0),
                interface: tx.ifindex(connection.interface),
                probe: None,
            }));
        }
    }
}
