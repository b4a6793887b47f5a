//! Asks the kernel about routes and neighbours for the stack, and follows its notifications. The
//! answers are cached in `usnet_stack`'s `ip/`, which also makes the decisions.
//!
//! The event loops only queue their questions. A thread of its own answers those, and a program's
//! thread asks for itself when it connects or sends a datagram.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::net::if_::if_indextoname;
use parking_lot::Mutex;
use usnet_devices::host::{Change, Monitor, Router, Tables, neighbours, sysctl};
use usnet_packet::host::{NeighbourState, NextHop, RouteKind, RouteQuery};
use usnet_stack::ip::{HostAddresses, RouteAnswer, RouteDecision};
use usnet_sys::{Notifier, Poller};

use super::stack::SharedStack;

/// The least time between two warnings about routes that the stack cannot follow.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);
const QUERIES: u64 = 0;
const NOTIFICATIONS: u64 = 1;

/// Wakes the routing thread. It exists before the stack, whose shards use it.
pub(super) struct Wakeup {
    poller: Poller,
    pub(super) notifier: Arc<Notifier>,
}

impl Wakeup {
    pub(super) fn new() -> io::Result<Self> {
        let poller = Poller::new()?;
        let notifier = Arc::new(Notifier::new(&poller, QUERIES)?);
        Ok(Self { poller, notifier })
    }
}

/// An answer is stored, and a change applied, under one lock. So no answer from before a change can be
/// stored after it.
struct Kernel {
    router: Router,
    tables: Tables,
    monitor: Monitor,
    host: Arc<HostAddresses>,
    /// Whether the tables must be read again, because that has failed.
    is_stale: bool,
    last_warning: Option<Instant>,
}

pub(crate) struct Routing {
    stack: Arc<SharedStack>,
    wakeup: Wakeup,
    kernel: Mutex<Kernel>,
}

impl AsFd for Routing {
    /// Readable while [`Self::run_once`] has work.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wakeup.poller.as_fd()
    }
}

impl Routing {
    pub(super) fn new(stack: Arc<SharedStack>, wakeup: Wakeup) -> io::Result<Self> {
        let monitor = Monitor::for_routing()?;
        wakeup.poller.watch(monitor.as_fd(), NOTIFICATIONS)?;
        let kernel = Mutex::new(Kernel {
            router: Router::open()?,
            tables: Tables::open()?,
            monitor,
            host: Arc::default(),
            is_stale: false,
            last_warning: None,
        });
        let this = Self {
            stack,
            wakeup,
            kernel,
        };
        this.reload(&mut this.kernel.lock(), true)?;
        Ok(this)
    }

    pub(super) fn wake(&self) {
        self.wakeup.notifier.notify();
    }

    /// Waits for at most `timeout`, and then applies the changes and answers the queries that have come.
    pub(super) fn run_once(&self, timeout: Option<Duration>) -> io::Result<()> {
        if self
            .wakeup
            .poller
            .wait(timeout)?
            .any(|it| it == NOTIFICATIONS)
        {
            self.apply_changes();
        }
        let shards = &self.stack.shards;
        for shard in shards.iter() {
            let queries = shard.ip().routes.take_queries();
            for &query in &queries {
                let mut kernel = self.kernel.lock();
                let answer = self.ask(&mut kernel, query);
                self.warn_if_unusable(&mut kernel, query, answer);
            }
            shard.ip().resume_routed_flows();
            let hops = shard.ip().take_neighbour_queries();
            for hop in hops {
                let state = neighbours::look_up(self.kernel.lock().router.netlink(), hop);
                self.set_neighbour(hop, state);
            }
        }
        shards.flush_all(self.stack.now());
        Ok(())
    }

    /// Returns whether there were any.
    fn apply_changes(&self) -> bool {
        let mut kernel = self.kernel.lock();
        let changes = kernel.monitor.take();
        if (changes.iter()).any(|change| !matches!(change, Change::Neighbour(..))) {
            kernel.router.catch_up();
        }
        let is_unknown = kernel.is_stale || changes.contains(&Change::Unknown);
        if is_unknown || changes.contains(&Change::Configuration) {
            let outcome = self.reload(&mut kernel, is_unknown);
            let warn = |error: &_| tracing::warn!("keeping the host's old addresses: {error}");
            kernel.is_stale = outcome.inspect_err(warn).is_err();
        }
        for change in &changes {
            match *change {
                Change::Route(range) | Change::EncapsulatingRoute(range) => {
                    (self.stack.shards).for_each_ip(|ip| ip.routes.forget_destinations(range))
                }
                Change::Neighbour(hop, state) => self.set_neighbour(hop, state),
                Change::Configuration | Change::Unknown => {}
            }
        }
        !changes.is_empty()
    }

    fn set_neighbour(&self, hop: NextHop, state: NeighbourState) {
        let now = self.stack.now();
        (self.stack.shards).for_each_ip(|ip| ip.set_neighbour(now, hop, state));
    }

    /// Reads the host's addresses and rules, and expires all routes.
    fn reload(&self, kernel: &mut Kernel, with_neighbours: bool) -> io::Result<()> {
        let (all, rules) = (kernel.tables.addresses()?, kernel.tables.policy_rules()?);
        let mut ignore_arp = Vec::from_iter(all.own.iter().map(|it| it.1));
        ignore_arp.sort_unstable();
        ignore_arp.dedup();
        ignore_arp.retain(|&interface| ignores_arp(interface));
        let by_transport = rules.by_transport || hashes_ports();
        kernel.host = Arc::new(HostAddresses { all, ignore_arp });
        self.stack.shards.for_each_ip(|ip| {
            ip.set_host_addresses(&kernel.host);
            ip.routes.expire_all(by_transport);
        });
        if with_neighbours {
            let permanent = neighbours::permanent(kernel.router.netlink())?;
            self.stack.shards.for_each_ip(|ip| ip.forget_neighbours());
            (permanent.into_iter()).for_each(|(hop, state)| self.set_neighbour(hop, state));
        }
        Ok(())
    }

    /// Asks the kernel, and gives its answer to all shards.
    fn ask(&self, kernel: &mut Kernel, query: RouteQuery) -> RouteAnswer {
        // IPv6's lookup does not check the source, and IPv4's accepts none that the host lacks.
        let lacks =
            |kernel: &Kernel| (query.source).is_some_and(|it| !kernel.host.all.contains(it));
        let answer = match kernel.router.route(&query) {
            Ok(route) if route.kind != RouteKind::Local && lacks(kernel) => Err(Errno::ENETUNREACH),
            answer => answer,
        };
        let now = self.stack.now();
        (self.stack.shards).for_each_ip(|ip| ip.set_route(now, query, answer));
        answer
    }

    /// Says why a peer that the kernel could reach gets no reply from the stack.
    fn warn_if_unusable(&self, kernel: &mut Kernel, query: RouteQuery, answer: RouteAnswer) {
        let Some(route) = answer.ok().filter(|it| it.kind != RouteKind::Local) else {
            return;
        };
        if self.stack.shards.ip().can_follow(&route)
            || (kernel.last_warning).is_some_and(|at| at.elapsed() < WARNING_INTERVAL)
        {
            return;
        }
        kernel.last_warning = Some(Instant::now());
        let (peer, device) = (query.destination, if_indextoname(route.device));
        let cause = match route.kind {
            RouteKind::Encapsulated => "it adds a header, such as MPLS".into(),
            _ => format!("it leaves by {:?}", device.unwrap_or_default()),
        };
        tracing::warn!(
            "usnet cannot follow the route to {peer}: {cause}; change that route, or run this \
             service with USNET_SOCKETS=host"
        );
    }

    /// The kernel's route. As for a kernel socket, it is looked up again once the source is known,
    /// since a policy rule may select by that.
    fn resolve(&self, query: RouteQuery) -> RouteAnswer {
        let (now, shards) = (self.stack.now(), &self.stack.shards);
        let look_up = |query: RouteQuery| {
            let (query, cached) = {
                let ip = shards.ip();
                if query.source.is_some_and(|source| ip.is_own(source)) {
                    return Err(Errno::ENETUNREACH);
                }
                // An error is asked about again, unless an interface's own route makes up for it.
                let cached = ip.routes.peek(Some(now), query);
                let is_usable = |&it: &RouteAnswer| it.is_ok() || ip.route(query, it).is_ok();
                (ip.routes.key(query), cached.filter(is_usable))
            };
            cached.unwrap_or_else(|| self.ask_for_program(query))
        };
        match look_up(query)? {
            route if query.source.is_some() || route.kind == RouteKind::Local => Ok(route),
            // A source address would choose the interface of a multicast or broadcast.
            route if query.destination.is_multicast() || route.kind == RouteKind::Broadcast => {
                Ok(route)
            }
            route => look_up(RouteQuery {
                source: Some(route.source),
                ..query
            }),
        }
    }

    fn ask_for_program(&self, query: RouteQuery) -> RouteAnswer {
        let mut answer = self.ask(&mut self.kernel.lock(), query);
        if answer.is_err() {
            // The program may know of a new address before the routing thread does.
            self.apply_changes();
            answer = self.ask(&mut self.kernel.lock(), query);
            self.wake();
        }
        answer
    }

    /// The kernel's route after all the changes that it has announced. The event loops never call this.
    pub(super) fn ask_kernel(&self, query: RouteQuery) -> RouteAnswer {
        if self.apply_changes() {
            self.wake();
        }
        self.resolve(query)
    }

    /// The stack's routing decision, from the cache where it can.
    pub(super) fn decide(&self, query: RouteQuery) -> Result<RouteDecision, Errno> {
        let kernel = self.resolve(query);
        self.stack.shards.ip().route(query, kernel)
    }
}

/// Whether the kernel chooses among equal-cost paths by more than the addresses.
fn hashes_ports() -> bool {
    let policy = |version| sysctl(&format!("{version}/fib_multipath_hash_policy"));
    ["ipv4", "ipv6"]
        .map(policy)
        .iter()
        .any(|it| matches!(it, Some([1..=u8::MAX])))
}

/// Whether the kernel would answer ARP on this interface only for the addresses that are on it.
fn ignores_arp(interface: u32) -> bool {
    let name = if_indextoname(interface).unwrap_or_default();
    let setting = |name: &str| sysctl(&format!("ipv4/conf/{name}/arp_ignore"));
    let settings = [setting("all"), setting(&name.to_string_lossy())];
    matches!(settings.into_iter().max(), Some(Some([1 | 2_u8])))
}
