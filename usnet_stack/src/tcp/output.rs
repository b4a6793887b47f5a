//! How TCP reaches the IP layer, and the replies that it sends without a connection.

use std::ops::DerefMut;

use smoltcp::time::Instant;
use usnet_packet::Mac;

use crate::ingress::IncomingSegment;
use crate::ip::{IpLayer, OutgoingSegment, TransmitQueue};
use crate::options::IpSettings;
use crate::path::Path;
use crate::segment::Header;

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

/// What is to be done about a segment or an expired timer, once the `Demux` is no longer borrowed.
pub enum Dispatch<C> {
    /// This connection must handle it.
    Connection(C),
    /// A segment that belongs to no connection must be sent: a SYN-ACK, an RST, or an ACK from
    /// TIME-WAIT.
    Reply(Path, Header, IpSettings),
    /// Nothing.
    Done,
}

impl<C> Dispatch<C> {
    /// Sends the reply, if it is one, or returns the connection.
    pub fn send_reply(self, now: Instant, ip: &dyn Output) -> Option<C> {
        match self {
            Self::Connection(connection) => return Some(connection),
            Self::Reply(path, header, settings) => {
                ip.send(now, &path, &OutgoingSegment::empty(&header, settings))
            }
            Self::Done => {}
        }
        None
    }

    /// Answers with an RST, unless the segment is one.
    pub(super) fn reset(incoming: &IncomingSegment<'_>) -> Self {
        let reply = |reset| Self::Reply(incoming.path, reset, IpSettings::default());
        incoming.segment.reset_reply().map_or(Self::Done, reply)
    }
}
