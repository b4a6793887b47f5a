//! Supplies the kernel's side of routing, over netlink: its answer to each route query, and a copy
//! of its tables. The decisions are in `usnet_stack`'s `ip/routing.rs`.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use nix::errno::Errno;
use parking_lot::Mutex;
use usnet_devices::host::{Monitor, RouteLookup, Tables};
use usnet_stack::ip::{HostTables, RouteDecision, RouteQuery};
use usnet_stack::{AddressType, Duration, Instant};
use usnet_sys::Poller;

use super::loop_handle::token;
use super::stack::SharedStack;

const MAX_ENTRIES: usize = 4096;
/// A change of routes clears the cache at once. A change of policy rules, which we do not subscribe
/// to, takes effect after this long.
const LIFETIME: Duration = Duration::from_secs(1);

pub(crate) struct RouteCache {
    stack: Arc<SharedStack>,
    kernel: Mutex<Tables>,
    changes: Mutex<Monitor>,
    /// Each decision with the time at which it expires.
    entries: Mutex<HashMap<RouteQuery, (RouteDecision, Instant)>>,
}

impl RouteCache {
    /// Subscribes `poller` to changes before the tables are first read, so that none is missed.
    pub(super) fn new(stack: Arc<SharedStack>, poller: &Poller) -> io::Result<Self> {
        let changes = Monitor::subscribe()?;
        poller.watch(changes.as_fd(), token::NETLINK)?;
        Ok(Self {
            stack,
            kernel: Mutex::new(Tables::open()?),
            changes: Mutex::new(changes),
            entries: Mutex::default(),
        })
    }

    pub(super) fn handle_changes(&self) {
        let has_changed = self.changes.lock().take();
        if has_changed && let Err(error) = self.reload() {
            tracing::warn!("keeping the old routes: {error}");
        }
    }

    /// Copies the kernel's addresses, main routing table and permanent neighbours to the stack.
    pub(super) fn reload(&self) -> io::Result<()> {
        let mut kernel = self.kernel.lock();
        let tables = Arc::new(HostTables {
            addresses: kernel.addresses()?,
            routes: kernel.routes()?,
            neighbours: kernel.static_neighbours()?,
        });
        (self.stack.shards).for_each_ip(|ip| ip.set_host_tables(&tables));
        self.clear();
        Ok(())
    }

    pub(super) fn clear(&self) {
        self.entries.lock().clear();
    }

    /// The kernel's own route, as `ip route get` shows it. The event loops never call this.
    pub(super) fn ask_kernel(&self, query: RouteQuery) -> io::Result<RouteDecision> {
        let (destination, source) = (query.destination, query.source);
        if source.is_some_and(|source| self.stack.shards.ip().is_own(source)) {
            return Err(Errno::ENETUNREACH.into());
        }
        let route = (self.kernel.lock()).route_to(destination, query.interface, source)?;
        Ok(match route {
            RouteLookup::Local => RouteDecision::Kernel,
            RouteLookup::Out {
                interface,
                source,
                broadcast,
            } => RouteDecision::Interface {
                interface,
                source,
                kind: AddressType::of(destination, broadcast),
            },
        })
    }

    /// The stack's routing decision. It is cached, since a UDP socket needs one for each datagram.
    pub(super) fn lookup(&self, query: RouteQuery) -> io::Result<RouteDecision> {
        let now = self.stack.now();
        if let Some(&(route, expiry)) = self.entries.lock().get(&query)
            && now < expiry
        {
            return Ok(route);
        }
        let kernel = self.ask_kernel(query);
        let route = self.stack.shards.ip().route(query, kernel)?;
        let mut entries = self.entries.lock();
        if entries.len() == MAX_ENTRIES {
            entries.clear();
        }
        entries.insert(query, (route, now + LIFETIME));
        Ok(route)
    }
}
