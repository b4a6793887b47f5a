//! How TCP reaches the IP layer.

use std::ops::DerefMut;

use smoltcp::time::Instant;
use usnet_packet::Mac;

use crate::ip::{IpLayer, OutgoingSegment, TransmitQueue};
use crate::options::IpSettings;
use crate::path::Path;

/// What TCP needs from an [`IpLayer`]. It is implemented for every closure that borrows one, such
/// as `|| mutex.lock()`, and the borrow lasts for one method call.
pub trait Output {
    /// The MSS that the path's link allows. `None` if there is no such link.
    fn mss(&self, path: &Path) -> Option<usize>;

    /// Whether a segment that belongs to no connection is addressed to this stack.
    fn is_for_us(&self, path: &Path, destination_mac: Mac) -> bool;

    /// Whether the link's transmit queue can take more.
    fn has_room(&self, path: &Path) -> bool;

    /// See [`IpLayer::block`].
    fn block(&self, path: &Path);

    /// Routes and queues a segment.
    fn send(&self, now: Instant, path: &Path, segment: &OutgoingSegment<'_>);

    /// Has the next hop's Ethernet address resolved again.
    fn mark_next_hop_stale(&self, now: Instant, path: &Path, settings: IpSettings);
}

impl<F, B, Q> Output for F
where
    F: Fn() -> B,
    B: DerefMut<Target = IpLayer<Q>>,
    Q: TransmitQueue,
{
    fn mss(&self, path: &Path) -> Option<usize> {
        self().mss(path)
    }

    fn is_for_us(&self, path: &Path, destination_mac: Mac) -> bool {
        self().is_for_us(path, destination_mac)
    }

    fn has_room(&self, path: &Path) -> bool {
        self().has_room(path.interface)
    }

    fn block(&self, path: &Path) {
        self().block(path);
    }

    fn send(&self, now: Instant, path: &Path, segment: &OutgoingSegment<'_>) {
        self().send_segment(now, path, segment);
    }

    fn mark_next_hop_stale(&self, now: Instant, path: &Path, settings: IpSettings) {
        self().mark_next_hop_stale(now, path, settings);
    }
}
