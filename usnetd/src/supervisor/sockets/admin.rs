//! The server side of the admin socket, which only root may use.

use std::os::fd::AsFd;

use nix::poll::{PollFd, PollFlags, poll};
use usnet_control::{VERSION, Versioned};
use usnet_sys::Seqpacket;

use crate::admin::{AdminRequest, Outcome, ROOT_ONLY};

/// How long a client may take to send its request.
const TIMEOUT_MS: u16 = 5000;

/// Reads the connection's one request, and replies with the result of `handle`.
pub(crate) fn serve_admin(client: &Seqpacket, handle: impl FnOnce(AdminRequest) -> Outcome) {
    let _ = client.send(&read_request(client).and_then(handle));
}

fn read_request(client: &Seqpacket) -> Result<AdminRequest, String> {
    if !client.peer().is_ok_and(|peer| peer.uid() == 0) {
        return Err(ROOT_ONLY.into());
    }
    let readable = PollFd::new(client.as_fd(), PollFlags::POLLIN);
    let _ = poll(&mut [readable], TIMEOUT_MS);
    let (Versioned { version, body }, _) = client.receive().map_err(|error| error.to_string())?;
    match version {
        VERSION => Ok(body),
        _ => Err(format!("this usnetd speaks \"version\": {VERSION}")),
    }
}
