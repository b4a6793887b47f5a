//! Walks through the open connections, a few in each round: to keep their entries in conntrack alive,
//! and to check them against routes and IPsec policies that have changed.

use std::time::Duration;

use super::link::SupervisorLink;
use crate::forwarder::outlet::Outlets;
use crate::ipc::firewall::{FlowCheck, Request};
use crate::switch::{Seconds, Switch};

/// A refreshed entry lives for 180 s.
const REFRESH_INTERVAL: Duration = Duration::from_secs(40);
/// How many slots of the table a round looks at.
const STEP: usize = 256;

#[derive(Default)]
pub(super) struct Review {
    /// The next slot of each walk that is under way.
    refreshing: Option<usize>,
    checking: Option<usize>,
    /// Whether the routes have changed since that check began.
    is_check_due: bool,
    next_refresh: Duration,
}

impl Review {
    pub(super) fn check_routes(&mut self) {
        self.is_check_due = true;
    }

    pub(super) fn is_under_way(&self) -> bool {
        self.refreshing.or(self.checking).is_some() || self.is_check_due
    }

    pub(super) fn step(
        &mut self,
        switch: &Switch,
        outlets: &Outlets,
        supervisor: &mut SupervisorLink,
        time: Duration,
    ) {
        if self.refreshing.is_none() && time >= self.next_refresh {
            (self.refreshing, self.next_refresh) = (Some(0), time + REFRESH_INTERVAL);
        }
        if self.checking.is_none() && std::mem::take(&mut self.is_check_due) {
            self.checking = Some(0);
        }
        if !supervisor.has_time_to_spare() {
            return;
        }
        let now = time.as_secs() as Seconds;
        let next_page = |next: &mut Option<usize>| {
            let page = next.and_then(|index| switch.connection_page(index, STEP, now));
            *next = next.filter(|_| page.is_some()).map(|index| index + STEP);
            page.into_iter().flatten()
        };
        for wire in next_page(&mut self.refreshing).filter_map(|it| it.in_conntrack) {
            supervisor.request(Request::RefreshConntrack(wire));
        }
        for open in next_page(&mut self.checking) {
            supervisor.request(Request::Check(FlowCheck {
                token: None,
                tuple: open.tuple,
                credentials: (open.user, 0),
                interface: outlets.index_of(open.interface),
                probe: None,
            }));
        }
    }
}
