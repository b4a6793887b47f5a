//! What a connection needs to send segments. It lives for one call into the connection.

use parking_lot::Mutex;
use smoltcp::time::Instant;

use crate::options::Marks;
use crate::stack::segment::Header;
use crate::stack::wire::{Path, Wire};

pub(in crate::stack) struct Egress<'a> {
    pub(in crate::stack) now: Instant,
    pub(in crate::stack) wire: &'a Mutex<Wire>,
    pub(in crate::stack) path: &'a Path,
    /// The largest window in either direction.
    pub(in crate::stack) max_window: usize,
    /// Whether timers may run late, because there is no background thread.
    pub(in crate::stack) has_lazy_timers: bool,
    /// The connection fills this in from its options.
    pub(in crate::stack) marks: Marks,
    /// Set once a segment has been queued, so that the caller flushes.
    pub(in crate::stack) sent: bool,
    /// Set if the connection had more to send, but the transmit queue was full.
    pub(in crate::stack) blocked: bool,
}

impl Egress<'_> {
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

    /// Resolves the next hop's MAC address again, because a timeout suggests that it is stale
    /// (RFC 4861 §7.3.1).
    pub(super) fn reprobe_neighbour(&mut self) {
        self.wire.lock().doubt(self.now, self.path, self.marks);
    }
}
