//! Outgoing TCP connections: chooses the stack and the source port.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use usnet_packet::{Tuple, protocol};
use usnet_stack::ip::RouteDecision;
use usnet_stack::options::Options;
use usnet_stack::tcp::ConnectRequest;
use usnet_stack::{AddressType, Path};

use super::stream::TcpStream;
use crate::runtime::Runtime;
use crate::runtime::addresses::{check_scope, on_loopback, route_query};
use crate::runtime::daemon::{Purpose, connection_claim};
use crate::socket::ConnectOutcome;

pub(super) fn connect(
    runtime: Arc<Runtime>,
    peer: SocketAddr,
    from: Option<(SocketAddr, &socket2::Socket)>,
    options: Options,
    timeout: Option<Duration>,
) -> io::Result<ConnectOutcome> {
    runtime.enter()?;
    let query = route_query(from.map(|from| from.0), peer, options.ip.device);
    check_scope(&query)?;
    let kernel = runtime.routes.ask_kernel(query);
    // A peer on this host needs no daemon.
    if matches!(kernel, Ok(RouteDecision::Kernel)) {
        return Ok(ConnectOutcome::Kernel(peer));
    }
    runtime.wait_for_links()?;
    let route = runtime.stack.shards.ip().route(query, kernel)?;
    let (interface, local) = match route {
        RouteDecision::Kernel => {
            let peer_address = query.destination;
            tracing::info!(
                "the kernel connects to {peer_address}: none of our devices leads there"
            );
            return Ok(ConnectOutcome::Kernel(peer));
        }
        RouteDecision::Loopback => return Ok(ConnectOutcome::Kernel(on_loopback(peer))),
        // The kernel returns the right errno for a broadcast or multicast address.
        RouteDecision::Link { kind, .. } if kind != AddressType::Unicast => {
            return Ok(ConnectOutcome::Kernel(peer));
        }
        RouteDecision::Link { .. } if peer.port() == 0 => return Err(Errno::ECONNREFUSED.into()),
        RouteDecision::Link {
            interface, source, ..
        } => (interface, source),
    };
    let tuple = Tuple {
        protocol: protocol::TCP,
        local,
        local_port: from.map_or(0, |from| from.0.port()),
        remote: query.destination,
        remote_port: peer.port(),
    };
    let path = Path { interface, tuple };
    let send_syn = |ports: &[u16], may_reuse| {
        let request = ConnectRequest {
            path,
            ports,
            may_reuse,
            options,
        };
        runtime.stack.tcp.connect(runtime.stack.now(), &request)
    };
    let reservation = from.map(|from| from.1.try_clone()).transpose()?;
    let shared = if reservation.is_some() {
        // The program has chosen the port, so this one connection needs a claim.
        let claims = [connection_claim(&path)];
        (runtime.session).claim(&claims, None, &Purpose::OnLink(interface))?;
        let outcome = send_syn(&[tuple.local_port], true);
        if !matches!(&outcome, Ok(Some(shared)) if shared.mark_claimed()) {
            runtime.session.release(&claims, None);
        }
        outcome?.ok_or(Errno::EADDRNOTAVAIL)?
    } else {
        runtime.ports.connect(&runtime.session, send_syn)?
    };
    let stream = TcpStream::new(runtime, shared, peer.is_ipv6(), reservation);
    if !options.nonblocking {
        stream.wait_until_established(timeout)?;
    }
    Ok(ConnectOutcome::Ours(Arc::new(stream)))
}
