//! Active opens: picks a source port whose tuple is free.

use std::hash::{BuildHasher, RandomState};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use nix::errno::Errno;
use smoltcp::time::Instant;
use usnet_packet::Tuple;

use super::connection::Connection;
use super::demux::Demux;
use crate::ip::Output;
use crate::memory::{Account, MemoryPool};
use crate::options::Options;
use crate::path::Path;
use crate::socket_queue::QueueHandle;

/// A connection that is to be opened.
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

impl ConnectRequest<'_> {
    /// Makes a connection, whose first [`Connection::transmit`] sends the SYN. Returns `None` if no
    /// port is free for the peer. `demux_of` borrows a tuple's `Demux`; `wrap` makes the handle.
    pub fn connect<C, L, D>(
        &self,
        now: Instant,
        memory: &Arc<MemoryPool>,
        ip: &dyn Output,
        demux_of: impl Fn(&Tuple) -> D,
        wrap: impl FnOnce(Connection) -> C,
    ) -> Result<Option<C>, Errno>
    where
        C: Clone,
        L: Clone + Deref<Target: QueueHandle>,
        D: DerefMut<Target = Demux<C, L>>,
    {
        let mss = ip.mss(&self.path).ok_or(Errno::ENETDOWN)?;
        let account = Account::open(memory).ok_or(Errno::ENOBUFS)?;
        // Each `RandomState` has a new key, so the first port tried is unpredictable (RFC 6056).
        let random = RandomState::new().hash_one(self.path.tuple) as usize;
        let (before, after) = self.ports.split_at(random % self.ports.len().max(1));
        let find = |may_reuse| {
            after.iter().chain(before).find_map(|&port| {
                let mut path = self.path;
                path.tuple.local_port = port;
                let demux = demux_of(&path.tuple);
                (demux.table.is_free(&path.tuple, may_reuse)).then_some((path, demux))
            })
        };
        let found = find(false).or_else(|| self.may_reuse.then(|| find(true))?);
        let socket = (account, self.options);
        Ok(found.map(|(path, mut demux)| demux.connect(now, path, mss, socket, wrap)))
    }
}
