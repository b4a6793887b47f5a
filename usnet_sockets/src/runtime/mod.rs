//! Runs `usnet_stack` in a process: connects it to usnetd or to devices, to the kernel's tables and
//! sockets, to a clock and to threads.
//!
//! Outside `stack/`, locks are taken in the order event loop, UDP ports, daemon session, and then any
//! other.

mod addresses;
mod answer;
mod budget;
mod daemon;
mod devices;
mod event_loop;
mod exit;
mod host_settings;
mod inspection;
mod interfaces;
mod loop_handle;
mod port;
mod process;
mod routing;
mod shadow;
mod sockets;
mod source_ports;
mod stack;
mod udp_ports;
mod watch;

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::panic::RefUnwindSafe;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use usnet_devices::queue::Queues;
use usnet_sys::Context;

use crate::config::{Config, VARIABLE};
use crate::socket::{Drive, Pending, UserStack, no_copy, pending};
use budget::DefaultBudget;
use daemon::Session;
use event_loop::EventLoops;
use host_settings::HostSettings;
use interfaces::Interfaces;
use loop_handle::LoopHandle;
use process::ensure_usable;
use routing::Routing;
use shadow::ShadowSockets;
use stack::SharedStack;
use udp_ports::UdpPorts;

/// How long a `bind` or `connect` waits for the first DHCP lease.
const LEASE_TIMEOUT: Duration = Duration::from_secs(30);

/// The process-wide stack, which the first call starts. `None` if the kernel's stack is to be used.
pub(crate) fn process_wide() -> io::Result<Option<Arc<dyn UserStack>>> {
    static STARTED: OnceLock<Option<Arc<dyn UserStack>>> = OnceLock::new();
    static STARTING: Mutex<()> = Mutex::new(());
    if STARTED.get().is_none() {
        ensure_usable()?;
        let _guard = STARTING.lock();
        if STARTED.get().is_none() {
            let started = start(Config::from_environment()?, Vec::new())?;
            STARTED.get_or_init(|| started.map(|runtime| runtime as _));
        }
    }
    Ok(STARTED.get().cloned().flatten())
}

/// Starts a stack and waits until it is attached. `queues` are as for [`Runtime::start`].
pub(crate) fn start_custom(
    config: Config,
    queues: Vec<Queues>,
) -> io::Result<Option<Arc<dyn UserStack>>> {
    ensure_usable()?;
    let started = start(config, queues)?;
    if let Some(runtime) = &started {
        pending::wait(runtime.attach()?, false)?;
        runtime.wait_for_lease()?;
    }
    Ok(started.map(|runtime| runtime as _))
}

fn start(config: Config, queues: Vec<Queues>) -> io::Result<Option<Arc<Runtime>>> {
    if config.devices.is_empty() {
        let why = match (config.origin, cfg!(feature = "host")) {
            (VARIABLE, true) => {
                "the feature `host` makes that the default; set USNET_SOCKETS=usnetd to override it"
            }
            (VARIABLE, false) => "USNET_SOCKETS=host is set",
            _ => "this stack was built on `host`",
        };
        tracing::warn!("using kernel sockets, not the memory-safe stack: {why}");
        return Ok(None);
    }
    Runtime::start(config, queues).map(Some)
}

/// The parts of one running stack. Each socket holds it, and the background threads do not, so the
/// stack stops when the last socket or handle is dropped.
struct Runtime {
    stack: Arc<SharedStack>,
    loops: Arc<EventLoops>,
    routes: Arc<Routing>,
    host_settings: HostSettings,
    shadows: Arc<ShadowSockets>,
    udp_ports: Arc<UdpPorts>,
    session: Arc<Session>,
    /// `None` if the user has set a budget.
    default_budget: Option<DefaultBudget>,
    /// Where the configuration came from, for error messages.
    origin: &'static str,
}

// A panic in a connection resets that connection, and the program's panics never enter the stack.
impl RefUnwindSafe for Runtime {}

impl Runtime {
    /// `queues` has an entry for each device from `StackBuilder::queues`, in order.
    fn start(config: Config, queues: Vec<Queues>) -> io::Result<Arc<Self>> {
        config.check_shards()?;
        let handles = (0..config.shards).map(|_| LoopHandle::new());
        let handles = handles.collect::<io::Result<Vec<_>>>()?;
        let mut limits = config.limits;
        limits.has_lazy_timers = !config.thread;
        let host_settings = HostSettings::new(&config);
        host_settings.raise(&mut limits);
        let wakers = handles.iter().map(|it| Arc::clone(&it.notifier).into());
        let wakeup = routing::Wakeup::new()?;
        let router = Arc::clone(&wakeup.notifier).into();
        let stack = Arc::new(SharedStack::new(wakers, &router, limits));
        let routes = Arc::new(Routing::new(Arc::clone(&stack), wakeup)?);
        let shadows = Arc::new(ShadowSockets::new(Arc::clone(&handles[0])));

        let ifaces = Interfaces::new(&config, Arc::clone(&stack), handles);
        let (mut receivers, mut queues) = (Vec::new(), queues.into_iter());
        for (position, device) in config.devices.iter().enumerate() {
            let iface = devices::open(position, device, &mut queues).context(config.origin)?;
            receivers.extend(iface.into_iter().flat_map(|iface| ifaces.add(iface)));
        }

        let session = Arc::new(Session::new(&config, ifaces));
        let udp_ports = Arc::new(UdpPorts::new(Arc::clone(&session)));
        let loops = Arc::new(EventLoops::new(
            &config,
            (&session, &routes),
            (&shadows, &udp_ports),
            receivers,
        )?);
        exit::register(&loops)?;
        let runtime = Arc::new(Self {
            stack,
            loops,
            routes,
            host_settings,
            shadows,
            udp_ports,
            session,
            default_budget: (!config.is_memory_set).then(|| DefaultBudget::new(config.shards)),
            origin: config.origin,
        });
        runtime.refresh_budget();
        if config.thread {
            runtime.loops.spawn()?;
        } else {
            tracing::info!(
                "there is no background thread: the stack runs only within socket calls"
            );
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

    /// The address for a shadow socket: `address`, or loopback if only our stack has `address`.
    fn in_kernel(&self, address: SocketAddr) -> SocketAddr {
        match self.session.ifaces.is_own(address.ip()) {
            true => addresses::on_loopback(address),
            false => address,
        }
    }

    #[cold]
    fn refresh_budget(&self) {
        if let Some(budget) = &self.default_budget {
            self.stack.memory.set_budget(budget.read());
        }
    }

    /// Starts to attach to usnetd, unless that is done.
    fn attach(&self) -> io::Result<Pending> {
        Ok(self
            .session
            .attach()?
            .and_then(|ticket| answer::pending(&self.loops, &ticket)))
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
            Ok(()) => self.loops.stop(|| exit::close_sockets(&self.loops)),
            // In a forked child the devices belong to the parent. This keeps them all open.
            Err(_) => std::mem::forget(Arc::clone(&self.loops)),
        }
    }
}
