//! A UDP socket that serves the wire by our stack, and other peers by its twin.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::AsFd;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use nix::errno::Errno;
use parking_lot::Mutex;
use socket2::SockRef;
use usnet_devices::control::{Claim, Protocol};
use usnet_devices::packet::{Tuple, protocol};

use super::endpoint::Purpose;
use super::groups::Memberships;
use super::running::Running;
use super::twin::{Binding, covered};
use super::ways::{Course, Errand, specified};
use super::{ensure_usable, loopback, narrowed, present};
use crate::events::Events;
use crate::options::Options;
use crate::socket::{Bound, Datagrams, Group, Socket, Waitable, may_cross};
use crate::stack::{Arrival, Cast, Datagram, Path, Port, wildcard};

/// While a socket is connected to the wire, its twin is connected to this port of the host. It then
/// refuses local senders, and the switch finds no flow of the kernel's in it.
const DISCARD_PORT: u16 = 9;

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

#[derive(Clone, Copy)]
struct Ends {
    /// Connecting makes a wildcard specific.
    local: SocketAddr,
    peer: Option<SocketAddr>,
    /// Whether it is the twin that reaches the peer.
    by_twin: bool,
    /// Keeps the peer's datagrams from the other processes on a shared port.
    claim: Option<Claim>,
}

impl RefUnwindSafe for Udp {}

pub(super) fn bind(running: Arc<Running>, bound: Bound) -> io::Result<Arc<dyn Datagrams>> {
    let Bound {
        twin,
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
    fn errand(&self, local: SocketAddr, peer: SocketAddr, options: &Options) -> Errand {
        let local = Some(local).filter(|_| !self.is_for_group);
        let mut errand = Errand::new(local, peer, options.marks.device);
        match errand.peer {
            _ if !errand.peer.is_multicast() || errand.scope != 0 => {}
            IpAddr::V4(_) => {
                errand.source = specified(options.multicast.interface_v4.into()).or(errand.source)
            }
            IpAddr::V6(_) => errand.scope = options.multicast.interface_v6,
        }
        errand
    }

    /// How a datagram gets to `peer`: by our stack, or else by the twin and to the address given.
    fn way(
        &self,
        local: SocketAddr,
        peer: SocketAddr,
    ) -> io::Result<Result<(Path, Cast), SocketAddr>> {
        // As in Linux, an IPv6 peer has not settled which address IPv4 is sent from.
        let is_unsettled =
            peer.ip().to_canonical().is_ipv4() && local.ip().to_canonical().is_ipv6();
        let local = if is_unsettled {
            self.binding.address
        } else {
            local
        };
        if !may_cross(local, self.only_v6, peer) {
            return Ok(Err(peer));
        }
        let options = self.binding.options();
        let errand = self.errand(local, peer, &options);
        let (interface, source, cast) = match self.binding.running.datagram_course(errand)? {
            Course::Kernel => return Ok(Err(peer)),
            Course::Loopback => return Ok(Err(loopback(peer))),
            // The switch lets it send from no address but the group's.
            Course::Ours { .. } if local.ip().to_canonical().is_multicast() => {
                return Ok(Err(peer));
            }
            Course::Ours {
                cast: Cast::Broadcast,
                ..
            } if !options.broadcast => return Err(Errno::EACCES.into()),
            Course::Ours {
                interface,
                source,
                cast,
            } => (interface, source, cast),
        };
        let tuple = Tuple {
            protocol: protocol::UDP,
            local: specified(local.ip())
                .filter(|_| !self.is_for_group)
                .unwrap_or(source),
            local_port: local.port(),
            remote: errand.peer,
            remote_port: peer.port(),
        };
        Ok(Ok((Path { interface, tuple }, cast)))
    }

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
                .poller
                .watch_room_too(twin.as_fd(), self.binding.token())?;
        }
        outcome
    }

    /// The ends of a socket with the address `local` that is to be connected along `path`.
    fn connect_to_wire(&self, local: SocketAddr, path: Path, cast: Cast) -> io::Result<Ends> {
        let (
            Binding {
                running, twin, key, ..
            },
            Path { interface, tuple },
        ) = (&self.binding, path);
        let show = |address, port| present(local.is_ipv6(), interface, address, port);
        let discard = show(tuple.local, DISCARD_PORT);
        twin.connect(if running.stack.is_own(tuple.local) {
            loopback(discard)
        } else {
            discard
        })?;
        let claim = (self.shared && cast == Cast::Unicast && tuple.remote_port != 0)
            .then(|| narrowed(&path));
        running.attachment.lock().claim(
            claim.as_slice(),
            Some(*key),
            &Purpose::OnLink(interface),
        )?;
        Ok(Ends {
            local: if self.is_for_group {
                local
            } else {
                show(tuple.local, tuple.local_port)
            },
            peer: Some(show(tuple.remote, tuple.remote_port)),
            by_twin: false,
            claim,
        })
    }

    fn release(&self, claim: Option<Claim>) {
        if let Some(claim) = claim {
            self.binding
                .running
                .attachment
                .lock()
                .release(&[claim], Some(self.binding.key));
        }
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
        let Binding { running, twin, .. } = &self.binding;
        running.enter()?;
        let mut ends = self.ends.lock();
        let local = ends.local;
        if may_cross(local, self.only_v6, peer) {
            self.errand(local, peer, &self.binding.options())
                .check_scope()?;
        }
        let connected = match self.way(local, peer)? {
            Ok((path, cast)) => self.connect_to_wire(local, path, cast)?,
            Err(instead) => {
                twin.connect(instead)?;
                Ends {
                    local: specified(local.ip())
                        .map_or_else(|| twin.local_addr(), |_| Ok(local))?,
                    peer: Some(
                        twin.peer_addr()
                            .ok()
                            .filter(|_| instead == peer)
                            .unwrap_or(peer),
                    ),
                    by_twin: true,
                    claim: None,
                }
            }
        };
        self.release(std::mem::replace(&mut *ends, connected).claim);
        let remote = ends
            .peer
            .map(|peer| SocketAddr::new(peer.ip().to_canonical(), peer.port()));
        running
            .stack
            .associate(&self.port, ends.local.ip().to_canonical(), remote);
        Ok(())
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

    fn set_member(&self, group: Group, is_member: bool) -> io::Result<()> {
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
