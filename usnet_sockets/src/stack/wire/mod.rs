//! From an IP packet to a frame in a queue: route, neighbour, Ethernet header and offloads.

mod neighbours;
mod routes;

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::num::NonZeroU16;

use smoltcp::time::Instant;
use smoltcp::wire::TcpRepr;
use usnet_devices::control::Interface;
use usnet_devices::os::network::{Route, StaticNeighbour};
use usnet_devices::packet::{ETHERNET_HEADER_LEN, Mac, Tuple, protocol, write_ethernet_header};
use usnet_devices::queue::{Full, Transmit, Wakeup};
use usnet_devices::{Frame, Offload, Pool, TransportChecksum, checksum, offload};

use super::connection::RETRY;
use super::segment;
use neighbours::Neighbours;
use routes::Routes;

/// The most frames kept for a full queue. Connections stop sending as soon as there is one, so
/// these are the pieces of one large segment, and replies.
const MAX_BACKLOG: usize = 2048;

/// A connection's tuple, and the interface that its packets use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Path {
    pub(crate) interface: u32,
    pub(crate) tuple: Tuple,
}

struct Link {
    interface: Interface,
    queue: Box<dyn Transmit>,
    backlog: VecDeque<Frame>,
    neighbours: Neighbours,
    unflushed: bool,
}

impl Link {
    fn send(&mut self, frame: Frame, pool: &mut Pool) {
        self.unflushed = true;
        // A frame that fits no link is lost, as it would be on the way.
        let _ = offload::fit(frame, self.queue.capabilities(), pool, |frame, pool| {
            let refused = if self.backlog.is_empty() {
                self.queue.enqueue(frame, pool)
            } else {
                Err(Full(frame))
            };
            match refused {
                Ok(()) => {}
                Err(Full(frame)) if self.backlog.len() < MAX_BACKLOG => {
                    self.backlog.push_back(frame)
                }
                Err(Full(frame)) => pool.recycle(frame),
            }
        });
    }

    /// Returns whether the backlog is gone.
    fn send_backlog(&mut self, pool: &mut Pool) -> bool {
        while let Some(frame) = self.backlog.pop_front() {
            if let Err(Full(frame)) = self.queue.enqueue(frame, pool) {
                self.backlog.push_front(frame);
                return false;
            }
            self.unflushed = true;
        }
        true
    }
}

/// The sending side of all interfaces. A packet for one that is not there is lost.
#[derive(Default)]
pub(super) struct Wire {
    links: Vec<Link>,
    routes: Routes,
    fixed: BTreeMap<(u32, IpAddr), Mac>,
    pool: Pool,
}

fn find(links: &mut [Link], interface: u32) -> Option<&mut Link> {
    links
        .iter_mut()
        .find(|link| link.interface.index == interface)
}

impl Wire {
    pub(super) fn set_links(&mut self, links: Vec<(Interface, Box<dyn Transmit>)>) {
        let link = |(interface, queue)| Link {
            interface,
            queue,
            backlog: VecDeque::new(),
            neighbours: Neighbours::default(),
            unflushed: false,
        };
        self.links = links.into_iter().map(link).collect();
    }

    pub(super) fn set_tables(&mut self, routes: &[Route], fixed: &[StaticNeighbour]) {
        self.routes = Routes::new(routes);
        self.fixed = fixed
            .iter()
            .map(|fixed| ((fixed.interface, fixed.address), fixed.mac))
            .collect();
    }

    /// The most payload that a segment can carry on the path's interface.
    pub(super) fn mss(&mut self, path: &Path) -> Option<u16> {
        let mtu = find(&mut self.links, path.interface)?
            .interface
            .mtu
            .min(65_535);
        Some(
            mtu.saturating_sub(segment::ip_header_len(&path.tuple) + 20)
                .max(48) as u16,
        )
    }

    pub(super) fn has_room(&mut self, interface: u32) -> bool {
        find(&mut self.links, interface).is_none_or(|link| link.send_backlog(&mut self.pool))
    }

    pub(super) fn send_segment(&mut self, now: Instant, path: &Path, segment: &TcpRepr<'_>) {
        let len = segment::ip_header_len(&path.tuple) + segment.buffer_len();
        self.send(now, path, len, u16::MAX, |packet| {
            segment::write(&path.tuple, segment, packet);
        });
    }

    /// Has `fill` write a TCP packet of `len` bytes, and sends it in segments of `mss`.
    pub(super) fn send<R>(
        &mut self,
        now: Instant,
        path: &Path,
        len: usize,
        mss: u16,
        fill: impl FnOnce(&mut [u8]) -> R,
    ) -> R {
        let Path { interface, tuple } = *path;
        let mut frame = self.pool.take(ETHERNET_HEADER_LEN + len);
        let result = fill(&mut frame[ETHERNET_HEADER_LEN..]);
        let (Some(link), Some(hop)) = (
            find(&mut self.links, interface),
            self.routes.next_hop(interface, tuple.remote),
        ) else {
            self.pool.recycle(frame);
            return result;
        };

        let start = ETHERNET_HEADER_LEN + segment::ip_header_len(&tuple);
        let place = TransportChecksum {
            start: start as u16,
            field: TransportChecksum::TCP_FIELD,
        };
        let partial = checksum::pseudo_header(
            tuple.local,
            tuple.remote,
            protocol::TCP,
            (frame.len() - start) as u16,
        );
        frame[start + usize::from(place.field)..][..2].copy_from_slice(&partial.to_be_bytes());
        let large = NonZeroU16::new(mss).filter(|_| frame.len() - start > 20 + usize::from(mss));
        frame.offload = large.map_or(Offload::Partial(place), |mss| Offload::Segments(place, mss));

        let fixed = self.fixed.get(&(interface, hop)).copied();
        let mac = fixed.or_else(|| link.neighbours.resolve(now, hop, tuple.local));
        write_ethernet_header(
            &mut frame,
            link.interface.mac,
            mac.unwrap_or_default(),
            tuple.local.is_ipv4(),
        );
        match mac {
            Some(_) => link.send(frame, &mut self.pool),
            None => link.neighbours.hold(hop, frame, &mut self.pool),
        }
        result
    }

    pub(super) fn learn(&mut self, now: Instant, interface: u32, address: IpAddr, mac: Mac) {
        if let Some(link) = find(&mut self.links, interface) {
            for mut frame in link.neighbours.learn(now, address, mac) {
                frame[..6].copy_from_slice(&mac);
                link.send(frame, &mut self.pool);
            }
        }
    }

    /// Sends all that can be sent, and returns when this should be called again at the latest.
    pub(super) fn flush(&mut self, now: Instant, doorbells: &mut Vec<Wakeup>) -> Option<Instant> {
        let flush = |link: &mut Link| {
            for question in link
                .neighbours
                .poll(now, link.interface.mac, &mut self.pool)
            {
                link.send(question, &mut self.pool);
            }
            let all_queued = link.send_backlog(&mut self.pool);
            if link.unflushed {
                let flushed = link.queue.flush(&mut self.pool);
                link.unflushed = flushed.unfinished;
                doorbells.extend(Some(flushed.wakeup).filter(Wakeup::is_owed));
            }
            if all_queued && !link.unflushed {
                link.neighbours.deadline()
            } else {
                Some(now + RETRY)
            }
        };
        self.links.iter_mut().filter_map(flush).min()
    }
}
