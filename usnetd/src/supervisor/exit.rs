//! The message and the exit status with which a process fails.

use std::io;
use std::os::fd::AsFd;
use std::process::ExitCode;

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::SignalFd;
use usnet_devices::takeover::guarded_interfaces;

use super::modes;
use super::settings::StateFile;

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

/// Adds to the daemon's `error` which NICs stay shut or shielded. If systemd is stopping the
/// service, it releases those NICs instead, and succeeds.
pub(super) fn fail(error: io::Error, state_file: &StateFile) -> Result<(), Failure> {
    let guarded = match guarded_interfaces() {
        Ok(nics) if nics.is_empty() => return Err(error.into()),
        Ok(nics) if is_stopped_by_systemd().unwrap_or(false) => {
            tracing::error!("{error}");
            let names = Vec::from_iter(nics.into_iter().map(|nic| nic.name));
            return Ok(modes::release(&names, state_file)?);
        }
        Ok(nics) => {
            let each = nics
                .iter()
                .map(|it| format!("{} stays {}", it.name, it.state));
            Vec::from_iter(each).join(", ")
        }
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
