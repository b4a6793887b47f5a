//! How the daemon ends, and what becomes of its interfaces.

use std::io;
use std::os::fd::AsFd;
use std::process::ExitCode;

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::SignalFd;
use usnet_devices::takeover::{Takeover, guarded_interfaces};
use usnet_sys::Context;

use super::ledger::Ledger;
use super::nic::Nic;
use super::{Supervisor, socket};
use crate::host::privileges;

/// `EX_TEMPFAIL`: the daemon has failed with interfaces shut or shielded, and should be started again.
const LEFT_GUARDED: u8 = 75;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ending {
    /// The host is to be as if the daemon had never run.
    Stop,
    /// Another daemon is to carry on. The interfaces are left as `--on-crash` says.
    Pause,
    /// They are left as they were found.
    FalseStart,
}

/// Why a process ends, other than by being told to.
pub struct Failure {
    /// For the operator.
    pub error: io::Error,
    leaves_guarded: bool,
}

impl Failure {
    /// For the service manager.
    pub fn status(&self) -> ExitCode {
        match self.leaves_guarded {
            true => LEFT_GUARDED.into(),
            false => ExitCode::FAILURE,
        }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self {
            error,
            leaves_guarded: false,
        }
    }
}

impl Supervisor {
    pub(super) fn end(mut self, ending: Ending) {
        self.memberships.clear();
        self.nics.append(&mut self.spare);
        let is_given_back = |nic: &&mut Nic| match (ending, &nic.takeover) {
            (Ending::Stop, _) => true,
            (Ending::Pause, held) => held.as_ref().is_some_and(|held| !held.stays_guarded()),
            (Ending::FalseStart, held) => held.is_some() && !nic.was_guarded,
        };
        let mut given_back = Vec::from_iter(self.nics.iter_mut().filter(is_given_back));
        // Where it can be, the kernel has an interface back before forwarding stops.
        given_back.retain_mut(|nic| {
            let must_wait = nic
                .takeover
                .as_ref()
                .is_some_and(Takeover::is_held_by_queues);
            must_wait || {
                nic.hand_back();
                false
            }
        });
        self.forwarder = None;
        given_back.into_iter().for_each(Nic::hand_back);
        if ending == Ending::Stop {
            self.ledger.remove();
        }
    }
}

/// Tells of the interfaces that a failure leaves shut or shielded. Where it cannot look, there may be some.
pub(super) fn fail(error: io::Error, ledger: &Ledger) -> Result<(), Failure> {
    let guarded = guarded_interfaces();
    if guarded.as_ref().is_ok_and(Vec::is_empty) {
        return Err(error.into());
    }
    // systemd starts us again and again, and `systemctl stop` needs a process to signal.
    if let Ok(guarded) = &guarded
        && std::env::var_os("NOTIFY_SOCKET").is_some()
        && is_told_to_stop().unwrap_or(false)
    {
        tracing::error!("{error}");
        let names = Vec::from_iter(guarded.iter().map(|it| it.name.clone()));
        return Ok(release(&names, ledger)?);
    }
    let left = guarded.map_or("an interface may stay shut".into(), |all| {
        Vec::from_iter(
            all.iter()
                .map(|it| format!("{} stays {}", it.name, it.state)),
        )
        .join(", ")
    });
    let advice = "until the next start, or `usnetd --release`";
    Err(Failure {
        error: io::Error::other(format!("{error}; {left} {advice}")),
        leaves_guarded: true,
    })
}

/// Waits a second for that.
fn is_told_to_stop() -> io::Result<bool> {
    let signals = SignalFd::new(&SigSet::from(Signal::SIGTERM))?;
    Ok(poll(
        &mut [PollFd::new(signals.as_fd(), PollFlags::POLLIN)],
        1000_u16,
    )? == 1)
}

/// Undoes what a killed daemon has left on the named interfaces, or on all.
pub(super) fn release(names: &[String], ledger: &Ledger) -> io::Result<()> {
    privileges::require()?;
    let outcomes = match names {
        [] => Takeover::release_all()?,
        names => names
            .iter()
            .map(|name| {
                (
                    name.clone(),
                    Takeover::new(name).and_then(Takeover::release),
                )
            })
            .collect(),
    };
    if outcomes.is_empty() {
        tracing::info!("there is nothing to release");
    }
    for (name, outcome) in outcomes {
        outcome.context(&name)?;
        tracing::info!("{name} is the kernel's");
    }
    if guarded_interfaces()?.is_empty() && socket::check_vacant(&ledger.control_socket()).is_ok() {
        ledger.remove();
    }
    Ok(())
}
