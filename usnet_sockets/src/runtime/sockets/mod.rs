//! Our implementations of the traits in `crate::socket`.

mod binding;
mod connect;
mod listener;
mod stream;
mod udp;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use usnet_stack::options::Options;

use super::Runtime;
use super::addresses::{on_loopback, scope_of};
use crate::socket::{Bound, ConnectOutcome, Datagrams, Drive, Listener, UserStack};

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
        // The kernel cannot bind an address that only our stack has.
        let is_own = self.stack.shards.ip().is_own(address.ip().to_canonical());
        Ok(if is_own {
            on_loopback(address)
        } else {
            address
        })
    }

    fn listen(self: Arc<Self>, bound: Bound, backlog: usize) -> io::Result<Arc<dyn Listener>> {
        Ok(Arc::new(listener::TcpListener::new(
            self,
            scoped(bound),
            backlog,
        )?))
    }

    fn bind_udp(self: Arc<Self>, bound: Bound) -> io::Result<Arc<dyn Datagrams>> {
        Ok(Arc::new(udp::UdpSocket::new(self, scoped(bound))?))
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
