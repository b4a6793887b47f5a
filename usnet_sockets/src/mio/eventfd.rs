//! Lets epoll wait for one of our sockets, which have no fd. An eventfd stands in for each direction,
//! so that mio's events tell readable from writable.

use std::cell::RefCell;
use std::io::Result;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::task::{Wake, Waker};

use mio::event::Source;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use nix::errno::Errno;
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::events::{Events, UniqueKey, Waiter};
use crate::socket::{Socket, Waitable, Watch};

/// The largest count of an eventfd. At this count it is not writable.
const FULL: u64 = u64::MAX - 1;

/// The most spare eventfds of a thread, for each direction.
const MAX_SPARE: usize = 16;

thread_local! {
    /// The eventfds of sockets that have gone, for reading and for writing. They report nothing, but are
    /// still in their epoll set. Making and closing a pair costs a fifth of an outgoing request.
    static SPARE: RefCell<[Vec<EventFd>; 2]> = RefCell::default();
}

/// `None` while the thread is ending.
fn with_spare<T>(direction: Interest, call: impl FnOnce(&mut Vec<EventFd>) -> T) -> Option<T> {
    let index = usize::from(direction.is_writable());
    SPARE.try_with(|it| call(&mut it.borrow_mut()[index])).ok()
}

/// An eventfd that is registered for `direction`, and not ready for it.
fn registered_eventfd(registry: &Registry, token: Token, direction: Interest) -> Result<EventFd> {
    // This fails for a spare of another registry.
    if let Some(spare) = with_spare(direction, Vec::pop).flatten()
        && let Ok(()) = registry.reregister(&mut SourceFd(&spare.as_raw_fd()), token, direction)
    {
        return Ok(spare);
    }
    let eventfd = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
    if direction.is_writable() {
        eventfd.write(FULL)?;
    }
    registry.register(&mut SourceFd(&eventfd.as_raw_fd()), token, direction)?;
    Ok(eventfd)
}

/// Turns wake-ups for one direction into edge-triggered epoll events.
struct Notifier {
    eventfd: EventFd,
    key: UniqueKey,
    direction: Interest,
}

impl Notifier {
    fn register(
        socket: &dyn Watch,
        registry: &Registry,
        token: Token,
        direction: Interest,
    ) -> Result<Arc<Self>> {
        if let Some(event_loop) = socket.needs_driving() {
            tracing::info!("starting the background thread, since mio cannot drive the stack");
            event_loop.start_thread()?;
        }
        let interest = match direction.is_writable() {
            true => Events::WRITABLE,
            false => Events::READABLE | Events::READ_CLOSED | Events::ERROR,
        };
        let notifier = Arc::new(Self {
            eventfd: registered_eventfd(registry, token, direction)?,
            key: UniqueKey::new(),
            direction,
        });
        let waker = Waker::from(Arc::clone(&notifier));
        let mut waiter = Waiter::once(notifier.key, interest, &waker);
        waiter.edge_triggered = true;
        if !socket.watch(waiter).is_empty() {
            waker.wake();
        }
        Ok(notifier)
    }

    /// Keeps the eventfd as a spare. epoll drops a pending event for an fd that is no longer ready.
    fn retire(self) {
        // Either call fails only if the count is right already.
        let _ = match self.direction.is_writable() {
            true => self.eventfd.write(FULL).map(drop),
            false => self.eventfd.read().map(drop),
        };
        with_spare(self.direction, |spare| {
            spare.extend((spare.len() < MAX_SPARE).then_some(self.eventfd))
        });
    }
}

impl Wake for Notifier {
    /// epoll reports `EPOLLIN` for each write to an eventfd, and `EPOLLOUT` for each read. A write
    /// fails only if the eventfd is already full, which does no harm.
    fn wake(self: Arc<Self>) {
        if self.direction.is_readable() {
            let _ = self.eventfd.write(1);
        } else {
            let _ = self.eventfd.write(FULL);
            let _ = self.eventfd.read();
        }
    }
}

pub(super) struct EventFdSource {
    socket: Arc<dyn Socket>,
    /// `None` while the socket is not registered.
    notifiers: Option<Vec<Arc<Notifier>>>,
}

impl EventFdSource {
    pub(super) fn new(socket: Arc<dyn Socket>) -> Self {
        Self {
            socket,
            notifiers: None,
        }
    }

    fn watched(&self) -> Option<&dyn Watch> {
        match self.socket.waitable() {
            Waitable::Ours(socket) => Some(socket),
            Waitable::Descriptor(_) => None,
        }
    }

    /// Removes the notifiers from the socket's waiters. Retires them, but for those that it returns: any
    /// that another thread is about to wake, and all in a forked child, whose parent still uses them.
    fn unwatch(&mut self) -> Option<Vec<Arc<Notifier>>> {
        let (notifiers, socket) = (self.notifiers.take()?, self.watched()?);
        notifiers.iter().for_each(|it| socket.unwatch(it.key));
        let retire = |it| Arc::try_unwrap(it).map(Notifier::retire).err();
        Some(notifiers.into_iter().filter_map(retire).collect())
    }
}

impl Source for EventFdSource {
    fn register(&mut self, registry: &Registry, token: Token, interest: Interest) -> Result<()> {
        if self.notifiers.is_some() {
            return Err(Errno::EEXIST.into());
        }
        let directions = [
            interest.is_readable().then_some(Interest::READABLE),
            interest.is_writable().then_some(Interest::WRITABLE),
        ];
        self.notifiers = Some(Vec::new());
        for direction in directions.into_iter().flatten() {
            let socket = self.watched().ok_or(Errno::EINVAL)?;
            let notifier = Notifier::register(socket, registry, token, direction)
                .inspect_err(|_| drop(self.unwatch()))?;
            self.notifiers.get_or_insert_default().push(notifier);
        }
        Ok(())
    }

    fn reregister(&mut self, registry: &Registry, token: Token, interest: Interest) -> Result<()> {
        self.deregister(registry)?;
        self.register(registry, token, interest)
    }

    fn deregister(&mut self, registry: &Registry) -> Result<()> {
        for notifier in self.unwatch().ok_or(Errno::ENOENT)? {
            registry.deregister(&mut SourceFd(&notifier.eventfd.as_raw_fd()))?;
        }
        Ok(())
    }
}

impl Drop for EventFdSource {
    fn drop(&mut self) {
        self.unwatch();
    }
}
