//! The supervisor's `main`: chooses the mode and the configuration, and starts the daemon.

use std::io;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use sd_notify::NotifyState;
use usnet_sys::{Context, Poller};

use super::daemon::Daemon;
use super::event_loop::EventLoop;
use super::exit::{self, Failure};
use super::nics::Shutdown;
use super::settings::{OnError, Settings, State, StateFile};
use super::{modes, sockets, systemd};
use crate::config::{Config, ConfigFile, Flags, ResolvedConfig};
use crate::host::{child, privileges};

/// Runs the daemon until a signal stops it, or else `--check`, `--shield` or `--release`.
pub fn run(flags: &Flags) -> Result<(), Failure> {
    let config = ConfigFile::named_by(flags).and_then(Config::load);
    if flags.check {
        return Ok(modes::check(config?.reject_bare_ports()?.resolve()?)?);
    }
    // From here on a signal stays pending until the event loop can clean up.
    let signals = child::supervisor_signals();
    signals.thread_block().map_err(io::Error::from)?;
    if flags.shield {
        return Ok(modes::shield(&config?.tolerate_bare_ports()?)?);
    }
    let control = (config.as_ref()).map_or(flags.control_socket(), |it| &it.control_socket);
    let state_file = StateFile::beside(control);
    if flags.release {
        // A bad configuration file must not keep the operator from getting the NICs back.
        let config = config.or_else(|error| {
            tracing::warn!("{error}; going on without the file");
            Config::load(None)
        });
        return Ok(modes::release(&config?.forwarder.interfaces, &state_file)?);
    }
    // Refusing to start over a bad state file could leave the host unreachable.
    let state = state_file.read().unwrap_or_else(|error| {
        tracing::warn!("{error}; what usnetctl had allowed is lost");
        State::empty()
    });
    // So could a mistake in the configuration file, if the last daemon has left its NICs guarded.
    // The file's last working version is then used instead.
    let validate = |config: io::Result<Config>| config?.tolerate_bare_ports()?.resolve();
    let previous = (state.document.clone())
        .filter(|document| state.closed && document.is_named_by(flags))
        .and_then(|document| validate(Config::load(Some(document))).ok());
    run_daemon(validate(config), previous, state_file.clone(), state)
        .or_else(|error| exit::fail(error, &state_file))
}

fn run_daemon(
    resolved: io::Result<ResolvedConfig>,
    mut previous: Option<ResolvedConfig>,
    state_file: StateFile,
    state: State,
) -> io::Result<()> {
    let mut fall_back = |error: io::Error| match previous.take() {
        Some(resolved) => {
            tracing::error!("{error}; the earlier settings stay in force");
            Ok(resolved)
        }
        None => Err(error),
    };
    let (resolved, on_error) = match resolved {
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
    let mut event_loop = EventLoop::new(&poller)?;
    let mut daemon = Daemon::new(Settings::new(resolved, state_file, state), &poller)?;
    let started = daemon.apply_settings(on_error).or_else(|error| {
        daemon.settings.replace(fall_back(error)?);
        daemon.apply_settings(OnError::Continue)
    });
    if let Err(error) = started {
        daemon.shut_down(Shutdown::FailedStart);
        return Err(error);
    }
    daemon.commit_settings();
    tracing::info!("forwarding; the control {control} is open");
    systemd::notify(NotifyState::Ready);
    let shutdown = event_loop.run(&mut daemon);
    systemd::notify(NotifyState::Stopping);
    daemon.shut_down(*shutdown.as_ref().unwrap_or(&Shutdown::Restart));
    shutdown.map(drop)
}
