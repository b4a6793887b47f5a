//! A UDP socket. Our stack serves the peers on the wire, and its shadow socket serves the others.

mod groups;
mod sender;

use std::io::{self, ErrorKind};
use std::net::{self, SocketAddr};
use std::os::fd::AsFd;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use nix::errno::Errno;
use parking_lot::Mutex;
use socket2::SockRef;
use usnet_control::{Claim, Protocol};
use usnet_stack::options::Options;
use usnet_stack::udp::Datagram;
use usnet_stack::{AddressType, Path, wildcard};

use super::binding::Binding;
use crate::events::Events;
use crate::runtime::Runtime;
use crate::runtime::addresses::{bound_addresses, for_program, on_loopback, specified};
use crate::runtime::daemon::{Purpose, connection_claim};
use crate::runtime::process::ensure_usable;
use crate::runtime::stack::Arrival;
use crate::socket::{Bound, Datagrams, Group, Socket, Waitable};
use groups::Memberships;
use sender::{Sender, Source};

/// While a socket is connected to a peer on the wire, its shadow socket is connected to this port
/// of the host. The kernel then refuses local senders, and the switch learns no kernel flow from
/// it.
const DISCARD_PORT: u16 = 9;

/// What `connect` changes.
#[derive(Clone, Copy)]
struct Association {
    /// Connecting replaces a wildcard by the source address.
    local: SocketAddr,
    peer: Option<SocketAddr>,
    /// Whether the shadow socket is connected to the peer.
    uses_shadow: bool,
    /// On a shared port, this keeps the peer's datagrams from going to other processes.
    claim: Option<Claim>,
}

pub(super) struct UdpSocket {
    binding: Binding<net::UdpSocket, Datagram>,
    source: Source,
    /// Whether other processes may bind the port too.
    is_shared: bool,
    association: Mutex<Association>,
    memberships: Mutex<Memberships>,
}

// No call runs the program's code while it holds a lock.
impl RefUnwindSafe for UdpSocket {}

impl UdpSocket {
    pub(super) fn new(runtime: Arc<Runtime>, bound: Bound) -> io::Result<Self> {
        let Bound {
            shadow,
            address,
            mut options,
        } = bound;
        runtime.enter()?;
        let (mut addresses, reuse_port) =
            (bound_addresses(&shadow, address)?, shadow.reuse_port()?);
        let is_shared = reuse_port || shadow.reuse_address()?;
        let is_broadcast = runtime.stack.shards.ip().is_broadcast(addresses[0]);
        let source = Source {
            bound: address,
            only_v6: address.is_ipv6() && shadow.only_v6()?,
            is_group: is_broadcast || addresses[0].is_multicast(),
        };
        options.receive_buffer = Some(shadow.recv_buffer_size()?);
        let inbox = (runtime.stack.udp).bind(&addresses, address.port(), reuse_port, options);
        let mut socket = Self {
            binding: Binding::new(runtime, shadow.into(), inbox, address),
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

    fn choose_sender(&self, local: SocketAddr, peer: SocketAddr) -> io::Result<Sender> {
        let routes = &self.binding.runtime.routes;
        (self.source).choose_sender(routes, local, peer, &self.binding.options())
    }

    fn try_send(&self, payload: &[u8], to: Option<SocketAddr>) -> io::Result<usize> {
        let Binding {
            runtime,
            shadow,
            inbox,
            ..
        } = &self.binding;
        let association = *self.association.lock();
        let peer = to.or(association.peer).ok_or(Errno::EDESTADDRREQ)?;
        // The kernel has the right errno for port 0.
        if to.is_some() && peer.port() == 0 {
            return shadow.send_to(payload, peer);
        }
        let sender = self.choose_sender(association.local, peer)?;
        if to.is_none() && matches!(sender, Sender::Shadow(_)) != association.uses_shadow {
            // The routes have changed since the `connect`.
            self.connect(peer)?;
        }
        let outcome = match sender {
            Sender::Stack(path, kind) => {
                if (runtime.stack.udp).send(runtime.stack.now(), inbox, (path, kind), payload)? {
                    // The kernel loops this copy to its own sockets, and the switch drops it.
                    let _ = shadow.send_to(payload, peer);
                }
                return Ok(payload.len());
            }
            Sender::Shadow(_) if to.is_none() => shadow.send(payload),
            Sender::Shadow(peer) => shadow.send_to(payload, peer),
        };
        if matches!(&outcome, Err(error) if error.kind() == ErrorKind::WouldBlock) {
            inbox.block();
            runtime.shadows.watch_writable(shadow.as_fd())?;
        }
        outcome
    }

    /// `target` is the `peer`, or its stand-in on loopback.
    fn connect_shadow(
        &self,
        local: SocketAddr,
        peer: SocketAddr,
        target: SocketAddr,
    ) -> io::Result<Association> {
        let shadow = &self.binding.shadow;
        shadow.connect(target)?;
        let reported = shadow.peer_addr().ok().filter(|_| target == peer);
        Ok(Association {
            local: specified(local.ip()).map_or_else(|| shadow.local_addr(), |_| Ok(local))?,
            peer: Some(reported.unwrap_or(peer)),
            uses_shadow: true,
            claim: None,
        })
    }

    fn connect_stack(
        &self,
        local: SocketAddr,
        path: Path,
        kind: AddressType,
    ) -> io::Result<Association> {
        let Binding {
            runtime,
            shadow,
            key,
            ..
        } = &self.binding;
        let Path { interface, tuple } = path;
        let show = |address, port| for_program(local.is_ipv6(), interface, address, port);
        let discard = show(tuple.local, DISCARD_PORT);
        let is_own = runtime.stack.shards.ip().is_own(tuple.local);
        shadow.connect(if is_own {
            on_loopback(discard)
        } else {
            discard
        })?;
        let needs_claim = self.is_shared && kind == AddressType::Unicast && tuple.remote_port != 0;
        let claim = needs_claim.then(|| connection_claim(&path));
        (runtime.session).claim(claim.as_slice(), Some(*key), &Purpose::OnLink(interface))?;
        Ok(Association {
            local: if self.source.is_group {
                local
            } else {
                show(tuple.local, tuple.local_port)
            },
            peer: Some(show(tuple.remote, tuple.remote_port)),
            uses_shadow: false,
            claim,
        })
    }

    fn release(&self, claim: Option<Claim>) {
        if let Some(claim) = claim {
            (self.binding.runtime.session).release(&[claim], Some(self.binding.key));
        }
    }
}

impl Socket for UdpSocket {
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

impl Datagrams for UdpSocket {
    fn duplicate(self: Arc<Self>) -> io::Result<Arc<dyn Datagrams>> {
        Ok(self)
    }

    fn connect(&self, peer: SocketAddr) -> io::Result<()> {
        let Binding { runtime, inbox, .. } = &self.binding;
        runtime.enter()?;
        let mut association = self.association.lock();
        let local = association.local;
        (self.source).check_scope(local, peer, &self.binding.options())?;
        let new = match self.choose_sender(local, peer)? {
            Sender::Stack(path, kind) => self.connect_stack(local, path, kind)?,
            Sender::Shadow(target) => self.connect_shadow(local, peer, target)?,
        };
        self.release(std::mem::replace(&mut *association, new).claim);
        let unmapped = |it: SocketAddr| SocketAddr::new(it.ip().to_canonical(), it.port());
        (runtime.stack.udp).connect(inbox, unmapped(new.local), new.peer.map(unmapped));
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
            Arrival::Stack(Datagram {
                payload,
                source,
                interface,
            }) => {
                let (len, ipv6) = (payload.len().min(limit), binding.address.is_ipv6());
                put(&payload[..len]);
                (
                    len,
                    for_program(ipv6, interface, source.ip(), source.port()),
                )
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

impl Drop for UdpSocket {
    fn drop(&mut self) {
        if ensure_usable().is_ok() {
            let binding = &self.binding;
            self.release(self.association.lock().claim);
            self.memberships.get_mut().leave_all(binding);
            (binding.runtime.stack.udp).unbind(&binding.inbox, binding.address.port());
        }
    }
}
