//! quinn's socket traits, for a UDP socket on our stack.

use std::fmt;
use std::io::{self, ErrorKind, IoSliceMut};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use quinn::udp::{RecvMeta, Transmit, UdpSocketState};
use quinn::{AsyncUdpSocket, UdpPoller};
use usnet_stack::udp::MAX_SEGMENTS;

use crate::events::{Events, UniqueKey, Waiter};
use crate::reactor::{READABLE_OR_ERROR, Reactor};
use crate::socket::{Batches, Socket, Waitable};

pub(super) struct QuinnSocket {
    io: Reactor,
    socket: Arc<dyn Batches>,
    /// Local peers are served by quinn's own code on the shadow socket. So a batch must suit both
    /// that and our stack.
    shadow: UdpSocketState,
}

impl QuinnSocket {
    #[track_caller]
    pub(super) fn new(socket: Arc<dyn Batches>, shadow: &socket2::Socket) -> io::Result<Self> {
        Ok(Self {
            io: Reactor::new(socket.clone())?,
            shadow: UdpSocketState::new(shadow.into())?,
            socket,
        })
    }
}

impl AsyncUdpSocket for QuinnSocket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        let (owner, key) = (self, UniqueKey::new());
        Box::pin(WritePoller { owner, key })
    }

    fn try_send(&self, transmit: &Transmit) -> io::Result<()> {
        match self.socket.send_batch(&self.shadow, transmit) {
            // An error would end the connection. QUIC must see a loss instead: the datagram may be
            // an MTU probe, or the route may come back.
            Err(error) if error.kind() != ErrorKind::WouldBlock => {
                tracing::debug!("dropping a datagram to {}: {error}", transmit.destination);
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn poll_recv(
        &self,
        cx: &mut Context,
        bufs: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let receive = || self.socket.receive_batch(&self.shadow, bufs, meta);
        self.io.poll(cx, READABLE_OR_ERROR, receive)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        self.shadow.max_gso_segments().min(MAX_SEGMENTS)
    }

    fn max_receive_segments(&self) -> usize {
        self.shadow.gro_segments()
    }

    fn may_fragment(&self) -> bool {
        self.shadow.may_fragment()
    }
}

impl fmt::Debug for QuinnSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (&*self.socket as &dyn Socket).describe(f, "QuinnSocket", None)
    }
}

/// Wakes one QUIC connection when the socket is writable. Each has its own key, so all are woken.
struct WritePoller {
    owner: Arc<QuinnSocket>,
    key: UniqueKey,
}

impl UdpPoller for WritePoller {
    fn poll_writable(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        let socket = &self.owner.socket;
        // quinn asks before every send, and registering a waiter costs a system call.
        if !socket.may_send()
            && let Waitable::Ours(ours) = socket.waitable()
            && (ours.watch(Waiter::once(self.key, Events::WRITABLE, cx.waker()))).is_empty()
        {
            return Poll::Pending;
        }
        Poll::Ready(Ok(()))
    }
}

impl Drop for WritePoller {
    fn drop(&mut self) {
        if let Waitable::Ours(ours) = self.owner.socket.waitable() {
            ours.unwatch(self.key);
        }
    }
}

impl fmt::Debug for WritePoller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("WritePoller").field(&self.owner).finish()
    }
}
