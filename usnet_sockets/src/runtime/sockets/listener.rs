//! A listener. Our stack accepts the peers on the wire, and its shadow socket accepts the others.

use std::io;
use std::net::{self, SocketAddr};
use std::sync::Arc;

use socket2::SockRef;
use usnet_stack::options::Options;

use super::binding::Binding;
use super::stream::UserTcpStream;
use crate::events::Events;
use crate::runtime::Runtime;
use crate::runtime::addresses::bound_addresses;
use crate::runtime::daemon::Urgency;
use crate::runtime::port::{Port, PortClaims};
use crate::runtime::process::ensure_usable;
use crate::runtime::shadow::ShadowKind;
use crate::runtime::stack::{Arrival, SharedConnection};
use crate::socket::{Bound, Listener, Pending, Socket, Stream, Waitable};

pub(super) struct UserTcpListener(Binding<net::TcpListener, Arc<SharedConnection>>);

impl UserTcpListener {
    pub(super) fn new(runtime: Arc<Runtime>, mut bound: Bound, backlog: usize) -> io::Result<Self> {
        runtime.enter()?;
        let sysctls = runtime.host_settings.get();
        let backlog = backlog.min(sysctls.max_backlog);
        bound.options.defaults = sysctls.defaults;
        let (shadow, addresses) = (
            &bound.shadow,
            bound_addresses(&bound.shadow, bound.address)?,
        );
        let is_shared = bound.is_inherited || shadow.reuse_port()?;
        let kernels_backlog = backlog.try_into().unwrap_or(i32::MAX);
        if !bound.is_inherited {
            shadow.listen(kernels_backlog)?;
        }
        let (stack, local) = (
            Arc::clone(&runtime.stack),
            (&addresses[..], bound.address.port()),
        );
        let inbox = stack.tcp.listen(local, backlog, bound.options, is_shared);
        let wanted = PortClaims {
            kind: ShadowKind::Listener {
                backlog: kernels_backlog,
            },
            addresses: &addresses,
            is_shared,
            urgency: Urgency::Now,
        };
        let port = Port::claim(&runtime.session, bound, Arc::clone(&inbox), wanted);
        let binding = port.and_then(|port| Binding::new(runtime, port));
        binding
            .map(Self)
            .inspect_err(|_| stack.tcp.unlisten(stack.now(), &inbox))
    }
}

impl Socket for UserTcpListener {
    fn waitable(&self) -> Waitable<'_> {
        Waitable::Ours(&self.0)
    }

    fn kernel(&self) -> Option<SockRef<'_>> {
        Some((&*self.0.socket).into())
    }

    fn pending(&self) -> Pending {
        self.0.pending()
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
        let take = || (binding.inbox).take(false, || binding.take_from_shadow(Listener::accept));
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
        if ensure_usable().is_ok() {
            let stack = &self.0.runtime.stack;
            stack.tcp.unlisten(stack.now(), &self.0.inbox);
        }
    }
}
