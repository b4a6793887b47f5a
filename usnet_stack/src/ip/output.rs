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
    /// The MSS that the path's interface allows. `None` if there is no such interface.
    fn mss(&self, path: &Path) -> Option<usize>;

    /// Whether a segment that belongs to no connection is addressed to this stack.
    fn is_for_us(&self, path: &Path, destination_mac: Mac) -> bool;

    /// Whether the interface's transmit queue can take more.
    fn has_room(&self, path: &Path) -> bool;

    /// See [`IpLayer::block`].
    fn block(&self, path: &Path);

    /// Routes and queues a segment.
    fn send(&self, now: Instant, path: &Path, segment: &OutgoingSegment<'_>);

    /// Makes the next packet trigger ARP or neighbour discovery for the next hop.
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
        let mtu = ip.iface(path.interface)?.interface.mtu;
        let mtu = mtu.saturating_sub(ip.mtu_reduction);
        Some(segment::mss_for(&path.tuple, mtu))
    }

    fn is_for_us(&self, path: &Path, destination_mac: Mac) -> bool {
        (self().iface(path.interface)).is_some_and(|it| it.is_for_us(&path.tuple, destination_mac))
    }

    fn has_room(&self, path: &Path) -> bool {
        self().has_room(path.interface)
    }

    fn block(&self, path: &Path) {
        self().block(path);
    }

    fn send(&self, now: Instant, path: &Path, segment: &OutgoingSegment<'_>) {
        let IpLayer { ifaces, pool, .. } = &mut *self();
        if let Some((hop, iface)) = next_hop(ifaces, path, segment.settings) {
            let frame = segment.to_frame(&path.tuple, iface.interface.mtu, pool);
            iface.send_via(now, hop, path.tuple, frame, pool);
        }
    }

    fn mark_next_hop_stale(&self, now: Instant, path: &Path, settings: IpSettings) {
        if let Some((hop, iface)) = next_hop(&mut self().ifaces, path, settings) {
            iface.neighbours.mark_stale(now, hop);
        }
    }
}
