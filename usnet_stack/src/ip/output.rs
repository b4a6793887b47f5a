//! How TCP reaches the IP layer.

use std::ops::DerefMut;

use smoltcp::time::Instant;
use usnet_packet::Mac;

use super::frames::OutgoingSegment;
use super::layer::IpLayer;
use super::routing::next_hop;
use super::transmit::TransmitQueue;
use crate::options::IpSettings;
use crate::path::Path;
use crate::segment;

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
        let ip = self();
        let mtu = ip.link(path.interface)?.interface.mtu;
        let mtu = mtu.saturating_sub(ip.mtu_reduction);
        Some(segment::mss_for(&path.tuple, mtu))
    }

    fn is_for_us(&self, path: &Path, destination_mac: Mac) -> bool {
        (self().link(path.interface)).is_some_and(|it| it.is_for_us(&path.tuple, destination_mac))
    }

    fn has_room(&self, path: &Path) -> bool {
        self().has_room(path.interface)
    }

    fn block(&self, path: &Path) {
        self().block(path);
    }

    fn send(&self, now: Instant, path: &Path, segment: &OutgoingSegment<'_>) {
        let IpLayer { links, pool, .. } = &mut *self();
        if let Some((hop, link)) = next_hop(links, path, segment.settings) {
            let frame = segment.to_frame(&path.tuple, link.interface.mtu, pool);
            link.send_via(now, hop, path.tuple, frame, pool);
        }
    }

    fn mark_next_hop_stale(&self, now: Instant, path: &Path, settings: IpSettings) {
        if let Some((hop, link)) = next_hop(&mut self().links, path, settings) {
            link.neighbours.mark_stale(now, hop);
        }
    }
}
