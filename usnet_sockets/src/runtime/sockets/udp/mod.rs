//! A UDP socket. Our stack serves the peers on the wire, and its shadow socket serves the others.

mod groups;
mod sender;

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use nix::errno::Errno;
use parking_lot::Mutex;
use socket2::SockRef;
use usnet_control::{Claim, Protocol};
use usnet_packet::wildcard;
use usnet_stack::options::Options;
use usnet_stack::{AddressType, Path};

use super::binding::{Binding, UdpBinding};
use crate::events::Events;
use crate::poll::would_block;
use crate::runtime::Runtime;
use crate::runtime::addresses::{bound_addresses, check_scope, for_program, specified};
use crate::runtime::daemon::connection_claim;
use crate::runtime::process::ensure_usable;
use crate::runtime::stack::Arrival;
use crate::socket::{Bound, Datagrams, Group, Socket, Waitable, may_use_wire};
use groups::Memberships;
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
    /// On a shared port, this keeps the peer's datagrams from going to other processes.
    claim: Option<Claim>,
}

pub(super) struct UserUdpSocket {
    binding: UdpBinding,
    source: BoundTo,
    /// Whether other processes may bind the port too.
    is_shared: bool,
    association: Mutex<Association>,
    memberships: Mutex<Memberships>,
}

// No call runs the program's code while it holds a lock.
impl RefUnwindSafe for UserUdpSocket {}

impl UserUdpSocket {
    pub(super) fn new(runtime: Arc<Runtime>, bound: Bound) -> io::Result<Self> {
        runtime.enter()?;
        let (shadow, address, mut options) = (&bound.shadow, bound.address, bound.options);
        let (mut addresses, reuse_port) = (bound_addresses(&bound)?, shadow.reuse_port()?);
        let is_shared = reuse_port || shadow.reuse_address()?;
        let is_broadcast = runtime.stack.shards.ip().is_broadcast(addresses[0]);
        let source = BoundTo {
            only_v6: address.is_ipv6() && shadow.only_v6()?,
            is_group: is_broadcast || addresses[0].is_multicast(),
        };
        options.receive_buffer = Some(shadow.recv_buffer_size()?);
        let inbox = (runtime.stack.udp).bind(&addresses, address.port(), reuse_port, options);
        let mut socket = Self {
            binding: Binding::new(runtime, bound, inbox),
            source,
            is_shared,
            association: Mutex::new(Association {
                local: address,
                peer: None,
                uses_shadow: false,
                claim: None,
            }),
            memberships: Mutex::default(),
        };
        // The switch gives broadcasts to the claims on the wildcard address.
        if is_broadcast {
            addresses[0] = wildcard(addresses[0]);
        }
        socket.binding.claim(Protocol::UDP, &addresses, is_shared)?;
        Ok(socket)
    }

    fn try_send(&self, payload: &[u8], to: Option<SocketAddr>) -> io::Result<usize> {
        let binding = &self.binding;
        let (runtime, shadow, inbox) = (&binding.runtime, &binding.shadow, &binding.inbox);
        let association = *self.association.lock();
        let peer = to.or(association.peer).ok_or(Errno::EDESTADDRREQ)?;
        // The kernel has the right errno for port 0.
        if to.is_some() && peer.port() == 0 {
            return shadow.send_to(payload, peer);
        }
        let sender = (self.source).choose_sender(binding, association.local, peer)?;
        if to.is_none() && matches!(sender, SendVia::Shadow(_)) != association.uses_shadow {
            // The routes have changed since the `connect`.
            self.connect(peer)?;
        }
        let outcome = match sender {
            SendVia::Stack(path, kind) => {
                if (runtime.stack.udp).send(runtime.stack.now(), inbox, (path, kind), payload)? {
                    // This copy is for the kernel's own sockets. The switch keeps it off the wire.
                    let _ = shadow.send_to(payload, peer);
                }
                return Ok(payload.len());
            }
            SendVia::Shadow(_) if to.is_none() => shadow.send(payload),
            SendVia::Shadow(peer) => shadow.send_to(payload, peer),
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
        let (peer, claim) = match sender {
            SendVia::Shadow(target) => {
                binding.shadow.connect(target)?;
                if specified(local.ip()).is_none() {
                    local = binding.shadow.local_addr()?;
                }
                // If `target` is loopback in place of the peer, report the peer instead.
                let reported = binding.shadow.peer_addr().ok().filter(|_| target == peer);
                (reported.unwrap_or(peer), None)
            }
            SendVia::Stack(path @ Path { interface, tuple }, kind) => {
                let show = |address, port| for_program(ipv6, interface, address, port);
                let discard = binding.runtime.in_kernel(show(tuple.local, DISCARD_PORT));
                binding.shadow.connect(discard)?;
                let is_one_peer = kind == AddressType::Unicast && tuple.remote_port != 0;
                let claim = (self.is_shared && is_one_peer).then(|| connection_claim(&path));
                claim.map_or(Ok(()), |claim| binding.claim_on(interface, claim))?;
                if !self.source.is_group {
                    local = show(tuple.local, tuple.local_port);
                }
                (show(tuple.remote, tuple.remote_port), claim)
            }
        };
        Ok(Association {
            local,
            peer: Some(peer),
            uses_shadow: matches!(sender, SendVia::Shadow(_)),
            claim,
        })
    }
}

impl Socket for UserUdpSocket {
    fn waitable(&self) -> Waitable<'_> {
        Waitable::Ours(&self.binding)
    }

    fn kernel(&self) -> Option<SockRef<'_>> {
        Some((&*self.binding.shadow).into())
    }

    fn configure(&self, change: &mut dyn FnMut(&mut Options)) -> io::Result<()> {
        self.binding.configure(change)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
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
        let Binding { runtime, inbox, .. } = &self.binding;
        runtime.enter()?;
        let mut association = self.association.lock();
        let local = association.local;
        if may_use_wire(local, self.source.only_v6, peer) {
            check_scope(&self.source.query(local, peer, &self.binding.options()))?;
        }
        let new = self.associate(local, peer)?;
        (self.binding).release(std::mem::replace(&mut *association, new).claim);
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
        (self.binding).block_on(Events::WRITABLE, || self.try_send(payload, to))
    }

    fn receive(
        &self,
        limit: usize,
        peek: bool,
        put: &mut dyn FnMut(&[u8]),
    ) -> io::Result<(usize, SocketAddr)> {
        let binding = &self.binding;
        let take = || (binding.inbox).take(peek, || binding.shadow.receive(limit, peek, put));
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
}

impl Drop for UserUdpSocket {
    fn drop(&mut self) {
        if ensure_usable().is_ok() {
            let binding = &self.binding;
            binding.release(self.association.get_mut().claim);
            self.memberships.get_mut().leave_all(binding);
            let ports = &binding.runtime.stack.udp.ports;
            ports.write().unbind(&binding.inbox, binding.address.port());
        }
    }
}
