//! The supervisor's `main`: chooses the mode and the configuration, runs the daemon, and exits.

use std::io;
use std::os::fd::AsFd;
use std::process::ExitCode;

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::SignalFd;
use sd_notify::NotifyState;
use usnet_devices::takeover::{Guarded, guarded_interfaces};
use usnet_sys::{Context, Poller};

use super::daemon::{Daemon, notify_systemd};
use super::event_loop::EventLoop;
use super::nics::Shutdown;
use super::relays::Relays;
use super::settings::{ActiveSettings, OnError, StateFile};
use super::{modes, sockets};
use crate::config::{Config, ConfigFile, Flags};
use crate::host::{child, privileges};

/// The daemon has failed with NICs shut or shielded, and should be started again.
const EX_TEMPFAIL: u8 = 75;

/// The error that ends a process.
pub struct Failure {
    /// For the operator.
    pub error: io::Error,
    /// For the service manager.
    pub status: ExitCode,
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        let status = ExitCode::FAILURE;
        Self { error, status }
    }
}

/// Runs the daemon until a signal stops it, or else `--check`, `--shield` or `--release`.
pub fn run(flags: &Flags) -> Result<(), Failure> {
    let file = flags.config.as_deref().map(ConfigFile::read).transpose();
    let config = file.and_then(Config::load);
    if flags.check {
        let resolved = config?.reject_bare_ports()?.resolve()?;
        return Ok(modes::check(&resolved.config)?);
    }
    // From here on a signal stays pending until the event loop can clean up.
    let signals = child::supervisor_signals();
    signals.thread_block().map_err(io::Error::from)?;
    if flags.shield {
        return Ok(modes::shield(&config?.tolerate_bare_ports()?)?);
    }
    let control = (config.as_ref()).map_or(&flags.settings.control_socket, |it| &it.control_socket);
    let state_file = StateFile::beside(control);
    if flags.release {
        // A bad configuration file must not keep the operator from getting the NICs back.
        let config = config.or_else(|error| {
            tracing::warn!("{error}; going on without the file");
            Config::load(None)
        });
        return Ok(modes::release(&config?.forwarder.interfaces, &state_file)?);
    }
    run_daemon(flags, config, state_file.clone()).or_else(|error| fail(error, &state_file))
}

fn run_daemon(flags: &Flags, config: io::Result<Config>, state_file: StateFile) -> io::Result<()> {
    let state = state_file.read();
    // If the last daemon has left its NICs guarded, a mistake in the configuration file would keep
    // the host unreachable. The file's last working version is then used instead.
    let validate = |config: io::Result<Config>| config?.tolerate_bare_ports()?.resolve();
    let mut previous = (state.document.clone())
        .filter(|document| state.closed && flags.config.as_ref() == Some(&document.path))
        .and_then(|document| validate(Config::load(Some(document))).ok());
    let mut fall_back = |error: io::Error| match previous.take() {
        Some(resolved) => {
            tracing::error!("{error}; the earlier settings stay in force");
            Ok(resolved)
        }
        None => Err(error),
    };
    let (resolved, on_error) = match validate(config) {
        Ok(resolved) => (resolved, OnError::Abort),
        Err(error) => (fall_back(error)?, OnError::Continue),
    };
    privileges::require()?;
    // The forwarder inherits this limit, and needs fds for each client.
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit)?;
    let control = format!("socket {}", resolved.config.control_socket.display());
    sockets::check_unused(&resolved.config.control_socket).context(&control)?;

    let poller = Poller::new()?;
    let mut daemon = Daemon {
        relays: Relays::find(&resolved.config.control_socket, &poller)?,
        settings: ActiveSettings {
            resolved,
            state_file,
            state,
        },
        forwarder: Default::default(),
        recorder: None,
        sockets: Default::default(),
        poller,
    };
    let mut event_loop = EventLoop::new(&daemon.poller)?;
    let started = daemon.apply_settings(on_error).or_else(|error| {
        daemon.settings.resolved = fall_back(error)?;
        daemon.apply_settings(OnError::Continue)
    });
    if let Err(error) = started {
        daemon.shut_down(Shutdown::FailedStart);
        return Err(error);
    }
    daemon.commit_settings();
    tracing::info!("forwarding; the control {control} is open");
    notify_systemd(NotifyState::Ready);
    let shutdown = event_loop.run(&mut daemon);
    notify_systemd(NotifyState::Stopping);
    daemon.shut_down(*shutdown.as_ref().unwrap_or(&Shutdown::Restart));
    shutdown.map(drop)
}

/// Adds to the daemon's `error` which NICs stay shut or shielded. If systemd is stopping the
/// service, it releases those NICs instead, and succeeds.
fn fail(error: io::Error, state_file: &StateFile) -> Result<(), Failure> {
    let describe = |nic: &Guarded| format!("{} stays {}", nic.name, nic.state);
    let guarded = match guarded_interfaces() {
        Ok(nics) if nics.is_empty() => return Err(error.into()),
        Ok(nics) if is_stopped_by_systemd().unwrap_or(false) => {
            tracing::error!("{error}");
            let names = Vec::from_iter(nics.into_iter().map(|nic| nic.name));
            return Ok(modes::release(&names, state_file)?);
        }
        Ok(nics) => Vec::from_iter(nics.iter().map(describe)).join(", "),
        Err(_) => "an interface may stay shut".into(),
    };
    let advice = "until the next start, or `usnetd --release`";
    Err(Failure {
        error: io::Error::other(format!("{error}; {guarded} {advice}")),
        status: EX_TEMPFAIL.into(),
    })
}

/// Waits a second for SIGTERM. While systemd keeps restarting a daemon that fails at once,
/// `systemctl stop` would otherwise find no process to signal, and the NICs would stay guarded.
fn is_stopped_by_systemd() -> io::Result<bool> {
    if std::env::var_os("NOTIFY_SOCKET").is_none() {
        return Ok(false);
    }
    let sigterm = SignalFd::new(&SigSet::from(Signal::SIGTERM))?;
    let readable = PollFd::new(sigterm.as_fd(), PollFlags::POLLIN);
    Ok(poll(&mut [readable], 1000_u16)? == 1)
}
