//! The daemon's listening Unix sockets.
//!
//! The supervisor owns them and gives each forwarder a copy. A client that connects between two
//! forwarders therefore waits in the backlog, and is not refused.

mod file;

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use nix::poll::{PollFd, PollFlags, poll};
use usnet_control::{VERSION, Versioned};
use usnet_sys::{Context, Poller, Seqpacket, SeqpacketListener};

use crate::admin::{self, AdminRequest};
use crate::config::{Config, ResolvedConfig};
pub(super) use file::check_unused;
use file::{Kind, SocketFile};

/// How long a client of the admin socket may take to send its request.
const ADMIN_TIMEOUT_MS: u16 = 5000;

#[derive(Default)]
pub(super) struct ListeningSockets {
    /// In the order of their creation.
    files: Vec<((PathBuf, Kind), SocketFile)>,
    admin: Option<SeqpacketListener>,
}

impl ListeningSockets {
    /// Binds the configured sockets that do not exist yet, and applies `--allow-group`.
    pub(super) fn open(&mut self, resolved: &ResolvedConfig, poller: &Poller) -> io::Result<()> {
        for key in needed_by(&resolved.config) {
            let (path, kind) = (&key.0, key.1);
            let context = format!("socket {}", path.display());
            let group = resolved.group.filter(|_| kind != Kind::Admin);
            if let Some((_, file)) = self.files.iter().find(|(known, _)| *known == key) {
                file.set_group(group).context(context)?;
                continue;
            }
            let file = SocketFile::bind(path, kind, group).context(context)?;
            if kind == Kind::Admin {
                poller.watch(file.socket.as_fd(), 0)?;
                self.admin = Some(file.socket.try_clone()?.into());
            }
            self.files.push((key, file));
        }
        Ok(())
    }

    pub(super) fn close_unused(&mut self, config: &Config) {
        let needed = needed_by(config);
        self.files.retain(|(key, _)| needed.contains(key));
    }

    /// A new fd for the socket at `path`.
    pub(super) fn duplicate(&self, path: &Path) -> io::Result<OwnedFd> {
        let found = self.files.iter().find(|((known, _), _)| known == path);
        found.ok_or(ErrorKind::NotFound)?.1.socket.try_clone()
    }

    /// Does not block.
    pub(super) fn accept_admin(&self) -> Option<Seqpacket> {
        self.admin.as_ref()?.accept().ok()
    }
}

impl Drop for ListeningSockets {
    /// In reverse order, since the first socket may have created the directory of the others.
    fn drop(&mut self) {
        while self.files.pop().is_some() {}
    }
}

fn needed_by(config: &Config) -> Vec<(PathBuf, Kind)> {
    let (control, options) = (&config.control_socket, &config.forwarder);
    let mut needed = vec![(control.clone(), Kind::Seqpacket)];
    needed.push((admin::socket_path(control), Kind::Admin));
    needed.extend((options.prototype_socket.clone()).map(|path| (path, Kind::Legacy)));
    for endpoint in options.static_endpoints() {
        needed.extend(endpoint.socket.clone().map(|path| (path, Kind::Seqpacket)));
    }
    needed
}

/// Reads the one request on a connection to the admin socket, which only root may use.
pub(super) fn read_admin_request(client: &Seqpacket) -> Result<AdminRequest, String> {
    if !client.peer().is_ok_and(|peer| peer.uid() == 0) {
        return Err(admin::ROOT_ONLY.into());
    }
    let readable = PollFd::new(client.as_fd(), PollFlags::POLLIN);
    let _ = poll(&mut [readable], ADMIN_TIMEOUT_MS);
    let (Versioned { version, body }, _) = client.receive().map_err(|error| error.to_string())?;
    match version {
        VERSION => Ok(body),
        _ => Err(format!("this usnetd speaks \"version\": {VERSION}")),
    }
}
