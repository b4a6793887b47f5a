//! A UDP socket. Our stack serves the peers on the wire, and its shadow socket serves the others.

#[cfg(feature = "quinn")]
mod batches;
mod groups;
mod sender;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::panic::RefUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::errno::Errno;
use parking_lot::Mutex;
#[cfg(feature = "quinn")]
use quinn::udp::{RecvMeta, Transmit, UdpSocketState};
use socket2::SockRef;
use usnet_packet::wildcard;
use usnet_stack::options::Options;
use usnet_stack::udp::Message;
use usnet_stack::{AddressType, Path, SocketQueue};

use super::binding::{Binding, UdpBinding};
use crate::events::Events;
use crate::poll::would_block;
use crate::runtime::addresses::{bound_addresses, check_scope, for_program, specified};
use crate::runtime::daemon::{Lease, Urgency, connection_claim};
use crate::runtime::port::{Port, PortClaims};
use crate::runtime::process::ensure_usable;
use crate::runtime::shadow::ShadowKind;
use crate::runtime::stack::{Arrival, Inbox};
use crate::runtime::udp_ports::UdpPort;
use crate::runtime::{Runtime, answer};
#[cfg(feature = "quinn")]
use crate::socket::Batches;
use crate::socket::{Bound, Datagrams, Group, Pending, Socket, Waitable, may_use_wire};
use groups::{Memberships, claim_on};
use sender::{BoundTo, SendVia};

/// While a socket is connected to a peer on the wire, its shadow socket is connected to this port
/// of the host. The kernel then refuses local senders, and the switch learns no kernel flow.
const DISCARD_PORT: u16 = 9;

/// What `connect` changes.
#[derive(Clone, Copy)]
struct Association {
    /// The local address. `connect` replaces a wildcard by the route's source address.
    local: SocketAddr,
    peer: Option<SocketAddr>,
    /// Whether the shadow socket is connected to the peer.
    uses_shadow: bool,
}

pub(super) struct UserUdpSocket {
    /// On a shared port, this keeps the peer's datagrams from going to other processes.
    peer_lease: Mutex<Option<Lease>>,
    memberships: Mutex<Memberships>,
    association: Mutex<Association>,
    source: BoundTo,
    /// Whether the port may stay bound for a moment after the socket is dropped. Not once the program
    /// knows the port, since it may want to bind it again.
    may_linger: AtomicBool,
    binding: UdpBinding,
}

// No call runs the program's code while it holds a lock.
impl RefUnwindSafe for UserUdpSocket {}

/// Claims the port of a bound socket.
pub(super) fn claim_port(runtime: &Runtime, bound: Bound, urgency: Urgency) -> io::Result<UdpPort> {
    let (shadow, mut options) = (&bound.shadow, bound.options);
    let mut addresses = bound_addresses(&bound.shadow, bound.address)?;
    // The switch gives broadcasts to the claims on the wildcard address.
    if runtime.stack.shards.ip().is_broadcast(addresses[0]) {
        addresses[0] = wildcard(addresses[0]);
    }
    options.receive_buffer = Some(shadow.recv_buffer_size()?);
    let wanted = PortClaims {
        kind: ShadowKind::Udp,
        addresses: &addresses,
        is_shared: bound.is_inherited || shadow.reuse_port()? || shadow.reuse_address()?,
        urgency,
    };
    Port::claim(
        &runtime.session,
        bound,
        Inbox::new(SocketQueue::new(options)),
        wanted,
    )
}

impl UserUdpSocket {
    pub(super) fn new(runtime: Arc<Runtime>, port: UdpPort, may_linger: bool) -> io::Result<Self> {
        let (shadow, address) = (SockRef::from(&*port.socket), port.address);
        let addresses = bound_addresses(&shadow, address)?;
        let reuse_port = port.is_shared && shadow.reuse_port()?;
        let source = BoundTo {
            only_v6: address.is_ipv6() && shadow.only_v6()?,
            is_group: addresses[0].is_multicast()
                || runtime.stack.shards.ip().is_broadcast(addresses[0]),
        };
        let binding = Binding::new(runtime, port)?;
        let ports = &binding.runtime.stack.udp.ports;
        ports.write().bind(
            Arc::clone(&binding.inbox),
            &addresses,
            address.port(),
            reuse_port,
        );
        Ok(Self {
            peer_lease: Mutex::default(),
            memberships: Mutex::default(),
            association: Mutex::new(Association {
                local: address,
                peer: None,
                uses_shadow: false,
            }),
            source,
            may_linger: may_linger.into(),
            binding,
        })
    }

    /// `from` is the source address for a socket that is bound to a wildcard. `via_shadow` sends the
    /// message on the shadow socket, to an address or else to its peer.
    fn try_send(
        &self,
        message: &Message<'_>,
        (from, to): (Option<IpAddr>, Option<SocketAddr>),
        via_shadow: impl Fn(Option<SocketAddr>) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let binding = &self.binding;
        let (runtime, shadow, inbox) = (&binding.runtime, &binding.socket, &binding.inbox);
        inbox.check_claim()?;
        let association = *self.association.lock();
        let peer = to.or(association.peer).ok_or(Errno::EDESTADDRREQ)?;
        // The kernel has the right errno for port 0.
        if to.is_some() && peer.port() == 0 {
            return via_shadow(to);
        }
        let local = match (from.and_then(specified), association.local) {
            (Some(from), local) if specified(local.ip()).is_none() => {
                for_program(local.is_ipv6(), 0, from, local.port())
            }
            (_, local) => local,
        };
        let sender = (self.source).choose_sender(binding, local, peer)?;
        if to.is_none() && matches!(sender, SendVia::Shadow(_)) != association.uses_shadow {
            // The routes have changed since the `connect`.
            self.connect(peer)?;
        }
        let outcome = match sender {
            SendVia::Stack(path, kind) => {
                if (runtime.stack.udp).send(runtime.stack.now(), inbox, (path, kind), message)? {
                    // This copy is for the kernel's own sockets. The switch keeps it off the wire.
                    let _ = via_shadow(Some(peer));
                }
                return Ok(message.payload.len());
            }
            SendVia::Shadow(peer) => via_shadow(to.and(Some(peer))),
        };
        if would_block(&outcome) {
            inbox.block();
            runtime.shadows.watch_writable(shadow.as_fd())?;
        }
        outcome
    }

    /// Connects the shadow socket, and claims the flow if need be. The caller updates the stack.
    fn associate(&self, mut local: SocketAddr, peer: SocketAddr) -> io::Result<Association> {
        let (binding, ipv6) = (&self.binding, local.is_ipv6());
        let sender = self.source.choose_sender(binding, local, peer)?;
        let (peer, lease) = match sender {
            SendVia::Shadow(target) => {
                binding.socket.connect(target)?;
                if specified(local.ip()).is_none() {
                    local = binding.socket.local_addr()?;
                }
                // If `target` is loopback in place of the peer, report the peer instead.
                let reported = binding.socket.peer_addr().ok().filter(|_| target == peer);
                (reported.unwrap_or(peer), None)
            }
            SendVia::Stack(path @ Path { interface, tuple }, kind) => {
                let show = |address, port| for_program(ipv6, interface, address, port);
                let discard = binding.runtime.in_kernel(show(tuple.local, DISCARD_PORT));
                binding.socket.connect(discard)?;
                let is_one_peer = kind == AddressType::Unicast && tuple.remote_port != 0;
                let claim = (binding.is_shared && is_one_peer).then(|| connection_claim(&path));
                if !self.source.is_group {
                    local = show(tuple.local, tuple.local_port);
                }
                (
                    show(tuple.remote, tuple.remote_port),
                    claim.map(|it| claim_on(binding, interface, it)),
                )
            }
        };
        *self.peer_lease.lock() = lease;
        Ok(Association {
            local,
            peer: Some(peer),
            uses_shadow: matches!(sender, SendVia::Shadow(_)),
        })
    }
}

impl Socket for UserUdpSocket {
    fn waitable(&self) -> Waitable<'_> {
        Waitable::Ours(&self.binding)
    }

    fn kernel(&self) -> Option<SockRef<'_>> {
        Some((&*self.binding.socket).into())
    }

    fn pending(&self) -> Pending {
        match &*self.peer_lease.lock() {
            Some(lease) => answer::pending(&self.binding.runtime.loops, &lease.ticket),
            None => self.binding.pending(),
        }
    }

    fn configure(&self, change: &mut dyn FnMut(&mut Options)) -> io::Result<()> {
        self.binding.configure(change)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.may_linger.store(false, Ordering::Relaxed);
        Ok(self.association.lock().local)
    }

    fn take_error(&self) -> io::Result<Option<io::Error>> {
        self.binding.take_error()
    }
}

impl Datagrams for UserUdpSocket {
    fn duplicate(self: Arc<Self>) -> io::Result<Arc<dyn Datagrams>> {
        Ok(self)
    }

    fn connect(&self, peer: SocketAddr) -> io::Result<()> {
        let (runtime, inbox) = (&self.binding.runtime, &self.binding.inbox);
        runtime.enter()?;
        let mut association = self.association.lock();
        let local = association.local;
        if may_use_wire(local, self.source.only_v6, peer) {
            check_scope(&self.source.query(local, peer, &self.binding.options()))?;
        }
        let new = self.associate(local, peer)?;
        *association = new;
        let unmapped = |it: SocketAddr| SocketAddr::new(it.ip().to_canonical(), it.port());
        (runtime.stack.udp.ports.write()).connect(
            inbox,
            unmapped(new.local),
            new.peer.map(unmapped),
        );
        Ok(())
    }

    fn peer_addr(&self) -> io::Result<SocketAddr> {
        let peer = self.association.lock().peer;
        Ok(peer.filter(|it| it.port() != 0).ok_or(Errno::ENOTCONN)?)
    }

    fn send(&self, payload: &[u8], to: Option<SocketAddr>) -> io::Result<usize> {
        let via_shadow = |to| Datagrams::send(&*self.binding.socket, payload, to);
        let attempt = || self.try_send(&Message::plain(payload), (None, to), via_shadow);
        self.binding.block_on(Events::WRITABLE, attempt)
    }

    fn receive(
        &self,
        limit: usize,
        peek: bool,
        put: &mut dyn FnMut(&[u8]),
    ) -> io::Result<(usize, SocketAddr)> {
        let binding = &self.binding;
        let take = || {
            (binding.inbox).take(peek, || {
                binding.take_from_shadow(|it| it.receive(limit, peek, put))
            })
        };
        Ok(match binding.block_on(Events::READABLE, take)? {
            Arrival::Shadow(received) => received,
            Arrival::Stack(datagram) => {
                let (len, ipv6) = (datagram.payload.len().min(limit), binding.address.is_ipv6());
                put(&datagram.payload[..len]);
                let (address, port) = (datagram.source.ip(), datagram.source.port());
                (len, for_program(ipv6, datagram.interface, address, port))
            }
        })
    }

    fn set_membership(&self, group: Group, is_member: bool) -> io::Result<()> {
        self.binding.runtime.enter()?;
        match is_member {
            true => self.memberships.lock().join(&self.binding, group),
            false => self.memberships.lock().leave(&self.binding, group),
        }
    }

    #[cfg(feature = "quinn")]
    fn batches(self: Arc<Self>) -> Option<Arc<dyn Batches>> {
        Some(self)
    }
}

#[cfg(feature = "quinn")]
impl Batches for UserUdpSocket {
    fn may_send(&self) -> bool {
        batches::may_send(&self.binding)
    }

    fn send_batch(&self, shadow: &UdpSocketState, transmit: &Transmit<'_>) -> io::Result<()> {
        self.binding.runtime.enter()?;
        let via_shadow = |to| batches::send_via_shadow(&self.binding, shadow, transmit, to);
        let addresses = (transmit.src_ip, Some(transmit.destination));
        (self.try_send(&batches::message(transmit), addresses, via_shadow)).map(drop)
    }

    fn receive_batch(
        &self,
        shadow: &UdpSocketState,
        buffers: &mut [io::IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> io::Result<usize> {
        batches::receive(&self.binding, shadow, buffers, metas)
    }
}

impl Drop for UserUdpSocket {
    fn drop(&mut self) {
        if ensure_usable().is_err() {
            return;
        }
        *self.peer_lease.get_mut() = None;
        self.memberships.get_mut().leave_all(&self.binding);
        let Binding { port, runtime } = &mut self.binding;
        let (udp, number) = (&runtime.stack.udp, port.address.port());
        let leaving = port.is_shared.then(|| Arc::clone(&udp.leaving));
        udp.ports.write().unbind(&port.inbox, number);
        if udp.has_unsent(Some(number)) {
            port.lease
                .take()
                .into_iter()
                .for_each(|it| runtime.udp_ports.release_when_sent(it, number));
        } else if *self.may_linger.get_mut() && port.lease.as_ref().is_some_and(Lease::is_granted) {
            port.release_in_batch();
        } else if let Some((lease, leaving)) =
            port.lease.take_if(|_| leaving.is_some()).zip(leaving)
        {
            lease.release(Urgency::Now, leaving);
        }
    }
}
