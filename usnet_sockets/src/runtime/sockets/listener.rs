//! A listener that serves the wire by our stack, and other peers by its twin.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use socket2::SockRef;
use usnet_control::Protocol;

use super::endpoint::Purpose;
use super::running::Running;
use super::stream::Connected;
use super::twin::{Binding, covered};
use super::{ensure_usable, narrowed};
use crate::events::Events;
use crate::options::Options;
use crate::socket::{Bound, Listener, Socket, Stream, Waitable};
use crate::stack::{self, Arrival};

struct Listening {
    binding: Binding<TcpListener, Arc<stack::Socket>>,
    listener: Arc<stack::Listener>,
}

impl RefUnwindSafe for Listening {}

pub(super) fn listen(
    running: Arc<Running>,
    bound: Bound,
    backlog: usize,
) -> io::Result<Arc<dyn Listener>> {
    let Bound {
        shadow: twin,
        address,
        options,
    } = bound;
    // The daemon may have gone since the `bind`, and the kernel must not listen without it.
    running.enter().and_then(|()| running.get_ready())?;
    let (addresses, shared) = (covered(&twin, address)?, twin.reuse_port()?);
    twin.listen(backlog.try_into().unwrap_or(i32::MAX))?;
    let listener = running
        .stack
        .listen(&addresses, address.port(), backlog, options);
    let binding = Binding::new(running, twin.into(), Arc::clone(&listener.inbox), address);
    let mut listening = Listening { binding, listener };
    listening.binding.claim(Protocol::TCP, &addresses, shared)?;
    Ok(Arc::new(listening))
}

impl Socket for Listening {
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
        Ok(self.binding.address)
    }

    fn take_error(&self) -> io::Result<Option<io::Error>> {
        self.binding.take_error()
    }
}

impl Listener for Listening {
    fn duplicate(self: Arc<Self>) -> io::Result<Arc<dyn Listener>> {
        Ok(self)
    }

    fn accept(&self) -> io::Result<(Arc<dyn Stream>, SocketAddr)> {
        let Binding {
            running,
            twin,
            inbox,
            address,
            ..
        } = &self.binding;
        let take = || inbox.take(false, || Listener::accept(&**twin));
        Ok(match self.binding.retry(Events::READABLE, take)? {
            Arrival::Twin(accepted) => accepted,
            Arrival::Wire(socket) => {
                let stream = Connected::new(Arc::clone(running), socket, address.is_ipv6());
                let peer = stream.peer();
                (Arc::new(stream), peer)
            }
        })
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        if ensure_usable().is_err() {
            return;
        }
        // Accepted connections live on, each under a claim of its own, so that the port is free
        // for another process at once.
        let driver = &*self.binding.running;
        let mut attachment = driver.attachment.lock();
        for path in driver.stack.unlisten(driver.now(), &self.listener) {
            if let Err(error) =
                attachment.claim(&[narrowed(&path)], None, &Purpose::OnLink(path.interface))
            {
                tracing::error!("a connection is lost with its listener: {error}");
            }
        }
    }
}
