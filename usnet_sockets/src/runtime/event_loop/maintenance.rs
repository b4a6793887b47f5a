//! The work of the first event loop that concerns usnetd. None of it waits for the daemon.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::runtime::daemon::Session;
use crate::runtime::inspection::Inspector;
use crate::runtime::stack::SharedConnection;
use crate::runtime::udp_ports::UdpPorts;

/// How many connections are announced at a time, and how often. That leaves room for other traffic.
const ANNOUNCEMENTS: usize = 256;
const ANNOUNCEMENT_INTERVAL: Duration = Duration::from_millis(1);

pub(super) struct Maintenance {
    session: Arc<Session>,
    udp_ports: Arc<UdpPorts>,
    inspector: Inspector,
    /// A new switch knows who owns each connection, but not its sequence numbers. It needs those to reset
    /// the peer if this process is killed, so each connection sends something.
    unannounced: Vec<Arc<SharedConnection>>,
}

impl Maintenance {
    pub(super) fn new(session: Arc<Session>, udp_ports: Arc<UdpPorts>, is_pinned: bool) -> Self {
        Self {
            inspector: Inspector::new(Arc::clone(&session), is_pinned),
            session,
            udp_ports,
            unannounced: Vec::new(),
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
        let stack = &self.session.ifaces.stack;
        if self.session.has_interfaces() && self.session.take_new_interface() {
            self.unannounced = stack.tcp.connections();
        }
        let rest = self.unannounced.len().saturating_sub(ANNOUNCEMENTS);
        stack
            .tcp
            .announce(stack.now(), self.unannounced.split_off(rest));
        if rest == 0 {
            self.unannounced = Vec::new();
        }
        (rest > 0).then(|| Instant::now() + ANNOUNCEMENT_INTERVAL)
    }
}
