//! Where the control socket is.

use std::path::PathBuf;

/// The environment variable that names the control socket.
pub const SOCKET_VARIABLE: &str = "USNETD_SOCKET";
/// The control socket's path if that variable is unset or empty.
pub const DEFAULT_SOCKET: &str = "/run/usnetd/control";

/// The control socket's path for this process.
pub fn socket_path() -> PathBuf {
    let named = std::env::var_os(SOCKET_VARIABLE).filter(|path| !path.is_empty());
    named.map_or_else(|| DEFAULT_SOCKET.into(), PathBuf::from)
}
