//! What stands in for the descriptor of one of our sockets: an eventfd for each direction, so that
//! an event says which.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::task::{Wake, Waker};

use mio::event::Source;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;

use crate::events::{Events, Key, Waiter};
use crate::socket::{Socket, Waitable, Watch};

/// An eventfd that holds this is not writable.
const FULL: u64 = u64::MAX - 1;

struct Bell {
    event: OwnedFd,
    key: Key,
    direction: Interest,
}

impl Bell {
    fn add(&self, count: u64) {
        // It fails only if the eventfd is full, which is what that is for.
        let _ = rustix::io::write(&self.event, &count.to_ne_bytes());
    }
}

impl Wake for Bell {
    /// Under epoll each write is an edge for readers, and each read one for writers.
    fn wake(self: Arc<Self>) {
        if self.direction.is_readable() {
            return self.add(1);
        }
        self.add(FULL);
        let _ = rustix::io::read(&self.event, &mut [0; 8]);
    }
}

pub(super) struct Bells {
    socket: Arc<dyn Socket>,
    /// `None` while it is not registered.
    hung: Option<Vec<Arc<Bell>>>,
}

impl Bells {
    pub(super) fn new(socket: Arc<dyn Socket>) -> Self {
        Self { socket, hung: None }
    }

    fn watched(&self) -> Option<&dyn Watch> {
        match self.socket.waitable() {
            Waitable::Ours(socket) => Some(socket),
            Waitable::Descriptor(_) => None,
        }
    }

    fn hang(
        &self,
        registry: &Registry,
        token: Token,
        direction: Interest,
    ) -> io::Result<Arc<Bell>> {
        let socket = self.watched().ok_or(Errno::INVAL)?;
        if let Some(stack) = socket.needs_driving() {
            tracing::info!(
                "starting the background thread after all, since mio cannot drive the stack"
            );
            stack.start_thread()?;
        }
        let bell = Arc::new(Bell {
            event: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            key: Key::new(),
            direction,
        });
        let mut interest = Events::READABLE | Events::READ_CLOSED | Events::ERROR;
        if direction.is_writable() {
            bell.add(FULL);
            interest = Events::WRITABLE;
        }
        registry.register(&mut SourceFd(&bell.event.as_raw_fd()), token, direction)?;
        let waker = Waker::from(Arc::clone(&bell));
        let waiter = Waiter {
            edge_triggered: true,
            ..Waiter::once(bell.key, interest, &waker)
        };
        if !socket.watch(waiter).is_empty() {
            waker.wake();
        }
        Ok(bell)
    }

    fn take_down(&mut self) -> Option<Vec<Arc<Bell>>> {
        let (bells, socket) = (self.hung.take()?, self.watched()?);
        bells.iter().for_each(|bell| socket.unwatch(bell.key));
        Some(bells)
    }
}

impl Source for Bells {
    fn register(
        &mut self,
        registry: &Registry,
        token: Token,
        interests: Interest,
    ) -> io::Result<()> {
        if self.hung.is_some() {
            return Err(Errno::EXIST.into());
        }
        let wanted = [
            interests.is_readable().then_some(Interest::READABLE),
            interests.is_writable().then_some(Interest::WRITABLE),
        ];
        self.hung = Some(Vec::new());
        for direction in wanted.into_iter().flatten() {
            let bell = self
                .hang(registry, token, direction)
                .inspect_err(|_| drop(self.take_down()))?;
            self.hung.get_or_insert_default().push(bell);
        }
        Ok(())
    }

    fn reregister(
        &mut self,
        registry: &Registry,
        token: Token,
        interests: Interest,
    ) -> io::Result<()> {
        self.deregister(registry)?;
        self.register(registry, token, interests)
    }

    fn deregister(&mut self, registry: &Registry) -> io::Result<()> {
        let bells = self.take_down().ok_or(Errno::NOENT)?;
        bells
            .iter()
            .try_for_each(|bell| registry.deregister(&mut SourceFd(&bell.event.as_raw_fd())))
    }
}

impl Drop for Bells {
    fn drop(&mut self) {
        self.take_down();
    }
}
