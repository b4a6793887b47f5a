//! UDP ports that no socket has: those claimed ahead for a program that makes a socket for each
//! question, and those of closed sockets whose datagrams have not left yet.
//!
//! Each spare port is random and serves one socket, as a resolver needs (RFC 5452 §9.2). Only the
//! requests to usnetd are shared.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit};
use parking_lot::Mutex;
use usnet_stack::udp::Datagram;

use super::daemon::{Lease, Session};
use super::port::Port;

pub(super) type UdpPort = Port<UdpSocket, Datagram>;

/// The most spare ports for one address, and the part of `RLIMIT_NOFILE` that they may take.
const MAX_SPARES: usize = 128;
const FD_SHARE: u64 = 16;
/// The most addresses that have spare ports.
const MAX_ADDRESSES: usize = 4;
/// Spare ports are released when no socket has been bound for this long.
const IDLE_TIMEOUT: Duration = Duration::from_millis(100);
/// How long a closed socket keeps its claims for unsent datagrams: the time that address resolution
/// may take.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
const DRAIN_INTERVAL: Duration = Duration::from_millis(50);

struct Spares {
    /// Oldest first, so the first is the most likely to have been granted.
    ports: VecDeque<UdpPort>,
    /// How many to keep. It doubles whenever a socket has to wait for its port.
    target: usize,
    /// How many have been added since their claims were last sent.
    unsent: usize,
    last_used: Instant,
}

#[derive(Default)]
struct State {
    spares: HashMap<SocketAddr, Spares>,
    /// Each lease with its port and its deadline.
    draining: Vec<(Lease, u16, Instant)>,
}

pub(crate) struct UdpPorts {
    session: Arc<Session>,
    state: Mutex<State>,
}

impl UdpPorts {
    pub(super) fn new(session: Arc<Session>) -> Self {
        let state = Mutex::default();
        Self { session, state }
    }

    /// A port for a `bind` to `address`, whose port is 0, and whether the program binds such ports often.
    /// `open` makes one, whose claims wait for a batch.
    pub(super) fn take(
        &self,
        address: SocketAddr,
        open: impl Fn() -> io::Result<UdpPort>,
    ) -> io::Result<(UdpPort, bool)> {
        let missing = (self.state.lock().spares.get(&address))
            .map_or(0, |it| it.target.saturating_sub(it.ports.len()));
        // Without the lock, since `open` may run the event loop. The pool grows by one at a time.
        let (new, extra) = (open()?, (missing > 0).then(&open).and_then(Result::ok));

        let mut state = self.state.lock();
        let was_empty = state.spares.is_empty();
        let Some(spares) = state.spares_for(address) else {
            drop(state);
            self.session.flush();
            return Ok((new, false));
        };
        spares.unsent += 1 + usize::from(extra.is_some());
        spares.ports.extend(extra);
        let port = match spares.ports.pop_front() {
            Some(oldest) => {
                spares.ports.push_back(new);
                oldest
            }
            None => new,
        };
        let (is_late, is_often) = (
            !port.lease.as_ref().is_some_and(Lease::is_granted),
            !spares.ports.is_empty(),
        );
        if is_late && spares.ports.len() >= spares.target {
            let max_fds = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft / FD_SHARE);
            spares.target = (2 * spares.target)
                .clamp(1, MAX_SPARES)
                .min(max_fds as usize);
        }
        let must_send = is_late || 2 * spares.unsent >= spares.target;
        if must_send {
            spares.unsent = 0;
        }
        drop(state);
        if must_send {
            self.session.flush();
        }
        if was_empty {
            self.session.request_maintenance();
        }
        Ok((port, is_often))
    }

    /// Keeps a closed socket's claims until its datagrams have left, or the switch would drop them.
    pub(super) fn release_when_sent(&self, lease: Lease, port: u16) {
        let deadline = Instant::now() + DRAIN_TIMEOUT;
        self.state.lock().draining.push((lease, port, deadline));
        self.session.request_maintenance();
    }

    /// Releases what is no longer needed. Returns when to be called again.
    pub(super) fn maintain(&self) -> Option<Instant> {
        let (mut state, now, udp) = (
            self.state.lock(),
            Instant::now(),
            &self.session.ifaces.stack.udp,
        );
        let is_done = |(_, port, deadline): &mut (_, u16, Instant)| {
            *deadline <= now || !udp.has_unsent(Some(*port))
        };
        let _drained = Vec::from_iter(state.draining.extract_if(.., is_done));
        let idle = Vec::from_iter(
            state
                .spares
                .extract_if(|_, it| it.last_used + IDLE_TIMEOUT <= now),
        );
        let expiries = state.spares.values().map(|it| it.last_used + IDLE_TIMEOUT);
        let deadline = expiries
            .chain((!state.draining.is_empty()).then_some(now + DRAIN_INTERVAL))
            .min();
        drop(state);
        idle.into_iter()
            .flat_map(|(_, spares)| spares.ports)
            .for_each(|mut port| port.release_in_batch());
        deadline
    }
}

impl State {
    /// `None` if too many other addresses have spare ports.
    fn spares_for(&mut self, address: SocketAddr) -> Option<&mut Spares> {
        if self.spares.len() >= MAX_ADDRESSES && !self.spares.contains_key(&address) {
            return None;
        }
        let now = Instant::now();
        let spares = self.spares.entry(address).or_insert_with(|| Spares {
            ports: VecDeque::new(),
            target: 0,
            unsent: 0,
            last_used: now,
        });
        spares.last_used = now;
        Some(spares)
    }
}
