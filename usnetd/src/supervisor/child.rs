//! The supervisor's handle on a process of its own.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use usnet_sys::{Context, PidFd, Seqpacket};

use crate::log::JOURNAL_VARIABLE;

/// How long a helper may leave the supervisor waiting before it counts as dead.
const PATIENCE: Duration = Duration::from_secs(15);

/// A running helper. Dropping it ends the process.
pub(super) struct Helper {
    pub(super) socket: Seqpacket,
    role: &'static str,
    process: Child,
}

impl Helper {
    /// Runs this program again, so that it starts with none of the supervisor's memory or descriptors.
    /// It is the supervisor's own file, even if a new release has been installed since.
    pub(super) fn spawn(role: &'static str) -> io::Result<Self> {
        let (socket, theirs) = Seqpacket::pair()?;
        socket.set_timeout(PATIENCE)?;
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("usnetd")
            .args(["--role", role])
            .current_dir("/");
        let passed_on = ["RUST_BACKTRACE", JOURNAL_VARIABLE].into_iter();
        let passed_on = passed_on.filter_map(|name| Some((name, std::env::var_os(name)?)));
        command.env_clear().envs(passed_on);
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        let process = command
            .spawn()
            .context(format_args!("starting the {role}"))?;
        Ok(Self {
            socket,
            role,
            process,
        })
    }

    /// Whether it has exited, or does within `patience`.
    pub(super) fn ends_within(&mut self, patience: Duration) -> bool {
        matches!(self.process.try_wait(), Ok(Some(_)))
            || PidFd::of(self.process.id() as i32).is_ok_and(|it| it.ends_within(patience))
    }

    /// Ends a helper that has died or misbehaved, and says which. `symptom` is how that showed.
    pub(super) fn failure(mut self, symptom: &io::Error) -> io::Error {
        let role = self.role;
        io::Error::other(match (symptom.kind(), self.end()) {
            (io::ErrorKind::WouldBlock, _) => format!("the {role} gave no answer in {PATIENCE:?}"),
            (io::ErrorKind::InvalidData, _) => format!("the {role} broke the rules"),
            (_, Ok(status)) => format!("the {role} failed ({status})"),
            (_, Err(error)) => format!("the {role} failed: {error}"),
        })
    }

    fn end(&mut self) -> io::Result<ExitStatus> {
        // It holds no state. Without the right to signal it, hanging up ends it too.
        let _ = self.process.kill();
        self.socket.hang_up();
        // netmap lets no process die that is polling an interface which is down.
        match self.ends_within(PATIENCE / 3) {
            true => self.process.wait(),
            false => Err(io::Error::other(
                "it does not exit; on netmap, bring the interface up",
            )),
        }
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        if let Err(error) = self.end() {
            tracing::error!("the {} is left behind: {error}", self.role);
        }
    }
}
