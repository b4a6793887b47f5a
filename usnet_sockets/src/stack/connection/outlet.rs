//! The way out for one connection, for the length of one call.

use parking_lot::Mutex;
use smoltcp::time::Instant;

use crate::options::Marks;
use crate::stack::segment::Header;
use crate::stack::wire::{Path, Wire};

pub(in crate::stack) struct Outlet<'a> {
    pub(in crate::stack) now: Instant,
    pub(in crate::stack) wire: &'a Mutex<Wire>,
    pub(in crate::stack) path: &'a Path,
    /// The widest window either way.
    pub(in crate::stack) max_window: usize,
    /// Whether a timer may run long after it is due.
    pub(in crate::stack) has_lazy_timers: bool,
    /// The connection fills this in from its options.
    pub(in crate::stack) marks: Marks,
    /// Whether the wire now needs a flush.
    pub(in crate::stack) sent: bool,
    /// Whether the connection has more to send than the link's queue would take.
    pub(in crate::stack) blocked: bool,
}

impl Outlet<'_> {
    pub(super) fn has_room(&mut self) -> bool {
        self.blocked = !self.wire.lock().has_room(self.path.interface);
        !self.blocked
    }

    pub(super) fn send(&mut self, header: &Header) {
        self.sent = true;
        self.wire
            .lock()
            .send_header(self.now, self.path, self.marks, header);
    }

    pub(super) fn send_data(&mut self, header: &Header, payload: [&[u8]; 2], mss: usize) {
        self.sent = true;
        self.wire
            .lock()
            .send(self.now, self.path, self.marks, header, payload, mss);
    }

    /// Has the next hop asked for its Ethernet address again (RFC 4861 §7.3.1).
    pub(super) fn doubt_neighbour(&mut self) {
        self.wire.lock().doubt(self.now, self.path, self.marks);
    }
}
