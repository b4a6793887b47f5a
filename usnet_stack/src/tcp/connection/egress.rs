//! What a connection needs to send segments. It lives for one call into the connection.

use smoltcp::time::Instant;

use crate::ip::OutgoingSegment;
use crate::options::IpSettings;
use crate::path::Path;
use crate::segment::Header;
use crate::tcp::output::Output;

/// What stays the same throughout a connection.
#[derive(Clone, Copy)]
pub(super) struct Context {
    pub(super) path: Path,
    /// The largest window in either direction.
    pub(super) max_window: usize,
    /// Whether timers may run late, because there is no background thread.
    pub(super) has_lazy_timers: bool,
}

pub(super) struct Egress<'a> {
    pub(super) now: Instant,
    pub(super) context: Context,
    settings: IpSettings,
    ip: &'a dyn Output,
    /// Set once a segment has been queued, so that the caller flushes.
    pub(super) has_sent: bool,
    /// Set if the connection had more to send, but the transmit queue was full.
    pub(super) is_blocked: bool,
}

impl<'a> Egress<'a> {
    pub(super) fn new(
        now: Instant,
        context: Context,
        settings: IpSettings,
        ip: &'a dyn Output,
    ) -> Self {
        Self {
            now,
            context,
            settings,
            ip,
            has_sent: false,
            is_blocked: false,
        }
    }

    pub(super) fn has_room(&mut self) -> bool {
        self.is_blocked = !self.ip.has_room(&self.context.path);
        !self.is_blocked
    }

    pub(super) fn send(&mut self, header: &Header) {
        self.send_data(header, [&[], &[]], 0);
    }

    pub(super) fn send_data(&mut self, header: &Header, payload: [&[u8]; 2], mss: usize) {
        self.has_sent = true;
        let settings = self.settings;
        let segment = OutgoingSegment {
            header,
            payload,
            mss,
            settings,
        };
        self.ip.send(self.now, &self.context.path, &segment);
    }

    /// Resolves the next hop's MAC address again, because a timeout suggests that it is stale
    /// (RFC 4861 §7.3.1).
    pub(super) fn reprobe_neighbour(&mut self) {
        (self.ip).mark_next_hop_stale(self.now, &self.context.path, self.settings);
    }
}
