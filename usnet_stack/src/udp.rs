//! UDP: which socket gets a datagram or an ICMP error, and what sending a datagram involves.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroUsize;
use std::ops::Deref;
use std::ptr;
use std::sync::Arc;

use nix::errno::Errno;
use smoltcp::time::Instant;
use usnet_packet::{ECN_MASK, IcmpError, IcmpErrorKind, is_interface_local, wildcard};

use crate::ingress::UDP_HEADER_LEN;
use crate::ip::{IpLayer, TransmitQueue};
use crate::options::Options;
use crate::path::{AddressType, Path};
use crate::socket_queue::{BoundSocket, QueueHandle, SocketQueue};

/// What a queued datagram costs of `SO_RCVBUF` beside its payload. The kernel charges more.
const OVERHEAD: usize = 128;
/// The default of Linux's `rmem_default`.
const DEFAULT_RECEIVE_BUFFER: usize = 212_992;
/// The most datagrams in a [`Message`], as in Linux 6.1. They all fit in the transmit backlog.
pub const MAX_SEGMENTS: usize = 64;

/// A received datagram.
#[derive(Clone)]
pub struct Datagram {
    /// All sockets that get a broadcast or multicast share one copy.
    pub payload: Arc<[u8]>,
    /// The sender.
    pub source: SocketAddr,
    /// The address that it was sent to.
    pub destination: IpAddr,
    /// The index of the interface that it arrived on.
    pub interface: u32,
    /// The ECN field of its IP header.
    pub ecn: u8,
}

/// What one call sends to one peer, as with `sendmsg` and its control messages.
#[derive(Clone, Copy)]
pub struct Message<'a> {
    /// The payload of all its datagrams.
    pub payload: &'a [u8],
    /// `UDP_SEGMENT`: the payload is cut into datagrams of this size. The last may be shorter.
    pub segment_size: Option<NonZeroUsize>,
    /// Replaces the ECN field of the socket's traffic class.
    pub ecn: Option<u8>,
    /// `IP_PMTUDISC_PROBE`: the sender finds the path MTU itself (RFC 8899). So nothing is fragmented,
    /// and only the route's MTU is a limit.
    pub dont_fragment: bool,
}

impl<'a> Message<'a> {
    /// One datagram, as `sendto` sends it.
    #[inline]
    pub fn plain(payload: &'a [u8]) -> Self {
        Self {
            payload,
            segment_size: None,
            ecn: None,
            dont_fragment: false,
        }
    }

    /// The payload of each datagram. An empty message is one empty datagram.
    #[inline]
    pub fn datagrams(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let size = self.segment_size.map_or(usize::MAX, NonZeroUsize::get);
        let empty = self.payload.is_empty().then_some(self.payload);
        self.payload.chunks(size).chain(empty)
    }

    /// Fails with `EMSGSIZE` if no IP packet could carry the whole payload, and with `EINVAL` if it
    /// has more than [`MAX_SEGMENTS`].
    #[inline]
    pub fn check_length(&self, path: &Path) -> Result<(), Errno> {
        // IPv4's length field counts its header, and IPv6's does not.
        let header_len = if path.tuple.local.is_ipv4() { 20 } else { 0 };
        match (self.payload.len(), self.segment_size) {
            (len, _) if len > 0xffff - UDP_HEADER_LEN - header_len => Err(Errno::EMSGSIZE),
            (len, Some(size)) if len.div_ceil(size.get()) > MAX_SEGMENTS => Err(Errno::EINVAL),
            _ => Ok(()),
        }
    }
}

/// Queues a datagram, or drops it if `SO_RCVBUF` is used up. `copy` starts as `None`, and lets the
/// receivers of one datagram share its payload. Returns whether it was queued.
#[inline]
pub fn enqueue(
    queue: &mut SocketQueue<Datagram>,
    path: &Path,
    (payload, ecn): (&[u8], u8),
    copy: &mut Option<Datagram>,
) -> bool {
    let has_room = queue.size() < receive_buffer(&queue.options);
    if has_room {
        let datagram = copy.get_or_insert_with(|| Datagram {
            payload: payload.into(),
            source: SocketAddr::new(path.tuple.remote, path.tuple.remote_port),
            destination: path.tuple.local,
            interface: path.interface,
            ecn,
        });
        queue.push(datagram.clone(), payload.len() + OVERHEAD);
    }
    queue.drops += u64::from(!has_room);
    has_room
}

#[inline]
fn receive_buffer(options: &Options) -> usize {
    options.receive_buffer.unwrap_or(DEFAULT_RECEIVE_BUFFER)
}

/// Who on this host must get a copy of a broadcast or multicast that was sent.
pub struct Loopback {
    /// This stack's sockets, on this path.
    pub to_stack: Option<Path>,
    /// The kernel's sockets.
    pub to_kernel: bool,
}

/// Sends all of a message that has passed [`Message::check_length`], or none of it. Fails with
/// `EAGAIN` if the transmit queue is full or the route is not known yet, and with `EMSGSIZE` if it would need forbidden fragments.
pub fn send<Q: TransmitQueue>(
    ip: &mut IpLayer<Q>,
    now: Instant,
    (path, kind): (Path, AddressType),
    options: &Options,
    message: &Message<'_>,
) -> Result<Loopback, Errno> {
    if !ip.has_room(now, (&path, kind), options.ip) {
        return Err(Errno::EAGAIN);
    }
    let (mut settings, tuple) = (options.ip, path.tuple);
    let is_multicast = kind == AddressType::Multicast;
    let version = usize::from(tuple.local.is_ipv6());
    if is_multicast {
        settings.hop_limit = options.multicast.hop_limit.map(Some);
    }
    if let Some(ecn) = message.ecn {
        let class = &mut settings.traffic_class[version];
        *class = *class & !ECN_MASK | ecn & ECN_MASK;
    }
    let is_shared = ip.is_shared_with_kernel(path.interface);
    let is_host_local = settings.hop_limit[version] == Some(0) || is_interface_local(tuple.remote);
    // The switch passes a host-local multicast to the other endpoints, and not to the wire.
    if !is_host_local || (is_shared && is_multicast) {
        let (payloads, dont_fragment) = (message.datagrams(), message.dont_fragment);
        ip.send_datagrams(now, (&path, kind), settings, payloads, dont_fragment)?;
    }
    let is_broadcast = kind == AddressType::Broadcast;
    let loops = is_broadcast || (is_multicast && options.multicast.loops[version]);
    let is_received = loops && (is_broadcast || ip.is_member(path.interface, tuple.remote));
    let tuple = tuple.reversed();
    Ok(Loopback {
        to_stack: is_received.then_some(Path { tuple, ..path }),
        to_kernel: loops && is_shared,
    })
}

/// What the caller must do about an ICMP error for a UDP socket.
pub struct ErrorEffect<'a, S> {
    /// To be passed to [`IpLayer::path_mtus`].
    pub path_mtu: Option<usize>,
    /// To be stored as this socket's [`SocketQueue::error`].
    pub report: Option<(&'a S, Errno)>,
}

struct Binding<S> {
    socket: S,
    /// The local addresses, which may be wildcards.
    addresses: Vec<IpAddr>,
    peer: Option<SocketAddr>,
    reuse_port: bool,
}

/// The bound UDP sockets. `S` points to a socket's [`QueueHandle`].
pub struct Ports<S> {
    /// By port, and then in the order of binding.
    bindings: BTreeMap<u16, Vec<Binding<S>>>,
    hasher: RandomState,
}

impl<S> Default for Ports<S> {
    fn default() -> Self {
        Self {
            bindings: BTreeMap::new(),
            hasher: RandomState::new(),
        }
    }
}

impl<S: Deref<Target: QueueHandle>> Ports<S> {
    /// Binds `socket` to `port` on each of `addresses`. Conflicts are not checked.
    pub fn bind(&mut self, socket: S, addresses: &[IpAddr], port: u16, reuse_port: bool) {
        self.bindings.entry(port).or_default().push(Binding {
            socket,
            addresses: addresses.into(),
            peer: None,
            reuse_port,
        });
    }

    /// Restricts a socket to the datagrams from `peer` to `local`.
    pub fn connect(&mut self, socket: &S, local: SocketAddr, peer: Option<SocketAddr>) {
        let mut bindings = self.bindings.get_mut(&local.port()).into_iter().flatten();
        if let Some(binding) = bindings.find(|binding| ptr::eq(&*binding.socket, &**socket)) {
            (binding.addresses, binding.peer) = (vec![local.ip()], peer);
        }
    }

    /// Undoes [`Self::bind`].
    pub fn unbind(&mut self, socket: &S, port: u16) {
        if let Some(bindings) = self.bindings.get_mut(&port) {
            bindings.retain(|binding| !ptr::eq(&*binding.socket, &**socket));
            if bindings.is_empty() {
                self.bindings.remove(&port);
            }
        }
    }

    /// All sockets that are bound to `port`.
    pub fn sockets(&self, port: u16) -> impl Iterator<Item = &S> {
        let bindings = self.bindings.get(&port).into_iter().flatten();
        bindings.map(|binding| &binding.socket)
    }

    /// The sockets on the lowest bound port that is at least `from`.
    pub fn first_from(&self, from: u16) -> impl Iterator<Item = BoundSocket> {
        let first = self.bindings.range(from..).take(1);
        let all = first.flat_map(|(&port, bindings)| bindings.iter().map(move |it| (port, it)));
        all.filter_map(|(port, binding)| {
            let local = SocketAddr::new(*binding.addresses.iter().max()?, port);
            Some(binding.socket.inspect(|queue| BoundSocket {
                local,
                peer: binding.peer,
                queued: queue.size(),
                limit: receive_buffer(&queue.options),
                drops: queue.drops,
            }))
        })
    }

    /// Calls `deliver` for each socket that gets a datagram, and returns whether there is any.
    pub fn for_each_receiver(
        &self,
        path: &Path,
        kind: AddressType,
        mut deliver: impl FnMut(&S),
    ) -> bool {
        let mut deliver = |binding: &Binding<S>| deliver(&binding.socket);
        match kind {
            AddressType::Unicast => self.best_match(path).map(deliver).is_some(),
            _ => self.matches(path).map(|(_, it)| deliver(it)).count() > 0,
        }
    }

    /// Returns `None` if no socket could have sent the quoted datagram. Only a connected socket is
    /// told of an error (RFC 8085 §5.2), but a lower path MTU holds for all.
    pub fn handle_icmp_error(
        &self,
        interface: u32,
        error: &IcmpError,
    ) -> Option<ErrorEffect<'_, S>> {
        let tuple = error.tuple;
        let binding = self.best_match(&Path { interface, tuple })?;
        let (errno, path_mtu) = match error.kind {
            IcmpErrorKind::Undeliverable(errno) => (errno, None),
            IcmpErrorKind::TooBig(mtu) => (Errno::EMSGSIZE, Some(mtu as usize)),
        };
        let report = (binding.peer.is_some() && !error.is_soft).then_some((&binding.socket, errno));
        Some(ErrorEffect { path_mtu, report })
    }

    /// The sockets that match a datagram, each with its rank: whether it is connected, and whether
    /// it is bound to the exact address.
    fn matches(
        &self,
        path: &Path,
    ) -> impl Iterator<Item = ((bool, bool), &Binding<S>)> + Clone + use<'_, S> {
        let Path { interface, tuple } = *path;
        let bindings = self.bindings.get(&tuple.local_port).into_iter().flatten();
        bindings.filter_map(move |binding| {
            let is_exact = binding.addresses.contains(&tuple.local);
            let sender = SocketAddr::new(tuple.remote, tuple.remote_port);
            let is_match = (is_exact || binding.addresses.contains(&wildcard(tuple.local)))
                && binding.peer.is_none_or(|peer| peer == sender)
                && (binding.socket).inspect(|queue| queue.options.ip.allows(interface));
            is_match.then_some(((binding.peer.is_some(), is_exact), binding))
        })
    }

    /// As in Linux, the highest rank wins. Among equals the latest does, or with `SO_REUSEPORT` a
    /// hash of the tuple decides.
    fn best_match(&self, path: &Path) -> Option<&Binding<S>> {
        let (best, latest) = self.matches(path).max_by_key(|&(rank, _)| rank)?;
        if !latest.reuse_port {
            return Some(latest);
        }
        let mut equals = self.matches(path).filter(|&(rank, _)| rank == best);
        let index = self.hasher.hash_one(path.tuple) as usize % equals.clone().count().max(1);
        equals.nth(index).map(|(_, binding)| binding)
    }
}
