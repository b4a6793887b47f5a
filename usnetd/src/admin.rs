//! The socket on which root changes the firewall. The supervisor serves it, so that no word of the
//! forwarder's can become a rule that outlasts it.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use usnet_control::{Client, VERSION, Versioned};
use usnet_sys::{Context, Seqpacket};

use crate::permits::Permit;

/// A reload may start two forwarders, one after the other.
const PATIENCE: Duration = Duration::from_secs(120);

/// What root asks. Each connection carries one, and its `Outcome`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum AdminRequest {
    /// Allows or revokes ports.
    Amend(Permit),
    /// Reads the file again.
    Reload,
}

/// Warnings, or why nothing was done.
pub(crate) type Outcome = Result<Vec<String>, String>;

/// A path beside the control socket's, with one more ending.
pub(crate) fn beside(control: &Path, ending: &str) -> PathBuf {
    control.with_added_extension(ending)
}

pub(crate) fn socket_path(control: &Path) -> PathBuf {
    beside(control, "admin")
}

/// Has the daemon with this control socket carry a command out. Returns its warnings.
pub fn call(control: &Path, body: AdminRequest) -> io::Result<Vec<String>> {
    let path = socket_path(control);
    let socket = match Seqpacket::connect(&path, PATIENCE) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            return Err(io::Error::new(error.kind(), ROOT_ONLY));
        }
        // The control socket's error has the advice.
        Err(error) => Client::connect(control).and(Err(error).context(path.display()))?,
        Ok(socket) => socket,
    };
    let version = VERSION;
    // A daemon that turns us away says why and hangs up, perhaps before we have asked.
    let _ = socket.send(&Versioned { version, body });
    let outcome = socket.receive().or_else(|error| match error.kind() {
        ErrorKind::ConnectionReset => socket.receive(),
        _ => Err(error),
    });
    let (outcome, _): (Outcome, _) = outcome.context("usnetd gave no answer")?;
    outcome.map_err(io::Error::other)
}

pub(crate) const ROOT_ONLY: &str = "only root may change the firewall or reload; use sudo";
