//! Creates our sockets, which implement the traits in `crate::socket`. For an outgoing connection,
//! chooses the stack and the source port.

mod binding;
mod listener;
mod stream;
mod udp;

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

use super::Runtime;
use super::addresses::{check_scope, on_loopback, route_query, scope_of};
use super::daemon::{Purpose, connection_claim};
use crate::socket::{Bound, ConnectOutcome, Datagrams, Drive, Listener, UserStack};
use listener::UserTcpListener;
use stream::UserTcpStream;

/// Binding a link-local address also binds the socket to that address's interface.
fn scoped(mut bound: Bound) -> Bound {
    let device = &mut bound.options.ip.device;
    *device = scope_of(bound.address).or(*device);
    bound
}

impl UserStack for Runtime {
    fn shadow_address(&self, address: SocketAddr) -> io::Result<SocketAddr> {
        self.enter()?;
        self.wait_until_attached()?;
        Ok(self.in_kernel(address))
    }

    fn listen(self: Arc<Self>, bound: Bound, backlog: usize) -> io::Result<Arc<dyn Listener>> {
        Ok(Arc::new(UserTcpListener::new(
            self,
            scoped(bound),
            backlog,
        )?))
    }

    fn bind_udp(self: Arc<Self>, bound: Bound) -> io::Result<Arc<dyn Datagrams>> {
        Ok(Arc::new(udp::UserUdpSocket::new(self, scoped(bound))?))
    }

    fn connect(
        self: Arc<Self>,
        peer: SocketAddr,
        from: Option<(SocketAddr, &socket2::Socket)>,
        options: Options,
        timeout: Option<Duration>,
    ) -> io::Result<ConnectOutcome> {
        self.enter()?;
        let query = route_query(from.map(|from| from.0), peer, options.ip.device);
        check_scope(&query)?;
        let kernel = self.routes.ask_kernel(query);
        // A peer on this host needs no daemon.
        if matches!(kernel, Ok(RouteDecision::Kernel)) {
            return Ok(ConnectOutcome::Kernel(peer));
        }
        self.wait_for_interfaces()?;
        let route = self.stack.shards.ip().route(query, kernel)?;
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
            self.stack.tcp.connect(self.stack.now(), &request)
        };
        let reservation = from.map(|from| from.1.try_clone()).transpose()?;
        let shared = if reservation.is_some() {
            // The program has chosen the port, so this one connection needs a claim.
            let claims = [connection_claim(&path)];
            (self.session.claims()).add(&claims, None, &Purpose::OnInterface(interface))?;
            let outcome = send_syn(&[tuple.local_port], true);
            if !matches!(&outcome, Ok(Some(shared)) if shared.mark_claimed()) {
                self.session.claims().release(&claims, None);
            }
            outcome?.ok_or(Errno::EADDRNOTAVAIL)?
        } else {
            self.ports.lock().connect(&self.session, send_syn)?
        };
        let stream = UserTcpStream::new(self, shared, peer.is_ipv6(), reservation);
        if !options.nonblocking {
            stream.wait_until_established(timeout)?;
        }
        Ok(ConnectOutcome::Ours(Arc::new(stream)))
    }

    fn needs_driving(&self) -> Option<Arc<dyn Drive>> {
        self.loops.needs_driving()
    }
}
