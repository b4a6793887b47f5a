//! Joins the process's one stack to the outside: usnetd, the kernel's tables, a clock and a thread.

mod attachment;
mod background;
mod dial;
mod listen;

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock};

use nix::sys::signal::{SigSet, SigmaskHow};
use parking_lot::Mutex;
use usnet_devices::control::{Claim, Protocol, Remote};
use usnet_devices::os::network::{Changes, Tables};
use usnet_devices::os::{Alarm, Context, Poller};

use crate::stack::{Instant, Listener, Path, Stack};
use attachment::Attachment;
use background::{Background, Receivers};
pub(crate) use listen::{Accepted, Listening};

/// What the background thread's poller reports.
struct Token;

impl Token {
    const FRAMES: u64 = 0;
    const ALARM: u64 = 1;
    const HANGUP: u64 = 2;
    const TABLES: u64 = 3;
    /// A listener's twin is this plus its descriptor.
    const FIRST_TWIN: u64 = 4;
}

/// Locks are taken in the order `ports`, `attachment`, and then any other.
pub(crate) struct Driver {
    pub(crate) stack: Stack,
    epoch: std::time::Instant,
    poller: Poller,
    alarm: Arc<Alarm>,
    ports: Mutex<dial::Ports>,
    attachment: Mutex<Attachment>,
    /// On their way to the background thread, to replace those that it has.
    new_receivers: Mutex<Option<Receivers>>,
    twins: Mutex<HashMap<u64, Arc<Listener>>>,
    tables: Mutex<Tables>,
}

impl Driver {
    /// The process's driver, which the first call starts.
    pub(crate) fn get() -> io::Result<&'static Self> {
        static DRIVER: OnceLock<Arc<Driver>> = OnceLock::new();
        static STARTING: Mutex<()> = Mutex::new(());
        if let Some(driver) = DRIVER.get() {
            return Ok(driver);
        }
        let _turn = STARTING.lock();
        if let Some(driver) = DRIVER.get() {
            return Ok(driver);
        }
        let driver = Self::start().context("starting usnet_sockets")?;
        Ok(DRIVER.get_or_init(|| driver))
    }

    fn start() -> io::Result<Arc<Self>> {
        let poller = Poller::new()?;
        let alarm = Arc::new(Alarm::new(&poller, Token::ALARM)?);
        let changes = Changes::subscribe()?;
        let driver = Arc::new(Self {
            stack: Stack::new(Arc::clone(&alarm).into()),
            epoch: std::time::Instant::now(),
            poller,
            alarm,
            ports: Mutex::default(),
            attachment: Mutex::default(),
            new_receivers: Mutex::default(),
            twins: Mutex::default(),
            tables: Mutex::new(Tables::open()?),
        });
        driver.read_tables()?;

        // The thread inherits this mask, so the program's signals never go to it.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let shared = Arc::clone(&driver);
        let spawned = std::thread::Builder::new()
            .name("usnet".into())
            .spawn(move || {
                let Err(error) = Background::new(&shared, changes).run();
                tracing::error!("the background thread has stopped: {error}");
                shared.attachment.lock().fail_listeners(&error);
                shared
                    .stack
                    .fail_connections(shared.now(), nix::errno::Errno::ENETDOWN);
            });
        mask.thread_set_mask()?;
        spawned.map(|_| driver)
    }

    pub(crate) fn now(&self) -> Instant {
        Instant::from_micros(self.epoch.elapsed().as_micros() as i64)
    }

    fn read_tables(&self) -> io::Result<()> {
        let mut tables = self.tables.lock();
        self.stack
            .set_tables(&tables.routes()?, &tables.static_neighbours()?);
        Ok(())
    }

    /// Makes one attempt to attach, unless the attachment is whole.
    fn ensure_attached(&self, attachment: &mut Attachment) -> io::Result<()> {
        if attachment.is_whole() {
            return Ok(());
        }
        attachment.endpoints.clear();
        let (mut links, mut receivers) = (Vec::new(), Vec::new());
        let attached = attachment.attach().and_then(|channels| {
            for ((interface, client), channel) in attachment.endpoints.iter().zip(channels) {
                self.poller.watch_hangup(client.as_fd(), Token::HANGUP)?;
                tracing::info!("attached to usnetd on {}", interface.name);
                links.extend(
                    channel
                        .transmit
                        .into_iter()
                        .map(|queue| (interface.clone(), queue)),
                );
                receivers.extend(
                    channel
                        .receive
                        .into_iter()
                        .map(|queue| (interface.index, queue)),
                );
            }
            Ok(())
        });
        self.stack.set_links(links);
        *self.new_receivers.lock() = Some(receivers);
        self.alarm.ring();
        attached
    }
}

fn wide(addresses: &[IpAddr], port: u16) -> Vec<Claim> {
    addresses
        .iter()
        .map(|&address| Claim {
            protocol: Protocol::Tcp,
            port,
            address,
            remote: None,
        })
        .collect()
}

fn narrowed(Path { tuple, .. }: &Path) -> Claim {
    let remote = Some(Remote {
        address: tuple.remote,
        port: tuple.remote_port,
    });
    Claim {
        protocol: Protocol::Tcp,
        port: tuple.local_port,
        address: tuple.local,
        remote,
    }
}
