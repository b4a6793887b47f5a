//! Starts the process-wide stack, or one that the program has built.

use std::io;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use usnet_devices::queue::Queues;

use super::Runtime;
use super::process::ensure_usable;
use crate::config::{Config, VARIABLE};
use crate::socket::UserStack;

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

/// Starts a stack and waits until it is attached. `queues` belong to the program's own devices.
pub(crate) fn start_custom(
    config: Config,
    queues: Vec<Queues>,
) -> io::Result<Option<Arc<dyn UserStack>>> {
    ensure_usable()?;
    let started = start(config, queues)?;
    started.iter().try_for_each(|it| it.wait_until_attached())?;
    Ok(started.map(|runtime| runtime as _))
}

fn start(config: Config, queues: Vec<Queues>) -> io::Result<Option<Arc<Runtime>>> {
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
    Runtime::start(config, queues).map(Some)
}
