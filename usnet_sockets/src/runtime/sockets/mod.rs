//! Creates our sockets, which implement the traits in `crate::socket`.

mod binding;
mod connect;
mod listener;
mod stream;
mod udp;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use usnet_packet::host::RouteKind;
use usnet_packet::protocol;
use usnet_stack::options::{IpSettings, Options};

use super::Runtime;
use super::addresses::{route_query, scope_of};
use super::daemon::Urgency;
use crate::socket::{Bound, ConnectOutcome, Datagrams, Drive, Listener, Pending, UserStack};
use listener::UserTcpListener;
use udp::UserUdpSocket;

/// Binding a link-local address also binds the socket to that address's interface.
fn scoped(mut bound: Bound) -> Bound {
    let device = &mut bound.options.ip.device;
    *device = scope_of(bound.address).or(*device);
    bound
}

impl UserStack for Runtime {
    fn attachment(&self, peer: Option<SocketAddr>) -> io::Result<Pending> {
        self.enter()?;
        let is_local = |peer| {
            let query = route_query(protocol::TCP, None, peer, IpSettings::default());
            (self.routes.ask_kernel(query)).is_ok_and(|route| route.kind == RouteKind::Local)
        };
        match !self.session.has_interfaces() && peer.is_some_and(is_local) {
            true => Ok(None),
            false => self.attach(),
        }
    }

    fn shadow_address(&self, address: SocketAddr) -> io::Result<SocketAddr> {
        self.wait_for_lease()?;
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
        self.enter()?;
        let port = udp::claim_port(&self, scoped(bound), Urgency::Now)?;
        Ok(Arc::new(UserUdpSocket::new(self, port, false)?))
    }

    fn bind_any_udp(
        self: Arc<Self>,
        address: SocketAddr,
        open: &dyn Fn() -> io::Result<Bound>,
    ) -> io::Result<Arc<dyn Datagrams>> {
        let open = || udp::claim_port(&self, scoped(open()?), Urgency::Batched);
        let (port, is_one_of_many) = self.udp_ports.take(address, open)?;
        Ok(Arc::new(UserUdpSocket::new(self, port, is_one_of_many)?))
    }

    fn connect(
        self: Arc<Self>,
        peer: SocketAddr,
        from: Option<(SocketAddr, &socket2::Socket)>,
        options: Options,
        timeout: Option<Duration>,
    ) -> io::Result<ConnectOutcome> {
        connect::connect(self, peer, from, options, timeout)
    }

    fn needs_driving(&self) -> Option<Arc<dyn Drive>> {
        self.loops.needs_driving()
    }
}
