//! What a connection has told the tuple table and its user, so that it reports only changes.

use std::mem;

use smoltcp::time::Instant;

use super::time_wait::TimeWaitRecord;
use crate::segment::Position;

/// What [`Table::handle_event`](crate::tcp::Table::handle_event) must do to a connection's entry.
#[derive(Clone, Copy)]
pub enum TableEvent {
    /// Its timer must fire earlier.
    Schedule(Instant),
    /// It has closed. If there is a record, that takes its place.
    Close(Option<TimeWaitRecord>),
}

impl TableEvent {
    /// Whether the connection has closed. This is reported once.
    #[inline]
    pub fn is_close(&self) -> bool {
        matches!(self, Self::Close(_))
    }
}

/// The result of [`Connection::transmit`](super::Connection::transmit).
pub struct Transmitted {
    /// Whether the IP layer must be flushed.
    pub needs_flush: bool,
    /// Whether more of the peer's stream has arrived since the last call.
    pub has_new_data: bool,
    /// For the table that holds the connection.
    pub event: Option<TableEvent>,
}

#[derive(Default)]
pub(super) struct Registration {
    /// When the table's timer fires. A later deadline leaves it alone, which saves most updates.
    pub(super) timer: Option<Instant>,
    /// Whether the IP layer has the connection in its list of blocked flows.
    pub(super) is_blocked: bool,
    has_reported_close: bool,
    rcv_nxt: Position,
}

impl Registration {
    pub(super) fn schedule(&mut self, deadline: Option<Instant>) -> Option<TableEvent> {
        let deadline = deadline.filter(|&due| self.timer.is_none_or(|timer| due < timer))?;
        self.timer = Some(deadline);
        Some(TableEvent::Schedule(deadline))
    }

    pub(super) fn close(&mut self, record: Option<TimeWaitRecord>) -> Option<TableEvent> {
        (!mem::replace(&mut self.has_reported_close, true)).then_some(TableEvent::Close(record))
    }

    pub(super) fn has_advanced(&mut self, rcv_nxt: Option<Position>) -> bool {
        rcv_nxt.is_some_and(|next| mem::replace(&mut self.rcv_nxt, next) != next)
    }
}
