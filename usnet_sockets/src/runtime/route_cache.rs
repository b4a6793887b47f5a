//! Supplies the kernel's side of routing, over netlink: its answer to each route query, and a copy
//! of its tables. The decisions are in `usnet_stack`'s `ip/routing.rs`.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use nix::errno::Errno;
use parking_lot::Mutex;
use usnet_devices::host::{RouteLookup, Tables};
use usnet_stack::ip::{HostTables, RouteDecision, RouteQuery};
use usnet_stack::{AddressType, Duration, Instant};

use super::stack::SharedStack;

const MAX_ENTRIES: usize = 4096;
/// A change of routes clears the cache at once. A change of policy rules, which we do not subscribe
/// to, takes effect after this long.
const LIFETIME: Duration = Duration::from_secs(1);

pub(crate) struct RouteCache {
    stack: Arc<SharedStack>,
    kernel: Mutex<Tables>,
    /// Each answer with its expiry.
    entries: Mutex<HashMap<RouteQuery, (RouteDecision, Instant)>>,
}

impl RouteCache {
    pub(super) fn new(stack: Arc<SharedStack>) -> io::Result<Self> {
        Ok(Self {
            stack,
            kernel: Mutex::new(Tables::open()?),
            entries: Mutex::default(),
        })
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
        let RouteQuery {
            destination,
            source,
            interface,
        } = query;
        if source.is_some_and(|source| self.stack.shards.ip().is_own(source)) {
            return Err(Errno::ENETUNREACH.into());
        }
        Ok(
            match self
                .kernel
                .lock()
                .route_to(destination, interface, source)?
            {
                RouteLookup::Local => RouteDecision::Kernel,
                RouteLookup::Out {
                    interface,
                    source,
                    broadcast,
                } => RouteDecision::Link {
                    interface,
                    source,
                    kind: AddressType::of(destination, broadcast),
                },
            },
        )
    }

    /// The stack's decision, from the cache if possible, since a UDP socket asks for each datagram.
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
