//! A listener. Our stack accepts the peers on the wire, and its shadow socket accepts the others.

use std::io;
use std::net::{self, SocketAddr};
use std::sync::Arc;

use socket2::SockRef;
use usnet_control::Protocol;
use usnet_stack::options::Options;

use super::binding::Binding;
use super::stream::UserTcpStream;
use crate::events::Events;
use crate::runtime::Runtime;
use crate::runtime::addresses::bound_addresses;
use crate::runtime::daemon::{Purpose, connection_claim};
use crate::runtime::process::ensure_usable;
use crate::runtime::stack::{Arrival, SharedConnection};
use crate::socket::{Bound, Listener, Socket, Stream, Waitable};

pub(super) struct UserTcpListener(Binding<net::TcpListener, Arc<SharedConnection>>);

impl UserTcpListener {
    pub(super) fn new(runtime: Arc<Runtime>, bound: Bound, backlog: usize) -> io::Result<Self> {
        runtime.enter()?;
        // The daemon may have gone since the `bind`.
        runtime.wait_until_attached()?;
        let (shadow, port) = (&bound.shadow, bound.address.port());
        let (addresses, shared) = (bound_addresses(&bound)?, shadow.reuse_port()?);
        shadow.listen(backlog.try_into().unwrap_or(i32::MAX))?;
        let inbox = (runtime.stack.tcp).listen(&addresses, port, backlog, bound.options);
        let mut listener = Self(Binding::new(runtime, bound, inbox));
        listener.0.claim(Protocol::TCP, &addresses, shared)?;
        Ok(listener)
    }
}

impl Socket for UserTcpListener {
    fn waitable(&self) -> Waitable<'_> {
        Waitable::Ours(&self.0)
    }

    fn kernel(&self) -> Option<SockRef<'_>> {
        Some((&*self.0.shadow).into())
    }

    fn configure(&self, change: &mut dyn FnMut(&mut Options)) -> io::Result<()> {
        self.0.configure(change)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.0.address)
    }

    fn take_error(&self) -> io::Result<Option<io::Error>> {
        self.0.take_error()
    }
}

impl Listener for UserTcpListener {
    fn duplicate(self: Arc<Self>) -> io::Result<Arc<dyn Listener>> {
        Ok(self)
    }

    fn accept(&self) -> io::Result<(Arc<dyn Stream>, SocketAddr)> {
        let binding = &self.0;
        let take = || (binding.inbox).take(false, || Listener::accept(&*binding.shadow));
        Ok(match binding.block_on(Events::READABLE, take)? {
            Arrival::Shadow(accepted) => accepted,
            Arrival::Stack(shared) => {
                let runtime = Arc::clone(&binding.runtime);
                let stream = UserTcpStream::new(runtime, shared, binding.address.is_ipv6(), None);
                let peer = stream.peer();
                (Arc::new(stream), peer)
            }
        })
    }
}

impl Drop for UserTcpListener {
    fn drop(&mut self) {
        if ensure_usable().is_err() {
            return;
        }
        // Accepted connections live on, each under a claim of its own, so that another process can
        // have the port at once. The lock comes first, so that a connection that closes at once is
        // not released before it is claimed.
        let Runtime { session, stack, .. } = &*self.0.runtime;
        let mut claims = session.claims();
        for path in stack.tcp.unlisten(stack.now(), &self.0.inbox) {
            let purpose = Purpose::OnInterface(path.interface);
            if let Err(error) = claims.add(&[connection_claim(&path)], None, &purpose) {
                tracing::error!("a connection is lost with its listener: {error}");
            }
        }
    }
}
