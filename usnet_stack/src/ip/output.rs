//! How TCP reaches the IP layer.

use std::ops::DerefMut;

use smoltcp::time::Instant;
use smoltcp::wire::TcpControl;
use usnet_packet::signal::{self, SWITCH_MAC};
use usnet_packet::{Mac, write_ethernet_header};

use super::frames::OutgoingSegment;
use super::layer::IpLayer;
use super::transmit::TransmitQueue;
use crate::counters::Counter;
use crate::options::IpSettings;
use crate::path::{AddressType, Path};

/// What TCP needs from an [`IpLayer`]. It is implemented for every closure that borrows one, such
/// as `|| mutex.lock()`, and the borrow lasts for one method call.
pub trait Output {
    /// The MSS that the path's interface allows, and its route if that is known. `None` if there is no such interface.
    fn mss(&self, path: &Path) -> Option<usize>;

    /// Whether a segment that belongs to no connection is addressed to this stack.
    fn is_for_us(&self, path: &Path, destination_mac: Mac) -> bool;

    /// Whether the flow's route is known, and its transmit queue can take more.
    fn has_room(&self, now: Instant, path: &Path, settings: IpSettings) -> bool;

    /// See [`IpLayer::block`].
    fn block(&self, now: Instant, path: &Path, settings: IpSettings);

    /// Routes and queues a segment. For one with payload, check [`Self::has_room`] first.
    fn send(&self, now: Instant, path: &Path, segment: &OutgoingSegment<'_>);

    /// The MTU that ICMP has lately reported for the path's peer.
    fn path_mtu(&self, now: Instant, path: &Path) -> Option<usize>;

    /// Keeps the MTU from an ICMP error for later connections.
    fn set_path_mtu(&self, now: Instant, path: &Path, mtu: usize);

    /// Counts a rare event of a connection, which has no counters of its own.
    fn count(&self, counter: Counter);

    /// Asks for the route again, and makes the next packet trigger a check of the next hop.
    fn mark_next_hop_stale(&self, now: Instant, path: &Path, settings: IpSettings);

    /// Whether a switch on the path's interface exchanges [signals](usnet_packet::signal) with us.
    /// The next two methods may be called only if so.
    fn has_switch(&self, _: &Path) -> bool {
        false
    }

    /// Gives the switch back a segment from the peer, for another stack.
    fn return_segment(&self, _: &Path, _: &OutgoingSegment<'_>) {}

    /// Asks the switch to give a connection to another stack, with its state and its received data.
    /// Returns `false` if the channel has no room for those.
    fn hand_over(&self, _: &Path, _parts: [&[u8]; 2]) -> bool {
        false
    }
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
        (self().iface(path.interface)).is_some_and(|it| it.is_for_us(&path.tuple, destination_mac))
    }

    fn has_room(&self, now: Instant, path: &Path, settings: IpSettings) -> bool {
        self().has_room(now, (path, AddressType::Unicast), settings)
    }

    fn block(&self, now: Instant, path: &Path, settings: IpSettings) {
        self().block(now, (path, AddressType::Unicast), settings);
    }

    fn send(&self, now: Instant, path: &Path, segment: &OutgoingSegment<'_>) {
        let mut ip = self();
        match segment.is_retransmission {
            true => ip.counters.add(Counter::TcpRetransSegs, segment.count()),
            false => ip.counters.add(Counter::TcpOutSegs, segment.count()),
        }
        let is_reset = segment.header.control == TcpControl::Rst;
        ip.counters.add(Counter::TcpOutRsts, is_reset.into());
        ip.send_segment(now, path, segment);
    }

    fn path_mtu(&self, now: Instant, path: &Path) -> Option<usize> {
        self().path_mtus.get(now, path.tuple.remote)
    }

    fn set_path_mtu(&self, now: Instant, path: &Path, mtu: usize) {
        self().path_mtus.set(now, path.tuple.remote, mtu);
    }

    fn count(&self, counter: Counter) {
        self().counters.add(counter, 1);
    }

    fn mark_next_hop_stale(&self, now: Instant, path: &Path, settings: IpSettings) {
        self().mark_next_hop_stale(now, path, settings);
    }

    fn has_switch(&self, path: &Path) -> bool {
        self().has_switch(path.interface)
    }

    fn return_segment(&self, path: &Path, segment: &OutgoingSegment<'_>) {
        self().send_on(path.interface, |mtu, pool| {
            let mut frame = segment.to_frame(&path.tuple.reversed(), mtu, pool).join();
            write_ethernet_header(
                &mut frame,
                SWITCH_MAC,
                SWITCH_MAC,
                path.tuple.local.is_ipv4(),
            );
            frame
        });
    }

    fn hand_over(&self, path: &Path, parts: [&[u8]; 2]) -> bool {
        let mut ip = self();
        let has_room = ip.has_room_for_signal(path.interface, parts[0].len() + parts[1].len());
        if has_room {
            ip.send_on(path.interface, |_, pool| {
                signal::build(signal::Kind::Handover, &path.tuple, &parts, pool)
            });
        }
        has_room
    }
}
