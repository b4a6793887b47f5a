//! Passes datagrams between the shards' IP layers and the UDP sockets' inboxes.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::errno::Errno;
use parking_lot::RwLock;
use usnet_packet::IcmpError;
use usnet_stack::ingress::IncomingDatagram;
use usnet_stack::udp::{self, Datagram, Message, Ports};
use usnet_stack::{AddressType, Counter, Counters, Instant, Path};

use super::inbox::Inbox;
use super::shard::{Shard, Shards};
use super::wakeups::Wakeups;

type UdpInbox = Arc<Inbox<Datagram>>;

pub(crate) struct Udp {
    shards: Shards,
    pub(crate) ports: RwLock<Ports<UdpInbox>>,
    /// A clone lives while the switch has not seen us leave a shared port. Datagrams without a socket
    /// get no "port unreachable" meanwhile, since other processes still serve that port.
    pub(crate) leaving: Arc<()>,
    /// The datagrams that sockets have dropped for lack of room, and those that they have queued.
    arrivals: [AtomicU64; 2],
}

impl Udp {
    pub(super) fn new(shards: Shards) -> Self {
        Self {
            shards,
            ports: RwLock::default(),
            leaving: Arc::default(),
            arrivals: Default::default(),
        }
    }

    pub(super) fn counters(&self) -> Counters {
        let mut counters = Counters::default();
        let [dropped, queued] = self
            .arrivals
            .each_ref()
            .map(|it| it.load(Ordering::Relaxed));
        counters.add(Counter::UdpRcvbufErrors, dropped);
        counters.add(Counter::UdpInDatagrams, queued);
        counters
    }

    /// Whether a datagram from `port`, or from any, may be waiting for a neighbour or a queue.
    pub(crate) fn has_unsent(&self, port: Option<u16>) -> bool {
        (self.shards.iter()).any(|shard| shard.ip().has_unsent_datagrams(port))
    }

    /// Sends a message under one lock and with one wake-up, or fails with `EAGAIN`. Returns whether
    /// the kernel's sockets need a copy.
    pub(crate) fn send(
        &self,
        now: Instant,
        socket: &UdpInbox,
        (path, kind): (Path, AddressType),
        message: &Message<'_>,
    ) -> io::Result<bool> {
        message.check_length(&path)?;
        let options = socket.prepare_to_send()?;
        let (shard, mut wakeups) = (self.shards.of(&path.tuple), Wakeups::default());
        let sent = udp::send(&mut shard.ip(), now, (path, kind), &options, message);
        if matches!(sent, Err(Errno::EAGAIN)) && socket.block() {
            shard.ip().block(now, (&path, kind), options.ip);
            shard.flush(now, &mut wakeups);
        }
        let loopback = sent?;
        if let Some(path) = loopback.to_stack {
            for payload in message.datagrams() {
                let data = (payload, message.ecn.unwrap_or(0));
                self.deliver((&path, kind), data, &mut wakeups);
            }
        }
        shard.cork.lock().count_reply();
        shard.flush(now, &mut wakeups);
        Ok(loopback.to_kernel)
    }

    pub(super) fn unblock(&self, port: u16, wakeups: &mut Wakeups) {
        for socket in self.ports.read().sockets(port) {
            socket.update(wakeups, |queue| queue.is_blocked = false);
        }
    }

    pub(super) fn handle_datagram(
        &self,
        now: Instant,
        shard: &Shard,
        datagram: &IncomingDatagram<'_>,
        wakeups: &mut Wakeups,
    ) {
        let accepted = shard.ip().accept_datagram(now, datagram);
        let data = (datagram.payload(), datagram.ecn());
        if let Some(kind) = accepted
            && !self.deliver((&datagram.path, kind), data, wakeups)
            && Arc::strong_count(&self.leaving) == 1
        {
            shard.ip().reject_datagram(now, datagram, kind);
        }
    }

    /// `data` is the payload and the ECN field. Returns whether any socket matched.
    fn deliver(
        &self,
        (path, kind): (&Path, AddressType),
        data: (&[u8], u8),
        wakeups: &mut Wakeups,
    ) -> bool {
        let mut copy = None;
        self.ports.read().for_each_receiver(path, kind, |socket| {
            socket.update(wakeups, |it| {
                let is_queued = udp::enqueue(it, path, data, &mut copy);
                self.arrivals[usize::from(is_queued)].fetch_add(1, Ordering::Relaxed);
            });
        })
    }

    pub(super) fn handle_icmp_error(
        &self,
        now: Instant,
        interface: u32,
        error: &IcmpError,
        wakeups: &mut Wakeups,
    ) {
        let ports = self.ports.read();
        let Some(effect) = ports.handle_icmp_error(interface, error) else {
            return;
        };
        if let Some(mtu) = effect.path_mtu {
            (self.shards).for_each_ip(|ip| ip.path_mtus.set(now, error.tuple.remote, mtu));
        }
        if let Some((socket, errno)) = effect.report {
            socket.update(wakeups, |queue| queue.error = Some(errno));
        }
    }
}
