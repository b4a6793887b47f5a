//! Waiting for an answer from usnetd.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use super::daemon::{Ticket, copy_error};
use super::event_loop::EventLoops;
use crate::events::{Events, UniqueKey, Waiter};
use crate::poll::wait_until;
use crate::socket::{Answer, Drive, Pending, Waitable, Watch};

struct TicketWatch {
    ticket: Arc<Ticket>,
    loops: Arc<EventLoops>,
}

/// `None` if the request has succeeded already.
pub(super) fn pending(loops: &Arc<EventLoops>, ticket: &Arc<Ticket>) -> Pending {
    let watch = || TicketWatch {
        ticket: Arc::clone(ticket),
        loops: Arc::clone(loops),
    };
    (!matches!(ticket.outcome(), Some(Ok(())))).then(|| Arc::new(watch()) as _)
}

impl Watch for TicketWatch {
    fn watch(&self, waiter: Waiter<'_>) -> Events {
        self.ticket.watch(waiter)
    }

    fn unwatch(&self, key: UniqueKey) {
        self.ticket.unwatch(key);
    }

    fn needs_driving(&self) -> Option<Arc<dyn Drive>> {
        self.loops.needs_driving()
    }
}

impl Answer for TicketWatch {
    fn outcome(&self) -> Option<io::Result<()>> {
        Some(self.ticket.outcome()?.map_err(|error| copy_error(&error)))
    }

    fn wait_until(&self, deadline: Option<Instant>) -> io::Result<()> {
        wait_until(Waitable::Ours(self), Events::READABLE, deadline).map(drop)
    }

    fn owed_since(&self) -> Instant {
        self.ticket.owed_since
    }
}
