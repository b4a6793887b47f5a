//! The state of a bound socket: a listener's accept queue, or a UDP socket's receive queue.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::net::SocketAddr;

use nix::errno::Errno;

use crate::events::Events;
use crate::options::Options;

/// A snapshot of a listener or a UDP socket, for a listing.
#[derive(Clone, Copy, Debug)]
pub struct BoundSocket {
    /// Its address. A socket on both wildcards has the IPv6 one.
    pub local: SocketAddr,
    /// The peer of a connected UDP socket.
    pub peer: Option<SocketAddr>,
    /// The queue's [size](SocketQueue::size).
    pub queued: usize,
    /// The size at which the queue is full.
    pub limit: usize,
    /// The datagrams that have found it full.
    pub drops: u64,
}

/// The connections or datagrams that wait for the program, and the socket's options.
pub struct SocketQueue<T> {
    /// The socket's options.
    pub options: Options,
    /// The pending ICMP error, which is reported once.
    pub error: Option<Errno>,
    /// Whether a send has failed with `EAGAIN`, and the transmit queue has had no room since.
    pub is_blocked: bool,
    /// Each item with its size, which counts against the backlog or `SO_RCVBUF`.
    items: VecDeque<(T, usize)>,
    size: usize,
    /// The datagrams that have found the queue full.
    pub(crate) drops: u64,
}

impl<T> SocketQueue<T> {
    /// An empty queue.
    pub fn new(options: Options) -> Self {
        Self {
            options,
            error: None,
            is_blocked: false,
            items: VecDeque::new(),
            size: 0,
            drops: 0,
        }
    }

    /// An empty accept queue. A listener is never writable.
    pub fn for_listener(options: Options) -> Self {
        Self {
            is_blocked: true,
            ..Self::new(options)
        }
    }

    /// The events that are ready.
    pub fn events(&self) -> Events {
        Events::READABLE.when(!self.items.is_empty())
            | Events::WRITABLE.when(!self.is_blocked)
            | Events::ERROR.when(self.error.is_some())
    }

    /// The oldest item.
    pub fn peek(&self) -> Option<&T> {
        self.items.front().map(|(item, _)| item)
    }

    /// Takes the oldest item.
    pub fn pop(&mut self) -> Option<T> {
        let (item, size) = self.items.pop_front()?;
        self.size -= size;
        Some(item)
    }

    /// Adds a connection to an accept queue.
    pub fn push_connection(&mut self, connection: T) {
        self.push(connection, 1);
    }

    pub(crate) fn push(&mut self, item: T, size: usize) {
        self.items.push_back((item, size));
        self.size += size;
    }

    /// The number of queued connections, or the bytes of `SO_RCVBUF` that are in use.
    pub fn size(&self) -> usize {
        self.size
    }
}

/// The user's container for a [`SocketQueue`]. The stack's tables keep a pointer to it, such as an
/// `Arc` or `Rc`, and look at the socket's options and fill level when they pick a receiver.
pub trait QueueHandle {
    /// What the queue holds.
    type Item;

    /// Runs `inspect` on the queue.
    fn inspect<R>(&self, inspect: impl FnOnce(&SocketQueue<Self::Item>) -> R) -> R;
}

impl<T> QueueHandle for RefCell<SocketQueue<T>> {
    type Item = T;

    fn inspect<R>(&self, inspect: impl FnOnce(&SocketQueue<T>) -> R) -> R {
        inspect(&self.borrow())
    }
}
