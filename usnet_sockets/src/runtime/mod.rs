//! Joins a stack to the outside: usnetd, the kernel's tables and sockets, a clock and a thread.

mod attachment;
mod budget;
mod datagrams;
mod devices;
mod dial;
mod endpoint;
mod exit;
mod listen;
mod pump;
mod running;
mod stream;
mod trickle;
mod turns;
mod twin;
mod upkeep;
mod ways;

use std::any::Any;
use std::collections::{BTreeSet, HashMap};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use usnet_control::{Claim, Protocol, Remote};
use usnet_devices::host::{Monitor, Tables};
use usnet_devices::queue::Queues;
use usnet_sys::{Context, Notifier, Poller};

use crate::config::Config;
use crate::stack::{Instant, Path, Stack};
use attachment::Attachment;
use budget::DefaultBudget;
use devices::Opened;
use exit::ensure_usable;
use pump::{Pump, Receivers};
pub(crate) use running::{process_wide, start_custom};

/// What the poller reports.
struct Token;

impl Token {
    const FRAMES: u64 = 0;
    const ALARM: u64 = 1;
    /// One of our connections to it has ended, or brings news.
    const DAEMON: u64 = 2;
    const TABLES: u64 = 3;
    /// A twin is this plus its descriptor.
    const FIRST_TWIN: u64 = 4;
}

/// What works one of the stack's shards.
struct Lane {
    poller: Poller,
    alarm: Arc<Notifier>,
    /// Until a thread takes it, or it fails.
    pump: Mutex<Option<Pump>>,
    /// On their way to the pump, each to replace those that it has for a link.
    new_receivers: Mutex<Vec<(u32, Receivers)>>,
    /// Set whenever the pump hears the alarm, which shows that it is not stuck.
    has_answered: AtomicBool,
}

impl Lane {
    fn new() -> io::Result<Self> {
        let poller = Poller::new()?;
        Ok(Self {
            alarm: Arc::new(Notifier::new(&poller, Token::ALARM)?),
            poller,
            pump: Mutex::default(),
            new_receivers: Mutex::default(),
            has_answered: AtomicBool::new(false),
        })
    }
}

/// Locks are taken in the order `pump`, `ports`, `attachment`, and then any other.
struct Driver {
    stack: Stack,
    epoch: std::time::Instant,
    /// What the errors about its devices name.
    origin: &'static str,
    /// How long an exit waits for written data.
    linger: Duration,
    /// `None` if the user has set a budget.
    default_budget: Option<DefaultBudget>,
    lanes: Vec<Lane>,
    threads: Mutex<Vec<JoinHandle<()>>>,
    processor: Option<usize>,
    /// Whether it is the callers who work the pump.
    is_undriven: AtomicBool,
    is_stopped: AtomicBool,
    failure: OnceLock<String>,
    ports: Mutex<dial::Ports>,
    /// The ports of the pool that a new daemon has not given back to us.
    refused_ports: Mutex<BTreeSet<u16>>,
    attachment: Mutex<Attachment>,
    /// Whether the stack knows its links: from the first attachment until it gives up on a daemon.
    has_links: AtomicBool,
    twins: Mutex<HashMap<u64, twin::Twin>>,
    parted: Mutex<Vec<twin::Parted>>,
    tables: Mutex<Tables>,
    courses: Mutex<ways::Courses>,
    /// Set when the pump is to see to the attachment, as when the daemon was found gone.
    needs_upkeep: AtomicBool,
    /// Whether usnetd has given us a link on which it has not yet seen our connections.
    has_new_link: AtomicBool,
    /// The kernel's indexes of the interfaces on which we shield twins ourselves.
    exposed: Mutex<BTreeSet<u32>>,
    /// What was made for the devices.
    made: Mutex<Vec<Box<dyn Any + Send>>>,
}

impl Driver {
    /// `queues` are for the devices that the program has made, in their order.
    fn start(config: Config, queues: Vec<Queues>) -> io::Result<Arc<Self>> {
        config.check_shards()?;
        let lanes = (0..config.shards).map(|_| Lane::new());
        let lanes = lanes.collect::<io::Result<Vec<_>>>()?;
        let wakers = lanes.iter().map(|lane| Arc::clone(&lane.alarm).into());
        let changes = Monitor::subscribe()?;
        let driver = Arc::new(Self {
            stack: Stack::new(
                wakers,
                crate::stack::Limits {
                    has_lazy_timers: !config.thread,
                    ..config.limits
                },
            ),
            epoch: std::time::Instant::now(),
            origin: config.origin,
            linger: config.linger,
            default_budget: (!config.is_memory_set).then(|| DefaultBudget::new(config.shards)),
            lanes,
            threads: Mutex::default(),
            processor: config.first_cpu,
            is_undriven: AtomicBool::new(!config.thread),
            is_stopped: AtomicBool::new(false),
            failure: OnceLock::new(),
            ports: Mutex::default(),
            refused_ports: Mutex::default(),
            attachment: Mutex::new(Attachment::new(config.clone())),
            has_links: AtomicBool::new(false),
            twins: Mutex::default(),
            parted: Mutex::default(),
            tables: Mutex::new(Tables::open()?),
            courses: Mutex::default(),
            needs_upkeep: AtomicBool::new(false),
            has_new_link: AtomicBool::new(false),
            exposed: Mutex::default(),
            made: Mutex::default(),
        });
        let (mut direct, mut queues) = (Vec::new(), queues.into_iter());
        for (place, device) in config.devices.iter().enumerate() {
            direct.extend(
                devices::open(place, device, &mut queues)
                    .context(config.origin)?
                    .into_iter()
                    .flat_map(|link| driver.add_link(link)),
            );
        }
        driver.read_tables()?;
        driver.refresh_budget();
        let mut changes = Some(changes);
        for (shard, lane) in driver.lanes.iter().enumerate() {
            let direct = std::mem::take(&mut direct);
            let pump = Pump::new(shard, &lane.poller, changes.take(), direct, &config)?;
            *lane.pump.lock() = Some(pump);
        }
        exit::register(&driver)?;
        match config.thread {
            true => driver.spawn()?,
            false => tracing::info!(
                "there is no background thread: the stack gets on only within its calls"
            ),
        }
        Ok(driver)
    }

    /// The lane that also hears from the daemon, the kernel's tables and the twins.
    fn first(&self) -> &Lane {
        &self.lanes[0]
    }

    #[cold]
    fn refresh_budget(&self) {
        if let Some(budget) = &self.default_budget {
            self.stack.set_memory_budget(budget.read());
        }
    }

    fn ring_all(&self) {
        self.lanes.iter().for_each(|lane| lane.alarm.notify());
    }

    /// Returns its receive queues, for the pumps.
    fn add_link(&self, link: Opened) -> Receivers {
        let Opened {
            interface,
            addressing,
            queues,
            parent,
            made,
        } = link;
        let index = interface.index;
        self.exposed.lock().extend(parent);
        self.made.lock().extend(made);
        (self.stack).connect_link(self.now(), interface, addressing, queues.transmit);
        queues
            .receive
            .into_iter()
            .map(|queue| (index, queue))
            .collect()
    }

    fn now(&self) -> Instant {
        Instant::from_micros(self.epoch.elapsed().as_micros() as i64)
    }

    fn read_tables(&self) -> io::Result<()> {
        let mut tables = self.tables.lock();
        self.stack.set_tables(
            tables.addresses()?,
            &tables.routes()?,
            &tables.static_neighbours()?,
        );
        self.courses.lock().clear();
        Ok(())
    }
}

fn wide(protocol: Protocol, addresses: &[IpAddr], port: u16) -> Vec<Claim> {
    addresses
        .iter()
        .map(|&address| Claim::port(protocol, address, port))
        .collect()
}

fn narrowed(Path { tuple, .. }: &Path) -> Claim {
    let remote = Some(Remote {
        address: tuple.remote.into(),
        port: Some(tuple.remote_port),
    });
    Claim {
        remote,
        ..Claim::port(Protocol(tuple.protocol), tuple.local, tuple.local_port)
    }
}

/// The same port on loopback, in the same form.
fn loopback(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(match (address.ip().to_canonical(), address.is_ipv4()) {
        (IpAddr::V4(_), true) => Ipv4Addr::LOCALHOST.into(),
        (IpAddr::V4(_), false) => Ipv4Addr::LOCALHOST.to_ipv6_mapped().into(),
        (IpAddr::V6(_), _) => Ipv6Addr::LOCALHOST.into(),
    });
    SocketAddr::new(address.ip(), address.port())
}

/// An address on `interface` as the program sees it. On an IPv6 socket, IPv4 appears mapped.
fn present(ipv6: bool, interface: u32, address: IpAddr, port: u16) -> SocketAddr {
    match address {
        IpAddr::V4(address) if ipv6 => (address.to_ipv6_mapped(), port).into(),
        IpAddr::V6(address) if ways::needs_scope(address) => {
            SocketAddrV6::new(address, port, 0, interface).into()
        }
        address => (address, port).into(),
    }
}
