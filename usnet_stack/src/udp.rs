//! UDP ports: which of them gets a datagram or an ICMP error, and sending from one.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use nix::errno::Errno;
use smoltcp::time::Instant;
use usnet_packet::{IcmpError, IcmpErrorKind, Ip, Packet, is_interface_local};

use super::inbox::Inbox;
use super::wakeups::Wakeups;
use super::wire::{DHCP_PORT, UDP_HEADER_LEN};
use super::{Cast, Path, Stack, wildcard};
use crate::options::Options;

/// What a waiting datagram counts for beside its payload. The kernel's own share is larger.
const OVERHEAD: usize = 128;
/// Linux's default `rmem_default`.
const RECEIVE_BUFFER: usize = 212_992;

#[derive(Clone)]
pub(crate) struct Datagram {
    pub(crate) payload: Arc<[u8]>,
    pub(crate) source: SocketAddr,
    pub(crate) interface: u32,
}

pub(crate) struct Port {
    pub(crate) inbox: Arc<Inbox<Datagram>>,
    number: u16,
}

/// By their numbers, and then in the order in which they were bound.
#[derive(Default)]
pub(super) struct Ports(BTreeMap<u16, Vec<Binding>>);

struct Binding {
    port: Arc<Port>,
    /// These may be wildcards.
    addresses: Vec<IpAddr>,
    peer: Option<SocketAddr>,
    /// `SO_REUSEPORT`.
    shares: bool,
}

impl Ports {
    /// Those that would take a datagram, each with how specific it is.
    fn takers<'a>(
        &'a self,
        Path { interface, tuple }: &'a Path,
    ) -> impl Iterator<Item = ((bool, bool), &'a Binding)> + Clone {
        let bindings = self.0.get(&tuple.local_port).into_iter().flatten();
        bindings.filter_map(|binding| {
            let is_exact = binding.addresses.contains(&tuple.local);
            let sender = SocketAddr::new(tuple.remote, tuple.remote_port);
            let takes = (is_exact || binding.addresses.contains(&wildcard(tuple.local)))
                && binding.peer.is_none_or(|peer| peer == sender)
                && binding
                    .port
                    .inbox
                    .look(|contents| contents.options.marks.allow(*interface));
            takes.then_some(((binding.peer.is_some(), is_exact), binding))
        })
    }
}

impl Stack {
    /// Binds a port on each of `addresses`.
    pub(crate) fn bind(
        &self,
        addresses: &[IpAddr],
        number: u16,
        shares: bool,
        options: Options,
    ) -> Arc<Port> {
        let inbox = Arc::new(Inbox::new(options));
        let port = Arc::new(Port { inbox, number });
        self.ports
            .write()
            .0
            .entry(number)
            .or_default()
            .push(Binding {
                port: Arc::clone(&port),
                addresses: addresses.into(),
                peer: None,
                shares,
            });
        port
    }

    /// From now on the port takes only what `peer` sends to `local`.
    pub(crate) fn associate(&self, port: &Arc<Port>, local: IpAddr, peer: Option<SocketAddr>) {
        let mut ports = self.ports.write();
        let mut bindings = ports.0.get_mut(&port.number).into_iter().flatten();
        if let Some(binding) = bindings.find(|binding| Arc::ptr_eq(&binding.port, port)) {
            (binding.addresses, binding.peer) = (vec![local], peer);
        }
    }

    pub(crate) fn unbind(&self, port: &Arc<Port>) {
        let mut ports = self.ports.write();
        if let Some(bindings) = ports.0.get_mut(&port.number) {
            bindings.retain(|binding| !Arc::ptr_eq(&binding.port, port));
            if bindings.is_empty() {
                ports.0.remove(&port.number);
            }
        }
    }

    pub(crate) fn is_broadcast(&self, address: IpAddr) -> bool {
        self.first().wire.lock().is_broadcast(address)
    }

    /// Whether a datagram from that port, or from any, may be waiting for a neighbour or a queue.
    pub(crate) fn is_sending(&self, port: Option<u16>) -> bool {
        self.shards
            .iter()
            .any(|shard| shard.wire.lock().holds_datagrams(port))
    }

    /// Has the datagrams for `group` on `interface` taken, until as many calls of [`Self::leave`].
    /// It `reports` where no kernel tells the routers.
    pub(crate) fn join(&self, now: Instant, interface: u32, group: IpAddr, reports: bool) {
        self.on_each_wire(|wire| wire.join(interface, group, reports));
        self.first().flush(now, &mut Wakeups::default());
    }

    pub(crate) fn leave(&self, now: Instant, interface: u32, group: IpAddr) {
        self.on_each_wire(|wire| wire.leave(interface, group));
        self.first().flush(now, &mut Wakeups::default());
    }

    /// Sends a datagram, or fails with `WouldBlock`. Returns whether the kernel's sockets on that
    /// interface are owed a copy.
    pub(crate) fn send_datagram(
        &self,
        now: Instant,
        port: &Port,
        (path, cast): (Path, Cast),
        payload: &[u8],
    ) -> io::Result<bool> {
        let (mut wakeups, tuple) = (Wakeups::default(), path.tuple);
        let version = usize::from(tuple.local.is_ipv6());
        // IPv4's length counts its header, and IPv6's does not.
        if payload.len() > 0xffff - UDP_HEADER_LEN - [20, 0][version] {
            return Err(Errno::EMSGSIZE.into());
        }
        let options = port.inbox.update(&mut wakeups, |contents| {
            contents.check().map(|()| contents.options)
        })?;
        let (mut marks, multicast) = (options.marks, options.multicast);
        if cast == Cast::Multicast {
            marks.hop_limit = multicast.hop_limit;
        }

        let shard = self.shard_of(&tuple);
        let mut wire = shard.wire.lock();
        if !wire.has_room(path.interface) {
            drop(wire);
            if port.inbox.block() {
                shard.wire.lock().block(&path);
                shard.flush(now, &mut wakeups);
            }
            return Err(Errno::EAGAIN.into());
        }
        let is_switched = wire.is_beside_kernel(path.interface);
        let stays_here = marks.hop_limit[version] == 0 || is_interface_local(tuple.remote);
        // The switch gives such a datagram to the other endpoints, and not to the wire.
        if !stays_here || (is_switched && cast == Cast::Multicast) {
            wire.send_datagram(now, &path, cast, marks, payload);
        }
        let loops =
            cast == Cast::Broadcast || (cast == Cast::Multicast && multicast.loops[version]);
        let is_ours =
            loops && (cast == Cast::Broadcast || wire.is_member(path.interface, tuple.remote));
        drop(wire);
        if is_ours {
            let tuple = tuple.reversed();
            self.deliver(&Path { tuple, ..path }, cast, payload, &mut wakeups);
        }
        shard.flush(now, &mut wakeups);
        Ok(loops && is_switched)
    }

    pub(super) fn unblock_ports(&self, number: u16, wakeups: &mut Wakeups) {
        for binding in self.ports.read().0.get(&number).into_iter().flatten() {
            binding
                .port
                .inbox
                .update(wakeups, |contents| contents.blocked = false);
        }
    }

    pub(super) fn handle_datagram(
        &self,
        now: Instant,
        interface: u32,
        (packet, ip): (&Packet, &Ip),
        frame: &[u8],
        wakeups: &mut Wakeups,
    ) {
        let tuple = ip.inbound();
        let path = Path { interface, tuple };
        let wire = &self.shard_of(&tuple).wire;
        let Some(cast) = wire.lock().hears(&path, packet.destination_mac) else {
            return;
        };
        let payload = &frame[ip.segment()][UDP_HEADER_LEN..];
        let is_taken = self.deliver(&path, cast, payload, wakeups);
        if !is_taken && cast == Cast::Unicast && tuple.local_port != DHCP_PORT {
            wire.lock().refuse(now, interface, (packet, ip), frame);
        }
    }

    /// Returns whether any port is there for it. One whose buffer is full loses it.
    fn deliver(&self, path: &Path, cast: Cast, payload: &[u8], wakeups: &mut Wakeups) -> bool {
        let (ports, mut datagram) = (self.ports.read(), None);
        let mut give = |binding: &Binding| {
            binding.port.inbox.update(wakeups, |contents| {
                if contents.weight < contents.options.receive_buffer.unwrap_or(RECEIVE_BUFFER) {
                    let datagram = datagram.get_or_insert_with(|| Datagram {
                        payload: payload.into(),
                        source: SocketAddr::new(path.tuple.remote, path.tuple.remote_port),
                        interface: path.interface,
                    });
                    contents.push(datagram.clone(), payload.len() + OVERHEAD);
                }
            })
        };
        match cast {
            Cast::Unicast => self.taker(&ports, path).map(give).is_some(),
            _ => ports.takers(path).map(|(_, binding)| give(binding)).count() > 0,
        }
    }

    /// As in Linux: the most specific, and of equals the latest, or with `SO_REUSEPORT` one by a hash.
    fn taker<'a>(&self, ports: &'a Ports, path: &'a Path) -> Option<&'a Binding> {
        let (best, latest) = ports.takers(path).max_by_key(|&(rank, _)| rank)?;
        if !latest.shares {
            return Some(latest);
        }
        let mut equals = ports.takers(path).filter(|&(rank, _)| rank == best);
        let place = self.secret.hash_one(path.tuple) as usize % equals.clone().count().max(1);
        equals.nth(place).map(|(_, binding)| binding)
    }

    /// Only a connected socket hears of an error (RFC 8085 §5.2), but all heed a path's MTU.
    pub(super) fn handle_udp_complaint(
        &self,
        now: Instant,
        interface: u32,
        complaint: &IcmpError,
        wakeups: &mut Wakeups,
    ) {
        let (ports, tuple) = (self.ports.read(), complaint.tuple);
        let path = Path { interface, tuple };
        let Some(binding) = self.taker(&ports, &path) else {
            return;
        };
        let error = match complaint.kind {
            IcmpErrorKind::Undeliverable(error) => error,
            IcmpErrorKind::TooBig(mtu) => {
                self.on_each_wire(|wire| wire.narrow(now, tuple.remote, mtu as usize));
                Errno::EMSGSIZE
            }
        };
        if binding.peer.is_some() && !complaint.is_soft {
            binding
                .port
                .inbox
                .update(wakeups, |contents| contents.error = Some(error));
        }
    }
}
