//! Chooses whether our stack or the shadow socket sends a datagram, and from which address.

use std::io;
use std::net::{IpAddr, SocketAddr};

use nix::errno::Errno;
use usnet_packet::host::RouteQuery;
use usnet_packet::{Tuple, protocol};
use usnet_stack::ip::RouteDecision;
use usnet_stack::options::Options;
use usnet_stack::{AddressType, Path};

use crate::runtime::addresses::{on_loopback, route_query, specified};
use crate::runtime::sockets::binding::UdpBinding;
use crate::socket::may_use_wire;

pub(super) enum SendVia {
    Stack(Path, AddressType),
    /// The shadow socket sends to this address.
    Shadow(SocketAddr),
}

/// What a UDP socket was bound to.
pub(super) struct BoundTo {
    pub(super) only_v6: bool,
    /// Whether it is a broadcast or multicast address, which cannot be a packet's source.
    pub(super) is_group: bool,
}

impl BoundTo {
    pub(super) fn query(
        &self,
        local: SocketAddr,
        peer: SocketAddr,
        options: &Options,
    ) -> RouteQuery {
        let local = Some(local).filter(|_| !self.is_group);
        let mut query = route_query(protocol::UDP, local, peer, options.ip);
        match query.destination {
            _ if !query.destination.is_multicast() || query.interface != 0 => {}
            IpAddr::V4(_) => {
                query.source = specified(options.multicast.interface_v4.into()).or(query.source)
            }
            IpAddr::V6(_) => query.interface = options.multicast.interface_v6,
        }
        query
    }

    /// `local` is the socket's current address, which a `connect` may have made specific.
    pub(super) fn choose_sender(
        &self,
        socket: &UdpBinding,
        mut local: SocketAddr,
        peer: SocketAddr,
    ) -> io::Result<SendVia> {
        let options = socket.options();
        // As in Linux, connecting to an IPv6 peer does not fix the source address for IPv4.
        if peer.ip().to_canonical().is_ipv4() && local.ip().to_canonical().is_ipv6() {
            local = socket.address;
        }
        if !may_use_wire(local, self.only_v6, peer) {
            return Ok(SendVia::Shadow(peer));
        }
        let query = self.query(local, peer, &options);
        let (interface, source, kind) = match socket.runtime.routes.decide(query)? {
            RouteDecision::Interface {
                interface,
                source,
                kind,
            } => (interface, source, kind),
            RouteDecision::Kernel => return Ok(SendVia::Shadow(peer)),
            RouteDecision::Loopback => return Ok(SendVia::Shadow(on_loopback(peer))),
        };
        // The socket has claimed only the group, so the switch would refuse a unicast source.
        if local.ip().to_canonical().is_multicast() {
            return Ok(SendVia::Shadow(peer));
        }
        if kind == AddressType::Broadcast && !options.broadcast {
            return Err(Errno::EACCES.into());
        }
        let bound_source = specified(local.ip()).filter(|_| !self.is_group);
        let tuple = Tuple {
            protocol: protocol::UDP,
            local: bound_source.unwrap_or(source),
            local_port: local.port(),
            remote: query.destination,
            remote_port: peer.port(),
        };
        Ok(SendVia::Stack(Path { interface, tuple }, kind))
    }
}
