//! The daemon's sockets. They are the supervisor's, so a client that comes between two forwarders waits.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use usnet_sys::{Context, Poller, Seqpacket, SeqpacketListener};

use super::socket::{Kind, SocketFile};
use crate::admin;
use crate::config::ResolvedConfig;

#[derive(Default)]
pub(super) struct Doors {
    /// In the order in which they were made.
    files: Vec<((PathBuf, Kind), SocketFile)>,
    admin: Option<SeqpacketListener>,
}

fn wanted(ResolvedConfig { config, .. }: &ResolvedConfig) -> Vec<(PathBuf, Kind)> {
    let (control, layout) = (&config.control_socket, &config.forwarder);
    let statics = layout.static_endpoints().filter_map(|it| it.socket.clone());
    [
        (control.clone(), Kind::Connections),
        (admin::socket_path(control), Kind::Admin),
    ]
    .into_iter()
    .chain(
        layout
            .prototype_socket
            .clone()
            .map(|path| (path, Kind::Datagrams)),
    )
    .chain(statics.map(|path| (path, Kind::Connections)))
    .collect()
}

impl Doors {
    /// Makes those that are missing, and lets the plan's group in.
    pub(super) fn open(&mut self, plan: &ResolvedConfig, poller: &Poller) -> io::Result<()> {
        for door in wanted(plan) {
            let about = format!("socket {}", door.0.display());
            let group = plan.group.filter(|_| door.1 != Kind::Admin);
            if let Some((_, file)) = self.files.iter().find(|(known, _)| *known == door) {
                file.admit(group).context(about)?;
                continue;
            }
            let file = SocketFile::bind(&door.0, door.1, group).context(about)?;
            if door.1 == Kind::Admin {
                poller.watch(file.socket.as_fd(), 0)?;
                self.admin = Some(file.socket.try_clone()?.into());
            }
            self.files.push((door, file));
        }
        Ok(())
    }

    pub(super) fn close_others(&mut self, plan: &ResolvedConfig) {
        let wanted = wanted(plan);
        self.files.retain(|(door, _)| wanted.contains(door));
    }

    /// A copy of one.
    pub(super) fn socket(&self, path: &Path) -> io::Result<OwnedFd> {
        let found = self.files.iter().find(|((known, _), _)| known == path);
        found.ok_or(ErrorKind::NotFound)?.1.socket.try_clone()
    }

    /// The next connection to the socket for root's commands.
    pub(super) fn caller(&self) -> Option<Seqpacket> {
        self.admin.as_ref()?.accept().ok()
    }
}

impl Drop for Doors {
    /// The first may have made the directory for the others.
    fn drop(&mut self) {
        while self.files.pop().is_some() {}
    }
}
