//! A stack for as long as anything uses it, and the one that the process has.

use std::io;
use std::net::SocketAddr;
use std::ops::Deref;
use std::panic::RefUnwindSafe;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use usnet_devices::queue::Queues;

use super::ways::scope_of;
use super::{Driver, datagrams, dial, ensure_usable, listen, loopback};
use crate::config::{Config, VARIABLE};
use crate::options::Options;
use crate::socket::{Bound, ConnectOutcome, Datagrams, Drive, Listener, UserStack};

/// Each socket holds it. The background thread holds only the driver, and so cannot keep it alive.
pub(super) struct Running(pub(super) Arc<Driver>);

// A panic in a connection ends that connection, and the program's own are kept out of the stack.
impl RefUnwindSafe for Running {}

/// The process's stack, which the first call starts. `None` if that is the kernel's.
pub(crate) fn process_wide() -> io::Result<Option<Arc<dyn UserStack>>> {
    static CHOSEN: OnceLock<Option<Arc<dyn UserStack>>> = OnceLock::new();
    static STARTING: Mutex<()> = Mutex::new(());
    if CHOSEN.get().is_none() {
        ensure_usable()?;
        let _turn = STARTING.lock();
        if CHOSEN.get().is_none() {
            let started = start(Config::from_environment()?, Vec::new())?;
            CHOSEN.get_or_init(|| started.map(|running| running as _));
        }
    }
    Ok(CHOSEN.get().cloned().flatten())
}

/// A stack that is ready for sockets. `queues` are for the devices that the program has made.
pub(crate) fn start_custom(
    config: Config,
    queues: Vec<Queues>,
) -> io::Result<Option<Arc<dyn UserStack>>> {
    ensure_usable()?;
    let started = start(config, queues)?;
    started.iter().try_for_each(|running| running.get_ready())?;
    Ok(started.map(|running| running as _))
}

fn start(config: Config, queues: Vec<Queues>) -> io::Result<Option<Arc<Running>>> {
    if config.devices.is_empty() {
        let why = match (config.origin, cfg!(feature = "host")) {
            (VARIABLE, true) => {
                "the feature `host` makes that the default, and USNET_SOCKETS=usnetd undoes it"
            }
            (VARIABLE, false) => "USNET_SOCKETS=host asks for that",
            _ => "this stack was built on `host`",
        };
        tracing::warn!("the sockets are the kernel's, whose C parses every packet: {why}");
        return Ok(None);
    }
    Ok(Some(Arc::new(Running(Driver::start(config, queues)?))))
}

/// Binding an address that belongs to one link keeps the socket to that link.
fn scoped(mut bound: Bound) -> Bound {
    let device = &mut bound.options.marks.device;
    *device = scope_of(bound.address).or(*device);
    bound
}

impl Deref for Running {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        &self.0
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        match ensure_usable() {
            Ok(()) => self.0.stop(),
            // In a forked child, the devices are the parent's.
            Err(_) => std::mem::forget(Arc::clone(&self.0)),
        }
    }
}

impl UserStack for Running {
    fn shadow_address(&self, address: SocketAddr) -> io::Result<SocketAddr> {
        // First, so that without a daemon the kernel does not listen for even a moment.
        self.enter().and_then(|()| self.get_ready())?;
        Ok(match self.stack.is_own(address.ip().to_canonical()) {
            // The kernel cannot bind an address that is ours alone.
            true => loopback(address),
            false => address,
        })
    }

    fn listen(self: Arc<Self>, bound: Bound, backlog: usize) -> io::Result<Arc<dyn Listener>> {
        listen::listen(self, scoped(bound), backlog)
    }

    fn bind_udp(self: Arc<Self>, bound: Bound) -> io::Result<Arc<dyn Datagrams>> {
        datagrams::bind(self, scoped(bound))
    }

    fn connect(
        self: Arc<Self>,
        peer: SocketAddr,
        from: Option<(SocketAddr, &socket2::Socket)>,
        options: Options,
        timeout: Option<Duration>,
    ) -> io::Result<ConnectOutcome> {
        dial::dial(self, peer, from, options, timeout)
    }

    fn needs_driving(&self) -> Option<Arc<dyn Drive>> {
        self.0.needs_driving()
    }
}
