//! Scans the open connections in the background: periodically to refresh their conntrack entries, and
//! after a change to the routes or IPsec policies to check that they are still allowed.

use std::time::Duration;

use super::requests::RequestQueue;
use crate::dataplane::transmit::Transmitter;
use crate::ipc::firewall::{FlowCheck, Request};
use crate::switch::{Seconds, Switch};

/// Well within the 180 s for which the supervisor refreshes an entry.
const REFRESH_INTERVAL: Duration = Duration::from_secs(40);
/// How many slots of the connection table are scanned in one iteration of the event loop.
const STEP: usize = 256;

#[derive(Default)]
pub(super) struct ConnectionScan {
    /// The next slot of each scan, while it is running.
    refresh_cursor: Option<usize>,
    check_cursor: Option<usize>,
    /// Whether the routes have changed since the last check began.
    is_check_due: bool,
    next_refresh: Duration,
}

impl ConnectionScan {
    pub(super) fn recheck_routes(&mut self) {
        self.is_check_due = true;
    }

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
            let page = cursor.and_then(|index| switch.connections.page(index..index + STEP, now));
            *cursor = cursor.filter(|_| page.is_some()).map(|index| index + STEP);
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
