//! Opens a connection: chooses the stack, the interface and the source port.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use usnet_packet::host::RouteKind;
use usnet_packet::{Tuple, protocol};
use usnet_stack::ip::RouteDecision;
use usnet_stack::options::Options;
use usnet_stack::{AddressType, Path};

use super::stream::{BoundPort, UserTcpStream};
use crate::runtime::Runtime;
use crate::runtime::addresses::{check_scope, on_loopback, route_query};
use crate::runtime::daemon::{Purpose, Urgency, connection_claim};
use crate::runtime::stack::{SharedConnection, SourcePort};
use crate::socket::{ConnectOutcome, pending, timed_out};

/// As [`UserStack::connect`](crate::socket::UserStack::connect).
pub(super) fn connect(
    runtime: Arc<Runtime>,
    peer: SocketAddr,
    from: Option<(SocketAddr, &socket2::Socket)>,
    mut options: Options,
    timeout: Option<Duration>,
) -> io::Result<ConnectOutcome> {
    runtime.enter()?;
    let deadline = crate::fd::deadline(timeout);
    options.defaults = runtime.host_settings.get().defaults;
    let query = route_query(protocol::TCP, from.map(|from| from.0), peer, options.ip);
    check_scope(&query)?;
    let kernel = runtime.routes.ask_kernel(query);
    // A peer on this host needs no daemon.
    if kernel.is_ok_and(|route| route.kind == RouteKind::Local) {
        return Ok(ConnectOutcome::Kernel(peer));
    }
    let route = match wait_for_interfaces(&runtime, options.nonblocking, deadline)? {
        true => runtime.stack.shards.ip().route(query, kernel)?,
        // The connection fails later, if it turns out that usnetd does not hold that interface.
        false => kernel.map(|route| RouteDecision::on(route.link(), &route, query.destination))?,
    };
    let (interface, local) = match route {
        RouteDecision::Kernel => {
            let address = query.destination;
            tracing::info!("the kernel connects to {address}: none of our devices leads there");
            return Ok(ConnectOutcome::Kernel(peer));
        }
        RouteDecision::Loopback => return Ok(ConnectOutcome::Kernel(on_loopback(peer))),
        // The kernel returns the right errno for a broadcast or multicast address.
        RouteDecision::Interface { kind, .. } if kind != AddressType::Unicast => {
            return Ok(ConnectOutcome::Kernel(peer));
        }
        _ if peer.port() == 0 => return Err(Errno::ECONNREFUSED.into()),
        RouteDecision::Interface {
            interface, source, ..
        } => (interface, source),
    };
    let local_port = from.map_or(0, |from| from.0.port());
    let tuple = Tuple::new(
        protocol::TCP,
        (local, local_port),
        (query.destination, peer.port()),
    );
    let (path, stack) = (Path { interface, tuple }, &runtime.stack);
    let (shared, bound_port) = match from {
        None => (
            stack
                .tcp
                .connect_from_any_port(stack.now(), path, options)?,
            None,
        ),
        Some((_, socket)) => connect_from(&runtime, socket.try_clone()?, path, options)?,
    };
    let stream = UserTcpStream::new(runtime, shared, peer.is_ipv6(), bound_port);
    if !options.nonblocking {
        stream.wait_until_established(
            deadline.map(|it| it.saturating_duration_since(Instant::now())),
        )?;
    }
    Ok(ConnectOutcome::Ours(Arc::new(stream)))
}

/// Returns whether the interfaces are known. For a `nonblocking` call they may not be. A restarting
/// daemon need not be waited for, since the SYN is sent again.
fn wait_for_interfaces(
    runtime: &Runtime,
    nonblocking: bool,
    deadline: Option<Instant>,
) -> io::Result<bool> {
    match runtime.attach()? {
        Some(answer) if !nonblocking => {
            answer.wait_until(deadline)?;
            answer.outcome().ok_or_else(timed_out)??;
        }
        attachment => pending::wait(attachment, nonblocking)?,
    }
    runtime.wait_for_lease()?;
    Ok(runtime.session.has_interfaces())
}

/// Connects from the port that the program has bound `socket` to.
fn connect_from(
    runtime: &Runtime,
    socket: socket2::Socket,
    path: Path,
    options: Options,
) -> io::Result<(Arc<SharedConnection>, Option<Box<BoundPort>>)> {
    let tcp = &runtime.stack.tcp;
    let is_ephemeral = tcp.source_ports.lock().is_ephemeral(path.tuple.local_port);
    let port = if is_ephemeral {
        SourcePort::Bound
    } else {
        SourcePort::Claiming
    };
    let shared = tcp.connect(runtime.stack.now(), path, options, port)?;
    let lease = (!is_ephemeral).then(|| {
        let purpose = Purpose::Connection(path.interface, Arc::downgrade(&shared));
        runtime
            .session
            .claim(vec![connection_claim(&path)], purpose, Urgency::Now)
    });
    Ok((shared, Some(Box::new((lease, socket)))))
}
