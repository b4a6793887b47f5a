//! Active opens: picks a source port whose tuple is free.

use std::hash::{BuildHasher, RandomState};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::errno::Errno;
use smoltcp::time::Instant;
use usnet_packet::Tuple;

use super::connection::Connection;
use super::demux::Demux;
use super::output::Output;
use crate::memory::{Account, MemoryPool};
use crate::options::Options;
use crate::path::Path;
use crate::socket_queue::QueueHandle;

/// The arguments of [`Connector::connect`].
pub struct ConnectRequest<'a> {
    /// Its local port is ignored.
    pub path: Path,
    /// The source ports to choose from.
    pub ports: &'a [u16],
    /// Whether a tuple in TIME-WAIT may be reused if no port is free.
    pub may_reuse: bool,
    /// The new socket's options.
    pub options: Options,
}

/// Opens connections. A stack has one, however many shards it has.
pub struct Connector {
    memory: Arc<MemoryPool>,
    /// A keyed hash of the count makes the first port that is tried unpredictable (RFC 6056).
    key: RandomState,
    count: AtomicU64,
}

impl Connector {
    /// Its connections are charged to `memory`.
    pub fn new(memory: Arc<MemoryPool>) -> Self {
        Self {
            memory,
            key: RandomState::new(),
            count: AtomicU64::new(0),
        }
    }

    /// Makes a connection, whose first [`Connection::transmit`] sends the SYN. Returns `None` if no
    /// port is free for that peer. `demux_of` borrows a tuple's `Demux`, and `wrap` makes the
    /// handle.
    pub fn connect<C, L, D>(
        &self,
        now: Instant,
        request: &ConnectRequest<'_>,
        ip: &dyn Output,
        demux_of: impl Fn(&Tuple) -> D,
        wrap: impl FnOnce(Connection) -> C,
    ) -> Result<Option<C>, Errno>
    where
        C: Clone,
        L: Clone + Deref<Target: QueueHandle>,
        D: DerefMut<Target = Demux<C, L>>,
    {
        let &ConnectRequest {
            path,
            ports,
            may_reuse,
            options,
        } = request;
        let mss = ip.mss(&path).ok_or(Errno::ENETDOWN)?;
        let account = Account::open(&self.memory).ok_or(Errno::ENOBUFS)?;
        let random = self
            .key
            .hash_one(self.count.fetch_add(1, Ordering::Relaxed));
        let (before, after) = ports.split_at(random as usize % ports.len().max(1));
        let find = |may_reuse| {
            after.iter().chain(before).find_map(|&local_port| {
                let tuple = Tuple {
                    local_port,
                    ..path.tuple
                };
                let demux = demux_of(&tuple);
                demux
                    .table
                    .is_free(&tuple, may_reuse)
                    .then_some((tuple, demux))
            })
        };
        let found = find(false).or_else(|| may_reuse.then(|| find(true))?);
        Ok(found.map(|(tuple, mut demux)| {
            demux.connect(now, Path { tuple, ..path }, mss, (account, options), wrap)
        }))
    }
}
