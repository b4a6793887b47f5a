//! The supervisor's child processes: spawning, initialising and killing them.

use std::ffi::CStr;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{self, Command, ExitStatus, Stdio};
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal};
use usnet_sys::{Context, PidFd, Seqpacket};

use crate::log::JOURNAL_VARIABLE;

/// How long a child may keep the supervisor waiting before it counts as dead.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(15);

/// The signals that the supervisor handles, and that its children block.
pub(crate) fn supervisor_signals() -> SigSet {
    Signal::SIGTERM | Signal::SIGINT | Signal::SIGHUP | Signal::SIGUSR2
}

/// Called first in a child. Names the process, and returns its socket to the supervisor.
pub(crate) fn init(name: &CStr) -> io::Result<Seqpacket> {
    // A terminal signals the whole process group, but only the supervisor may react.
    supervisor_signals().thread_block()?;
    // Otherwise `ps` shows "exe", from /proc/self/exe.
    nix::sys::prctl::set_name(name)?;
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}

/// A running forwarder or recorder, or a relay that is starting. Dropping it kills the process.
pub(crate) struct Child {
    /// The other end is the child's standard input.
    pub(crate) socket: Seqpacket,
    role: &'static str,
    /// `None` only after [`Self::into_process`].
    process: Option<process::Child>,
}

impl Child {
    /// Executes this program again, so that the child has none of the supervisor's memory or fds.
    /// /proc/self/exe is the supervisor's own binary even after an upgrade.
    pub(crate) fn spawn(role: &'static str) -> io::Result<Self> {
        let (socket, theirs) = Seqpacket::pair()?;
        socket.set_timeout(TIMEOUT)?;
        let inherited = ["RUST_BACKTRACE", JOURNAL_VARIABLE].into_iter();
        let process = Command::new("/proc/self/exe")
            .arg0("usnetd")
            .args(["--role", role])
            .current_dir("/")
            .env_clear()
            .envs(inherited.filter_map(|name| Some((name, std::env::var_os(name)?))))
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()
            .context(format_args!("starting the {role}"))?;
        Ok(Self {
            socket,
            role,
            process: Some(process),
        })
    }

    /// Lets the process outlive this handle, and the supervisor.
    pub(crate) fn into_process(mut self) -> Option<process::Child> {
        self.process.take()
    }

    pub(crate) fn exits_within(&mut self, timeout: Duration) -> bool {
        self.process.as_mut().is_none_or(|process| {
            matches!(process.try_wait(), Ok(Some(_)))
                || PidFd::of(process.id() as i32).is_ok_and(|it| it.ends_within(timeout))
        })
    }

    /// Kills a child after `cause`, an error on its socket, and describes what went wrong.
    pub(crate) fn into_failure(mut self, cause: &io::Error) -> io::Error {
        let role = self.role;
        io::Error::other(match (cause.kind(), self.kill()) {
            (ErrorKind::WouldBlock, _) => format!("the {role} gave no answer in {TIMEOUT:?}"),
            (ErrorKind::InvalidData, _) => format!("the {role} violated the protocol"),
            (_, Ok(status)) => format!("the {role} failed ({status})"),
            (_, Err(error)) => format!("the {role} failed: {error}"),
        })
    }

    fn kill(&mut self) -> io::Result<ExitStatus> {
        // A child has no state to save. If we lack CAP_KILL, it exits when its socket is shut down.
        let _ = self.process.as_mut().map(process::Child::kill);
        self.socket.hang_up();
        // A process that polls a netmap interface which is down cannot be killed.
        if !self.exits_within(TIMEOUT / 3) {
            let why = "it does not exit; on netmap, bring the interface up";
            return Err(io::Error::other(why));
        }
        (self.process.as_mut()).map_or(Ok(ExitStatus::default()), process::Child::wait)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if let Err(error) = self.kill() {
            tracing::error!("the {} is left behind: {error}", self.role);
        }
    }
}
