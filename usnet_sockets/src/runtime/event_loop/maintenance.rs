//! The work of the first event loop that concerns usnetd. None of it waits for the daemon.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::runtime::daemon::Session;
use crate::runtime::inspection::Inspector;
use crate::runtime::stack::SharedConnection;
use crate::runtime::udp_ports::UdpPorts;

/// Announcements are spread over up to this many rounds, or 5 s, so that they crowd out no traffic.
const ANNOUNCEMENT_ROUNDS: usize = 1000;
const ANNOUNCEMENT_INTERVAL: Duration = Duration::from_millis(5);
const MIN_ANNOUNCEMENTS_PER_ROUND: usize = 16;

pub(super) struct Maintenance {
    session: Arc<Session>,
    udp_ports: Arc<UdpPorts>,
    inspector: Inspector,
    /// A new switch knows who owns each connection, but not its sequence numbers. It needs those to reset
    /// the peer if this process is killed, so each connection sends something.
    unannounced: Vec<Arc<SharedConnection>>,
    per_round: usize,
    next_round: Instant,
}

impl Maintenance {
    pub(super) fn new(session: Arc<Session>, udp_ports: Arc<UdpPorts>, is_pinned: bool) -> Self {
        Self {
            inspector: Inspector::new(Arc::clone(&session), is_pinned),
            session,
            udp_ports,
            unannounced: Vec::new(),
            per_round: 0,
            next_round: Instant::now(),
        }
    }

    /// Returns when to be called again.
    pub(super) fn run(&mut self) -> Option<Instant> {
        let deadlines = [
            self.udp_ports.maintain(),
            self.session.maintain(),
            self.announce(),
            self.inspector.run(),
        ];
        deadlines.into_iter().flatten().min()
    }

    fn announce(&mut self) -> Option<Instant> {
        let (stack, now) = (&self.session.ifaces.stack, Instant::now());
        if self.session.has_interfaces() && self.session.take_new_interface() {
            self.unannounced = stack.tcp.connections();
            let share = self.unannounced.len().div_ceil(ANNOUNCEMENT_ROUNDS);
            (self.per_round, self.next_round) = (share.max(MIN_ANNOUNCEMENTS_PER_ROUND), now);
        }
        if self.next_round <= now {
            let rest = self.unannounced.len().saturating_sub(self.per_round);
            (stack.tcp).announce(stack.now(), self.unannounced.split_off(rest));
            self.next_round = now + ANNOUNCEMENT_INTERVAL;
        }
        if self.unannounced.is_empty() {
            self.unannounced = Vec::new();
            return None;
        }
        Some(self.next_round)
    }
}
