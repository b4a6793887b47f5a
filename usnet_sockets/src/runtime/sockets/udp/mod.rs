//! A UDP socket that serves the wire by our stack, and other peers by its twin.

mod groups;
mod peers;

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsFd;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use nix::errno::Errno;
use parking_lot::Mutex;
use socket2::SockRef;
use usnet_control::Protocol;

use super::running::Running;
use super::twin::{Binding, covered};
use super::{ensure_usable, present};
use crate::events::Events;
use crate::options::Options;
use crate::socket::{Bound, Datagrams, Group, Socket, Waitable};
use crate::stack::{Arrival, Datagram, Port, wildcard};
use groups::Memberships;
use peers::Ends;

struct Udp {
    binding: Binding<UdpSocket, Datagram>,
    port: Arc<Port>,
    only_v6: bool,
    /// Whether other processes may have the port too.
    shared: bool,
    /// Whether it is bound to a broadcast or multicast address, which nothing can be sent from.
    is_for_group: bool,
    ends: Mutex<Ends>,
    memberships: Mutex<Memberships>,
}

impl RefUnwindSafe for Udp {}

pub(super) fn bind(running: Arc<Running>, bound: Bound) -> io::Result<Arc<dyn Datagrams>> {
    let Bound {
        shadow: twin,
        address,
        mut options,
    } = bound;
    running.enter()?;
    let (mut addresses, shares) = (covered(&twin, address)?, twin.reuse_port()?);
    let (shared, only_v6) = (
        shares || twin.reuse_address()?,
        address.is_ipv6() && twin.only_v6()?,
    );
    options.receive_buffer = Some(twin.recv_buffer_size()?);
    let port = running
        .stack
        .bind(&addresses, address.port(), shares, options);
    let is_broadcast = running.stack.is_broadcast(addresses[0]);
    let mut udp = Udp {
        binding: Binding::new(running, twin.into(), Arc::clone(&port.inbox), address),
        port,
        only_v6,
        shared,
        is_for_group: is_broadcast || addresses[0].is_multicast(),
        ends: Mutex::new(Ends {
            local: address,
            peer: None,
            by_twin: false,
            claim: None,
        }),
        memberships: Mutex::default(),
    };
    // Broadcasts go to the claims on all addresses.
    if is_broadcast {
        addresses[0] = wildcard(addresses[0]);
    }
    udp.binding.claim(Protocol::UDP, &addresses, shared)?;
    Ok(Arc::new(udp))
}

impl Udp {
    fn try_send(&self, payload: &[u8], to: Option<SocketAddr>) -> io::Result<usize> {
        let (
            Binding {
                running,
                twin,
                inbox,
                ..
            },
            ends,
        ) = (&self.binding, *self.ends.lock());
        let peer = to.or(ends.peer).ok_or(Errno::EDESTADDRREQ)?;
        if to.is_some() && peer.port() == 0 {
            return twin.send_to(payload, peer);
        }
        let way = self.way(ends.local, peer)?;
        // The routes have changed since it was connected.
        if to.is_none() && way.is_err() != ends.by_twin {
            self.connect(peer)?;
        }
        let outcome = match way {
            Ok(way) => {
                if running
                    .stack
                    .send_datagram(running.now(), &self.port, way, payload)?
                {
                    // The kernel loops it back to its own sockets, and the switch drops the rest.
                    let _ = twin.send_to(payload, peer);
                }
                return Ok(payload.len());
            }
            Err(_) if to.is_none() => twin.send(payload),
            Err(peer) => twin.send_to(payload, peer),
        };
        if matches!(&outcome, Err(error) if error.kind() == ErrorKind::WouldBlock) {
            inbox.block();
            running
                .first()
                .poller
                .watch_writable(twin.as_fd(), self.binding.token())?;
        }
        outcome
    }
}

impl Socket for Udp {
    fn waitable(&self) -> Waitable<'_> {
        Waitable::Ours(&self.binding)
    }

    fn kernel(&self) -> Option<SockRef<'_>> {
        Some((&*self.binding.twin).into())
    }

    fn configure(&self, change: &mut dyn FnMut(&mut Options)) -> io::Result<()> {
        self.binding.configure(change)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.ends.lock().local)
    }

    fn take_error(&self) -> io::Result<Option<io::Error>> {
        self.binding.take_error()
    }
}

impl Datagrams for Udp {
    fn duplicate(self: Arc<Self>) -> io::Result<Arc<dyn Datagrams>> {
        Ok(self)
    }

    fn connect(&self, peer: SocketAddr) -> io::Result<()> {
        self.set_peer(peer)
    }

    fn peer_addr(&self) -> io::Result<SocketAddr> {
        Ok(self
            .ends
            .lock()
            .peer
            .filter(|peer| peer.port() != 0)
            .ok_or(Errno::ENOTCONN)?)
    }

    fn send(&self, payload: &[u8], to: Option<SocketAddr>) -> io::Result<usize> {
        self.binding
            .retry(Events::WRITABLE, || self.try_send(payload, to))
    }

    fn receive(
        &self,
        limit: usize,
        peek: bool,
        put: &mut dyn FnMut(&[u8]),
    ) -> io::Result<(usize, SocketAddr)> {
        let take = || {
            self.binding
                .inbox
                .take(peek, || self.binding.twin.receive(limit, peek, put))
        };
        Ok(match self.binding.retry(Events::READABLE, take)? {
            Arrival::Twin(received) => received,
            Arrival::Wire(Datagram {
                payload,
                source,
                interface,
            }) => {
                let (len, ipv6) = (payload.len().min(limit), self.binding.address.is_ipv6());
                put(&payload[..len]);
                (len, present(ipv6, interface, source.ip(), source.port()))
            }
        })
    }

    fn set_membership(&self, group: Group, is_member: bool) -> io::Result<()> {
        self.binding.running.enter()?;
        let change = if is_member {
            Memberships::join
        } else {
            Memberships::leave
        };
        change(&mut self.memberships.lock(), &self.binding, group)
    }
}

impl Drop for Udp {
    fn drop(&mut self) {
        if ensure_usable().is_ok() {
            self.release(self.ends.lock().claim);
            self.memberships.get_mut().leave_all(&self.binding);
            self.binding.running.stack.unbind(&self.port);
        }
    }
}
