//! Joins the process's one stack to the outside: usnetd, the kernel's tables, a clock and a thread.

mod attachment;
mod background;
mod devices;
mod dial;
mod endpoint;
mod exit;
mod listen;
mod park;

use std::any::Any;
use std::collections::{BTreeSet, HashMap};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use usnet_devices::control::{Claim, Protocol, Remote};
use usnet_devices::os::network::{Changes, Tables};
use usnet_devices::os::{Alarm, Context, Poller};

use crate::config::{Config, VARIABLE};
use crate::stack::{Instant, Listener, Path, Stack};
use attachment::{Attachment, Change};
use background::Receivers;
use devices::Opened;
pub(crate) use dial::Dialled;
pub(crate) use exit::ensure_usable;
pub(crate) use listen::{Accepted, Listening, kernel_listener};
pub(crate) use park::block_on;

/// How long a `bind` or `connect` waits for the first DHCP lease.
const LEASE_PATIENCE: Duration = Duration::from_secs(30);

static DRIVER: OnceLock<Arc<Driver>> = OnceLock::new();

/// What the background thread's poller reports.
struct Token;

impl Token {
    const FRAMES: u64 = 0;
    const ALARM: u64 = 1;
    /// One of our connections to it has ended, or brings news.
    const DAEMON: u64 = 2;
    const TABLES: u64 = 3;
    /// A listener's twin is this plus its descriptor.
    const FIRST_TWIN: u64 = 4;
}

/// Locks are taken in the order `ports`, `attachment`, and then any other.
pub(crate) struct Driver {
    pub(crate) stack: Stack,
    epoch: std::time::Instant,
    /// How long an exit waits for written data.
    linger: Duration,
    poller: Poller,
    alarm: Arc<Alarm>,
    ports: Mutex<dial::Ports>,
    attachment: Mutex<Attachment>,
    /// On their way to the background thread, each to replace those that it has for a link.
    new_receivers: Mutex<Vec<(u32, Receivers)>>,
    twins: Mutex<HashMap<u64, Arc<Listener>>>,
    tables: Mutex<Tables>,
    /// Set when the daemon or an endpoint was found gone, so that the background thread looks for it.
    lost_daemon: AtomicBool,
    /// The kernel's indexes of the interfaces on which we shield twins ourselves.
    exposed: Mutex<BTreeSet<u32>>,
    /// What was made for the devices.
    made: Mutex<Vec<Box<dyn Any + Send>>>,
}

impl Driver {
    /// The process's driver, which the first call starts.
    pub(crate) fn get() -> io::Result<&'static Self> {
        static STARTING: Mutex<()> = Mutex::new(());
        ensure_usable()?;
        if let Some(driver) = DRIVER.get() {
            return Ok(driver);
        }
        let _turn = STARTING.lock();
        if let Some(driver) = DRIVER.get() {
            return Ok(driver);
        }
        let driver = Self::start(Config::from_environment()?)?;
        Ok(DRIVER.get_or_init(|| driver))
    }

    fn start(config: Config) -> io::Result<Arc<Self>> {
        let poller = Poller::new()?;
        let alarm = Arc::new(Alarm::new(&poller, Token::ALARM)?);
        let changes = Changes::subscribe()?;
        let driver = Arc::new(Self {
            stack: Stack::new(Arc::clone(&alarm).into(), config.limits),
            epoch: std::time::Instant::now(),
            linger: config.linger,
            poller,
            alarm,
            ports: Mutex::default(),
            attachment: Mutex::new(Attachment::new(config.devices.clone())),
            new_receivers: Mutex::default(),
            twins: Mutex::default(),
            tables: Mutex::new(Tables::open()?),
            lost_daemon: AtomicBool::new(false),
            exposed: Mutex::default(),
            made: Mutex::default(),
        });
        let mut direct = Vec::new();
        for (place, device) in config.devices.iter().enumerate() {
            direct.extend(
                devices::open(place, device)
                    .context(VARIABLE)?
                    .into_iter()
                    .flat_map(|link| driver.add_link(link)),
            );
        }
        driver.read_tables()?;
        exit::install()?;
        background::spawn(Arc::clone(&driver), changes, direct, &config)?;
        Ok(driver)
    }

    /// Returns its receive queues, for the background thread.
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
        if let Some(queue) = queues.transmit.into_iter().next() {
            self.stack
                .connect_link(self.now(), interface, addressing, queue);
        }
        queues
            .receive
            .into_iter()
            .map(|queue| (index, queue))
            .collect()
    }

    /// Attaches if need be, and waits for DHCP. Returns the addresses that are not the host's.
    fn get_ready(&self) -> io::Result<Vec<IpAddr>> {
        self.ensure_attached(&mut self.attachment.lock())?;
        let start = std::time::Instant::now();
        loop {
            match self.stack.own_addresses() {
                Some(addresses) => return Ok(addresses),
                None if start.elapsed() < LEASE_PATIENCE => {
                    std::thread::sleep(Duration::from_millis(10))
                }
                None => {
                    return Err(io::Error::new(
                        io::ErrorKind::TimedOut,
                        format!("{VARIABLE}: no DHCP lease in {LEASE_PATIENCE:?}"),
                    ));
                }
            }
        }
    }

    pub(crate) fn now(&self) -> Instant {
        Instant::from_micros(self.epoch.elapsed().as_micros() as i64)
    }

    fn read_tables(&self) -> io::Result<()> {
        let mut tables = self.tables.lock();
        self.stack.set_tables(
            tables.addresses()?.own,
            &tables.routes()?,
            &tables.static_neighbours()?,
        );
        Ok(())
    }

    /// Brings the attachment up to date, with one attempt to attach if there is no daemon.
    fn ensure_attached(&self, attachment: &mut Attachment) -> io::Result<()> {
        let (had_daemon, mut changes) = (attachment.watcher.is_some(), Vec::new());
        let was_whole = attachment.retry_at.is_none();
        let outcome = attachment.refresh(&self.poller, &mut changes);
        // Closing the connections also withdraws the poller's word of their end.
        let lost = (had_daemon && outcome.is_err()) || (was_whole && attachment.retry_at.is_some());
        self.lost_daemon.fetch_or(lost, Ordering::SeqCst);
        if lost || !changes.is_empty() {
            changes.into_iter().for_each(|change| self.apply(change));
            self.alarm.ring();
        }
        outcome
    }

    fn apply(&self, change: Change) {
        let receivers = match change {
            Change::Altered(interface) => return self.stack.alter_link(interface),
            Change::Gone(link) => return self.stack.remove_link(link),
            Change::Cut(link) => {
                self.stack.disconnect_link(link);
                (link, Vec::new())
            }
            Change::Added(link) => {
                tracing::info!("attached to usnetd on {}", link.interface.name);
                (link.interface.index, self.add_link(link))
            }
        };
        self.new_receivers.lock().push(receivers);
    }
}

fn wide(addresses: &[IpAddr], port: u16) -> Vec<Claim> {
    addresses
        .iter()
        .map(|&address| Claim::port(Protocol::TCP, address, port))
        .collect()
}

fn narrowed(Path { tuple, .. }: &Path) -> Claim {
    let remote = Some(Remote {
        address: tuple.remote.into(),
        port: Some(tuple.remote_port),
    });
    Claim {
        remote,
        ..Claim::port(Protocol::TCP, tuple.local, tuple.local_port)
    }
}

fn loopback(like: IpAddr) -> IpAddr {
    if like.is_ipv4() {
        Ipv4Addr::LOCALHOST.into()
    } else {
        Ipv6Addr::LOCALHOST.into()
    }
}
