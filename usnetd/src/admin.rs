//! The protocol and client of the admin socket, on which root changes the firewall or reloads.
//!
//! The supervisor serves this socket, not the forwarder, so that a compromised forwarder cannot
//! create a rule that outlives it.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use usnet_control::{Client, VERSION, Versioned};
use usnet_sys::{Context, Seqpacket};

use crate::permits::Permit;

/// Long enough for a reload that starts a forwarder, fails, and starts another to roll back.
const TIMEOUT: Duration = Duration::from_secs(120);

pub(crate) const ROOT_ONLY: &str = "only root may change the firewall or reload; use sudo";

/// Each connection carries one request and its `AdminReply`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum AdminRequest {
    /// Allows or revokes ports.
    Amend(Permit),
    /// Makes several such changes, or none if one fails.
    AmendAll {
        /// The changes, in order.
        permits: Vec<Permit>,
    },
    /// Reloads the configuration file.
    Reload,
}

/// The reply: warnings on success, or the reason why nothing was changed.
pub(crate) type AdminReply = Result<Vec<String>, String>;

pub(crate) fn socket_path(control_socket: &Path) -> PathBuf {
    control_socket.with_added_extension("admin")
}

/// Sends a request to the daemon that has this control socket. Returns the daemon's warnings.
pub fn call(control_socket: &Path, request: AdminRequest) -> io::Result<Vec<String>> {
    let path = socket_path(control_socket);
    let socket = match Seqpacket::connect(&path, TIMEOUT) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            return Err(io::Error::new(error.kind(), ROOT_ONLY));
        }
        // If the control socket fails too, prefer its error, which says what to do.
        Err(error) => Client::connect(control_socket).and(Err(error).context(path.display()))?,
        Ok(socket) => socket,
    };
    // A daemon that refuses the caller replies and closes without reading. The send may then fail,
    // or the first receive report `ECONNRESET`, but the reply is still queued.
    let _ = socket.send(&Versioned {
        version: VERSION,
        body: request,
    });
    let reply = socket.receive().or_else(|error| match error.kind() {
        ErrorKind::ConnectionReset => socket.receive(),
        _ => Err(error),
    });
    let (outcome, _): (AdminReply, _) = reply.context("usnetd gave no answer")?;
    outcome.map_err(io::Error::other)
}
