//! The supervisor's event loop: signals, admin requests, the forwarder's requests, and timers.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::Signal;
use nix::sys::signalfd::{SfdFlags, SignalFd};
use sd_notify::NotifyState;
use usnet_control::{VERSION, Versioned};
use usnet_devices::host::{Change, Monitor};
use usnet_sys::{Poller, Seqpacket};

use super::conntrack;
use super::daemon::{Daemon, notify_systemd};
use super::limitations::LimitationLog;
use super::nic_setup::monitor;
use super::nics::Shutdown;
use super::settings::OnError;
use crate::admin::{AdminRequest, ROOT_ONLY};
use crate::host::child::supervisor_signals;
use crate::ipc::Command;

/// How often we check for what the kernel does not announce: a hung forwarder, a NIC's new queue,
/// a tcx program in front of ours, a NIC that has become available, or a changed sysctl.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// The least time between two starts of a forwarder. It doubles with each start that fails.
const RESTART_INTERVAL: Duration = Duration::from_millis(100);
/// The daemon gives up after this many failed starts in a row.
const MAX_FAILED_STARTS: u32 = 5;
/// How long a client of the admin socket may take to send its request.
const ADMIN_TIMEOUT_MS: u16 = 5000;

pub(super) struct EventLoop {
    signals: SignalFd,
    /// Netlink notifications about the host's links and addresses.
    changes: Monitor,
    limitations: LimitationLog,
    /// Set when the links and addresses must be read again, even without a notification.
    is_stale: bool,
    next_check: Instant,
    next_sync: Instant,
    next_restart: Instant,
    failed_starts: u32,
}

impl EventLoop {
    pub(super) fn new(poller: &Poller) -> io::Result<Self> {
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        let signals = SignalFd::with_flags(&supervisor_signals(), flags)?;
        let changes = Monitor::for_takeovers()?;
        poller.watch(signals.as_fd(), 0)?;
        poller.watch(changes.as_fd(), 0)?;
        let now = Instant::now();
        Ok(Self {
            signals,
            changes,
            limitations: LimitationLog::start(),
            is_stale: true,
            next_check: now,
            next_sync: now + conntrack::SYNC_INTERVAL,
            next_restart: now,
            failed_starts: 0,
        })
    }

    /// Runs until a signal asks for a shutdown.
    pub(super) fn run(&mut self, daemon: &mut Daemon) -> io::Result<Shutdown> {
        loop {
            if let Some(signal) = self.signals.read_signal()? {
                let names = daemon.settings.nic_names().join(", ");
                match Signal::try_from(signal.ssi_signo as i32)? {
                    Signal::SIGHUP => self.is_stale |= daemon.reload().is_err(),
                    Signal::SIGUSR2 => {
                        tracing::info!("SIGUSR2: leaving {names} to the next usnetd");
                        return Ok(Shutdown::Restart);
                    }
                    signal => {
                        tracing::info!("{signal}: handing back {names}");
                        return Ok(Shutdown::Stop);
                    }
                }
            } else if !daemon.forwarder.is_running() {
                self.restart_forwarder(daemon)?;
            } else if let Some(client) = daemon.sockets.accept_admin() {
                let outcome = match read_admin_request(&client) {
                    Ok(AdminRequest::Amend(permit)) => daemon.amend(vec![permit]),
                    Ok(AdminRequest::AmendAll { permits }) => daemon.amend(permits),
                    Ok(AdminRequest::Reload) => daemon.reload(),
                    Err(error) => Err(error),
                };
                let _ = client.send(&outcome);
                self.is_stale = true;
            } else if let Err(error) = self.run_once(daemon) {
                if daemon.forwarder.is_running() {
                    return Err(error);
                }
                tracing::error!("{error}; starting another");
            }
        }
    }

    fn restart_forwarder(&mut self, daemon: &mut Daemon) -> io::Result<()> {
        std::thread::sleep(self.next_restart.saturating_duration_since(Instant::now()));
        self.next_restart = Instant::now() + RESTART_INTERVAL * (1 << self.failed_starts);
        self.is_stale = true;
        notify_systemd(NotifyState::Watchdog);
        match daemon.replace_forwarder(OnError::Continue) {
            Ok(()) => self.failed_starts = 0,
            Err(error) if self.failed_starts + 1 == MAX_FAILED_STARTS => return Err(error),
            Err(error) => {
                tracing::error!("{error}; trying again");
                self.failed_starts += 1;
            }
        }
        Ok(())
    }

    /// Does the work that is due. Then serves one privileged request, or sleeps if there is none.
    fn run_once(&mut self, daemon: &mut Daemon) -> io::Result<()> {
        let (forwarder, now) = (&mut daemon.forwarder, Instant::now());
        let changes = self.changes.take();
        self.limitations.check_routes(&changes);
        let matters = |it: &Change| matches!(it, Change::Configuration | Change::Unknown);
        let host_changed = std::mem::take(&mut self.is_stale) || changes.iter().any(matters);
        let check_is_due = now >= self.next_check;
        if check_is_due {
            self.next_check = now + CHECK_INTERVAL;
            let answer = forwarder.call(&Command::Ping, Vec::new());
            answer.map_err(|error| forwarder.kill(error))?;
            notify_systemd(NotifyState::Watchdog);
            forwarder.update_ephemeral_ports()?;
        }
        daemon.relays.check(&daemon.settings, &daemon.poller);
        daemon.relays.announce(forwarder)?;
        if host_changed {
            forwarder.update_addresses()?;
            (self.limitations).check_configuration(&forwarder.nics.interface_names());
        }
        if host_changed || check_is_due {
            monitor::check_all(forwarder, &daemon.settings, host_changed)?;
        }
        if now >= self.next_sync {
            self.next_sync = now + conntrack::SYNC_INTERVAL;
            match forwarder.sync_connections(false) {
                Err(error) if forwarder.is_running() => tracing::warn!("{error}"),
                result => result?,
            }
        }
        if !forwarder.serve_pending_request()? {
            let timeout = self.next_check.saturating_duration_since(Instant::now());
            daemon.poller.wait(Some(timeout)).map(drop)?;
        }
        Ok(())
    }
}

/// Reads the one request on a connection to the admin socket, which only root may use.
fn read_admin_request(client: &Seqpacket) -> Result<AdminRequest, String> {
    if !client.peer().is_ok_and(|peer| peer.uid() == 0) {
        return Err(ROOT_ONLY.into());
    }
    let readable = PollFd::new(client.as_fd(), PollFlags::POLLIN);
    let _ = poll(&mut [readable], ADMIN_TIMEOUT_MS);
    let (Versioned { version, body }, _) = client.receive().map_err(|error| error.to_string())?;
    match version {
        VERSION => Ok(body),
        _ => Err(format!("this usnetd speaks \"version\": {VERSION}")),
    }
}
