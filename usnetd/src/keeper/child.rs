//! The keeper's handle on the forwarder process.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use usnet_devices::os::{Context, Lifeline, Seqpacket};

/// How long the forwarder may leave the keeper waiting before it counts as dead.
const PATIENCE: Duration = Duration::from_secs(30);

/// A running forwarder. Dropping it ends the process.
pub(super) struct Forwarder {
    pub(super) socket: Seqpacket,
    process: Child,
}

impl Forwarder {
    /// Runs this program again, so that it starts with none of the keeper's memory or descriptors.
    pub(super) fn spawn(log: Option<&str>) -> io::Result<Self> {
        let (socket, theirs) = Seqpacket::pair()?;
        socket.set_patience(PATIENCE)?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("usnetd").arg("--forwarder").current_dir("/");
        command
            .env_clear()
            .envs(log.map(|filter| ("RUST_LOG", filter)));
        command.envs(std::env::var_os("RUST_BACKTRACE").map(|value| ("RUST_BACKTRACE", value)));
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        Ok(Self {
            socket,
            process: command.spawn().context("starting the forwarder")?,
        })
    }

    /// Ends a forwarder that has died or misbehaved, and says which.
    pub(super) fn failure(&mut self) -> io::Error {
        io::Error::other(match self.end() {
            Ok(status) => format!("the forwarder failed ({status})"),
            Err(error) => format!("the forwarder failed: {error}"),
        })
    }

    fn end(&mut self) -> io::Result<std::process::ExitStatus> {
        // It holds no state. Without the right to signal it, hanging up ends it too.
        let _ = self.process.kill();
        self.socket.hang_up();
        if let Some(status) = self.process.try_wait()? {
            return Ok(status);
        }
        // netmap lets no process die that is polling an interface which is down.
        if Lifeline::of(self.process.id() as i32)?.ends_within(PATIENCE) {
            self.process.wait()
        } else {
            Err(io::Error::other(
                "it does not exit; on netmap, bring the interface up",
            ))
        }
    }
}

impl Drop for Forwarder {
    fn drop(&mut self) {
        if let Err(error) = self.end() {
            tracing::error!("the forwarder is left behind: {error}");
        }
    }
}
