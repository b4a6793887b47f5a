//! How a UDP socket reaches a peer, and connecting it to one.

use std::io;
use std::net::{IpAddr, SocketAddr};

use nix::errno::Errno;
use usnet_control::Claim;
use usnet_packet::{Tuple, protocol};

use super::Udp;
use crate::options::Options;
use crate::runtime::endpoint::Purpose;
use crate::runtime::twin::Binding;
use crate::runtime::ways::{Course, Errand, specified};
use crate::runtime::{loopback, narrowed, present};
use crate::socket::may_use_wire;
use crate::stack::{Cast, Path};

/// While a socket is connected to the wire, its twin is connected to this port of the host. It then
/// refuses local senders, and the switch finds no flow of the kernel's in it.
const DISCARD_PORT: u16 = 9;

#[derive(Clone, Copy)]
pub(super) struct Ends {
    /// Connecting makes a wildcard specific.
    pub(super) local: SocketAddr,
    pub(super) peer: Option<SocketAddr>,
    /// Whether it is the twin that reaches the peer.
    pub(super) by_twin: bool,
    /// Keeps the peer's datagrams from the other processes on a shared port.
    pub(super) claim: Option<Claim>,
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
    pub(super) fn way(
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
        if !may_use_wire(local, self.only_v6, peer) {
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

    pub(super) fn set_peer(&self, peer: SocketAddr) -> io::Result<()> {
        let Binding { running, twin, .. } = &self.binding;
        running.enter()?;
        let mut ends = self.ends.lock();
        let local = ends.local;
        if may_use_wire(local, self.only_v6, peer) {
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

    pub(super) fn release(&self, claim: Option<Claim>) {
        if let Some(claim) = claim {
            self.binding
                .running
                .attachment
                .lock()
                .release(&[claim], Some(self.binding.key));
        }
    }
}
