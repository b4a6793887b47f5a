//! Runs `usnet_stack` in a process: connects it to usnetd or to devices, to the kernel's tables and
//! sockets, to a clock and to threads.
//!
//! Outside `stack/`, locks are taken in the order event loop, port pool, daemon session, and then
//! any other.

mod addresses;
mod budget;
mod daemon;
mod devices;
mod event_loop;
mod exit;
mod links;
mod loop_handle;
mod port_pool;
mod process;
mod route_cache;
mod shadow;
mod sockets;
mod stack;
mod start;
mod watch;

use std::io::{self, ErrorKind};
use std::panic::RefUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, Instant};

use usnet_devices::host::Monitor;
use usnet_devices::queue::Queues;
use usnet_stack::options::Limits;
use usnet_sys::Context;

use crate::config::Config;
use crate::socket::{Drive, no_copy};
use budget::DefaultBudget;
use daemon::{RECONNECT_FAST, RECONNECT_TIMEOUT, Session};
use event_loop::{EventLoop, EventLoops, KernelEvents};
use exit::Shutdown;
use links::Links;
use loop_handle::LoopHandles;
use port_pool::PortPool;
use process::ensure_usable;
use route_cache::RouteCache;
use shadow::ShadowSockets;
use stack::SharedStack;
pub(crate) use start::{process_wide, start_custom};

/// How long a `bind` or `connect` waits for the first DHCP lease.
const LEASE_TIMEOUT: Duration = Duration::from_secs(30);

/// The parts of one running stack. Each socket holds it, and the background threads do not, so the
/// stack stops when the last socket or handle is dropped.
struct Runtime {
    stack: Arc<SharedStack>,
    loops: Arc<EventLoops>,
    shutdown: Arc<Shutdown>,
    routes: Arc<RouteCache>,
    shadows: Arc<ShadowSockets>,
    ports: PortPool,
    session: Arc<Session>,
    links: Arc<Links>,
    /// `None` if the user has set a budget.
    default_budget: Option<DefaultBudget>,
    /// Where the configuration came from, for error messages.
    origin: &'static str,
}

// A panic in a connection resets that connection, and the program's panics never enter the stack.
impl RefUnwindSafe for Runtime {}

impl Runtime {
    /// `queues` belong to the devices that the program has made itself, in their order.
    fn start(config: Config, queues: Vec<Queues>) -> io::Result<Arc<Self>> {
        config.check_shards()?;
        let handles = LoopHandles::new(config.shards)?;
        // Before the tables are read, so that no change is missed.
        let changes = Monitor::subscribe()?;
        let limits = Limits {
            has_lazy_timers: !config.thread,
            ..config.limits
        };
        let stack = Arc::new(SharedStack::new(handles.wakers(), limits));
        let routes = Arc::new(RouteCache::new(Arc::clone(&stack))?);
        let shadows = Arc::new(ShadowSockets::new(handles.clone()));
        let links = Arc::new(Links::new(Arc::clone(&stack), handles.clone()));
        let session = Arc::new(Session::new(&config, &stack, &handles, &routes, &links));

        let (mut receivers, mut queues) = (Vec::new(), queues.into_iter());
        for (position, device) in config.devices.iter().enumerate() {
            let link = devices::open(position, device, &mut queues).context(config.origin)?;
            receivers.extend(link.into_iter().flat_map(|link| links.add(link)));
        }
        routes.reload()?;

        let new_loop = |shard| EventLoop::new(shard, &stack, &handles, &session, &config);
        let mut loops: Vec<_> = (0..config.shards)
            .map(new_loop)
            .collect::<io::Result<_>>()?;
        let kernel = KernelEvents::new(changes, Arc::clone(&routes), Arc::clone(&shadows));
        loops[0].add_sources(receivers, kernel)?;
        let loops = Arc::new(EventLoops::new(loops, handles, &session, &config));
        let runtime = Arc::new(Self {
            shutdown: Shutdown::register(&stack, &loops, config.linger)?,
            stack,
            loops,
            routes,
            shadows,
            ports: PortPool::default(),
            session,
            links,
            default_budget: (!config.is_memory_set).then(|| DefaultBudget::new(config.shards)),
            origin: config.origin,
        });
        runtime.refresh_budget();
        match config.thread {
            true => runtime.loops.spawn()?,
            false => tracing::info!(
                "there is no background thread: the stack runs only within socket calls"
            ),
        }
        Ok(runtime)
    }

    /// Begins each socket call. Without a background thread, it runs the event loop once.
    #[inline]
    fn enter(&self) -> io::Result<()> {
        ensure_usable()?;
        no_copy::ensure_not_reentered()?;
        if self.stack.memory.take_budget_check() {
            self.refresh_budget();
        }
        self.loops.run_once();
        Ok(())
    }

    #[cold]
    fn refresh_budget(&self) {
        if let Some(budget) = &self.default_budget {
            self.stack.memory.set_budget(budget.read());
        }
    }

    /// Precedes a `bind`: a shadow socket must not listen without a daemon to shield it. Waits for
    /// a daemon that is restarting.
    fn wait_until_attached(&self) -> io::Result<()> {
        let start = Instant::now();
        loop {
            self.session.check_failure()?;
            match self.session.ensure_attached() {
                Err(error)
                    if error.kind() == ErrorKind::NotConnected
                        && start.elapsed() < RECONNECT_TIMEOUT =>
                {
                    self.loops.sleep(RECONNECT_FAST)
                }
                outcome => return outcome.and_then(|()| self.wait_for_lease()),
            }
        }
    }

    /// Precedes a `connect`, which needs only the links: if the daemon is restarting, the SYN is
    /// retransmitted.
    fn wait_for_links(&self) -> io::Result<()> {
        match self.session.has_links() {
            true => (self.session.check_failure()).and_then(|()| self.wait_for_lease()),
            false => self.wait_until_attached(),
        }
    }

    fn wait_for_lease(&self) -> io::Result<()> {
        let start = Instant::now();
        while self.stack.shards.ip().awaits_lease() {
            if start.elapsed() > LEASE_TIMEOUT {
                let message = format!("{}: no DHCP lease in {LEASE_TIMEOUT:?}", self.origin);
                return Err(io::Error::new(ErrorKind::TimedOut, message));
            }
            self.loops.sleep(Duration::from_millis(1));
        }
        Ok(())
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        match ensure_usable() {
            Ok(()) => self.loops.stop(|| self.shutdown.close_sockets()),
            // In a forked child the devices belong to the parent. This keeps them all open.
            Err(_) => std::mem::forget(Arc::clone(&self.loops)),
        }
    }
}
