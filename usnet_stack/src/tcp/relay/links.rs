//! The relay's transmit queues, one on each side of each interface, and how a leg sends on them.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

use smoltcp::time::Instant;
use smoltcp::wire::TcpControl;
use usnet_packet::{Ip, Mac, Packet, Pool, Side, Tuple, write_ethernet_header};

use crate::counters::{Counter, Counters};
use crate::ip::{OutgoingSegment, Output, PathMtus, SplitFrame, TransmitQueue, Transmitter};
use crate::options::IpSettings;
use crate::path::Path;
use crate::segment::{self, Header};

/// The MSS alone limits our segments. The switch fits them to the interface's MTU.
const NO_MTU: usize = u16::MAX as usize;
/// The MTU that is assumed before an interface has had a queue.
const DEFAULT_MTU: usize = 1500;

/// How a frame has arrived on one side, and so how the other side's frames leave.
#[derive(Clone, Copy)]
pub(super) struct Hop {
    pub(super) interface: u32,
    pub(super) source: Mac,
    pub(super) destination: Mac,
    /// The kernel's hop limit and traffic class. A peer's are not passed on.
    settings: IpSettings,
}

impl Hop {
    #[inline]
    pub(super) fn of(side: Side, interface: u32, packet: &Packet, ip: &Ip, frame: &[u8]) -> Self {
        let settings = match side {
            Side::Wire => IpSettings::default(),
            Side::Kernel => IpSettings {
                hop_limit: [Some(ip.hop_limit(frame)); 2],
                traffic_class: [ip.traffic_class(frame); 2],
                device: None,
            },
        };
        Self {
            interface,
            source: packet.source_mac,
            destination: packet.destination_mac,
            settings,
        }
    }

    /// The way back to the frame's sender.
    pub(super) fn reversed(self) -> Self {
        Self {
            source: self.destination,
            destination: self.source,
            settings: IpSettings::default(),
            ..self
        }
    }

    /// Each side's hop for a connection whose first frame has arrived on `side` by this one.
    pub(super) fn for_both_sides(self, side: Side) -> [Self; 2] {
        Side::BOTH.map(|it| if it == side { self.reversed() } else { self })
    }
}

struct Link<Q> {
    transmitter: Transmitter<Q>,
    mtu: usize,
    /// The legs that wait for room in the queue, each once.
    blocked: VecDeque<Tuple>,
}

pub(super) struct Links<Q> {
    /// By side, and then by interface.
    all: [Vec<Link<Q>>; 2],
    pub(super) counters: Counters,
    path_mtus: PathMtus,
    pub(super) pool: Pool,
}

impl<Q: TransmitQueue> Links<Q> {
    pub(super) fn new() -> Self {
        Self {
            all: [Vec::new(), Vec::new()],
            counters: Counters::default(),
            path_mtus: PathMtus::default(),
            pool: Pool::default(),
        }
    }

    pub(super) fn set(&mut self, side: Side, interface: u32, queue: Option<Q>) {
        let new = || Link {
            transmitter: Transmitter::new(),
            mtu: DEFAULT_MTU,
            blocked: VecDeque::new(),
        };
        let (index, len) = (interface as usize, self.all[side].len());
        (self.all.iter_mut()).for_each(|links| links.resize_with(len.max(index + 1), new));
        let link = &mut self.all[side][index];
        link.mtu = queue.as_ref().map_or(link.mtu, |it| it.capabilities().mtu);
        link.transmitter.queue = queue;
    }

    /// The MSS that the hop's interface allows.
    pub(super) fn mss(&self, side: Side, hop: &Hop, tuple: &Tuple) -> usize {
        segment::mss_for(tuple, self.all[side][hop.interface as usize].mtu)
    }

    pub(super) fn count(&mut self, side: Side, counter: Counter, count: u64) {
        if side == Side::Wire {
            self.counters.add(counter, count);
        }
    }

    /// Builds the frame for a segment of the leg with this tuple.
    pub(super) fn build<'a>(
        &mut self,
        hop: &Hop,
        tuple: &Tuple,
        segment: &OutgoingSegment<'a>,
    ) -> SplitFrame<'a> {
        let segment = OutgoingSegment {
            settings: hop.settings,
            ..*segment
        };
        let mut frame = segment.to_frame(tuple, NO_MTU, &mut self.pool);
        write_ethernet_header(
            frame.headers_mut(),
            hop.source,
            hop.destination,
            tuple.local.is_ipv4(),
        );
        frame
    }

    pub(super) fn send(&mut self, side: Side, hop: &Hop, tuple: &Tuple, segment: &OutgoingSegment) {
        let counter = match segment.is_retransmission {
            true => Counter::TcpRetransSegs,
            false => Counter::TcpOutSegs,
        };
        self.count(side, counter, segment.count());
        let is_reset = segment.header.control == TcpControl::Rst;
        self.count(side, Counter::TcpOutRsts, is_reset.into());
        let frame = self.build(hop, tuple, segment);
        self.send_frame(side, hop, frame);
    }

    /// Sends a segment without payload.
    pub(super) fn send_header(&mut self, side: Side, hop: &Hop, tuple: &Tuple, header: &Header) {
        self.send(
            side,
            hop,
            tuple,
            &OutgoingSegment::empty(header, hop.settings),
        );
    }

    pub(super) fn send_frame<'a>(
        &mut self,
        side: Side,
        hop: &Hop,
        frame: impl Into<SplitFrame<'a>>,
    ) {
        let link = &mut self.all[side][hop.interface as usize];
        link.transmitter.send(frame, NO_MTU, &mut self.pool);
    }

    /// The next blocked leg that can send again.
    pub(super) fn pop_unblocked(&mut self, side: Side) -> Option<Tuple> {
        let mut links = self.all[side]
            .iter_mut()
            .filter(|it| !it.blocked.is_empty());
        let link = links.find_map(|it| it.transmitter.drain_backlog(&mut self.pool).then_some(it));
        link?.blocked.pop_front()
    }

    /// Returns whether nothing is left to send.
    pub(super) fn flush(&mut self, wakeups: &mut Q::Wakeups) -> bool {
        let mut is_done = true;
        for link in self.all.iter_mut().flatten() {
            is_done &= link.transmitter.flush(&mut self.pool, wakeups) && link.blocked.is_empty();
        }
        is_done
    }
}

/// What one leg sends through, for one call.
pub(super) struct LegOutput<'a, Q> {
    links: &'a RefCell<Links<Q>>,
    side: Side,
    hop: &'a Hop,
    /// Set if a timeout has made the leg doubt its hop.
    pub(super) is_hop_stale: Cell<bool>,
}

impl<'a, Q> LegOutput<'a, Q> {
    pub(super) fn new(links: &'a RefCell<Links<Q>>, side: Side, hop: &'a Hop) -> Self {
        Self {
            links,
            side,
            hop,
            is_hop_stale: Cell::new(false),
        }
    }
}

impl<Q: TransmitQueue> Output for LegOutput<'_, Q> {
    fn mss(&self, path: &Path) -> Option<usize> {
        Some(self.links.borrow().mss(self.side, self.hop, &path.tuple))
    }

    fn is_for_us(&self, _: &Path, _: Mac) -> bool {
        true
    }

    fn has_room(&self, _: Instant, _: &Path, _: IpSettings) -> bool {
        let Links { all, pool, .. } = &mut *self.links.borrow_mut();
        let link = &mut all[self.side][self.hop.interface as usize];
        link.transmitter.drain_backlog(pool)
    }

    fn block(&self, _: Instant, path: &Path, _: IpSettings) {
        let link = &mut self.links.borrow_mut().all[self.side][self.hop.interface as usize];
        link.blocked.push_back(path.tuple);
    }

    fn send(&self, _: Instant, path: &Path, segment: &OutgoingSegment<'_>) {
        (self.links.borrow_mut()).send(self.side, self.hop, &path.tuple, segment);
    }

    fn path_mtu(&self, now: Instant, path: &Path) -> Option<usize> {
        (self.side == Side::Wire)
            .then(|| self.links.borrow().path_mtus.get(now, path.tuple.remote))?
    }

    fn set_path_mtu(&self, now: Instant, path: &Path, mtu: usize) {
        (self.links.borrow_mut().path_mtus).set(now, path.tuple.remote, mtu);
    }

    fn count(&self, counter: Counter) {
        self.links.borrow_mut().count(self.side, counter, 1);
    }

    fn mark_next_hop_stale(&self, _: Instant, _: &Path, _: IpSettings) {
        self.is_hop_stale.set(true);
    }
}
