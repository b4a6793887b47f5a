//! What a connection needs to send segments. It lives for one call into the connection.

use smoltcp::time::Instant;

use crate::ip::{OutgoingSegment, Output};
use crate::options::IpSettings;
use crate::path::Path;
use crate::segment::Header;

pub(super) struct Egress<'a> {
    pub(super) now: Instant,
    pub(super) path: Path,
    /// The largest window in either direction.
    pub(super) max_window: usize,
    pub(super) settings: IpSettings,
    pub(super) ip: &'a dyn Output,
    /// Set once a segment has been queued, so that the caller flushes.
    pub(super) has_sent: bool,
    /// Set if the connection had more to send, but the transmit queue was full or the route unknown.
    pub(super) is_blocked: bool,
}

impl Egress<'_> {
    pub(super) fn has_room(&mut self) -> bool {
        self.is_blocked = !self.ip.has_room(self.now, &self.path, self.settings);
        !self.is_blocked
    }

    pub(super) fn send(&mut self, header: &Header) {
        self.send_data(header, [&[], &[]], 0, false);
    }

    /// Returns how many segments that makes on the wire.
    pub(super) fn send_data(
        &mut self,
        header: &Header,
        payload: [&[u8]; 2],
        mss: usize,
        is_retransmission: bool,
    ) -> u64 {
        self.has_sent = true;
        let segment = OutgoingSegment {
            header,
            payload,
            mss,
            is_retransmission,
            settings: self.settings,
        };
        self.ip.send(self.now, &self.path, &segment);
        segment.count()
    }

    /// Checks the route and the next hop, since a timeout suggests that they are stale (RFC 4861 §7.3.1).
    pub(super) fn reprobe_neighbour(&mut self) {
        (self.ip).mark_next_hop_stale(self.now, &self.path, self.settings);
    }
}
