//! The daemon's listening Unix sockets.
//!
//! The supervisor owns them and gives each forwarder a copy. A client that connects between two
//! forwarders therefore waits in the backlog, and is not refused.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, lchown};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::fcntl::AT_FDCWD;
use nix::sys::socket::{UnixAddr, bind, setsockopt, sockopt};
use nix::sys::stat::{FchmodatFlags, Mode, fchmodat, umask};
use nix::unistd::Gid;
use usnet_sys::{Context, Poller, Seqpacket, SeqpacketListener, retry_while_busy};

use crate::admin;
use crate::config::{Config, ResolvedConfig};

#[derive(Default)]
pub(super) struct ListeningSockets {
    /// In the order of their creation.
    files: Vec<((PathBuf, SocketKind), SocketFile)>,
    admin: Option<SeqpacketListener>,
}

impl ListeningSockets {
    /// Binds the configured sockets that do not exist yet, and applies `--allow-group`.
    pub(super) fn open(&mut self, resolved: &ResolvedConfig, poller: &Poller) -> io::Result<()> {
        for key in needed_by(&resolved.config) {
            let (path, kind) = (&key.0, key.1);
            let context = format!("socket {}", path.display());
            let group = resolved.group.filter(|_| kind != SocketKind::Admin);
            if let Some((_, file)) = self.files.iter().find(|(known, _)| *known == key) {
                file.set_group(group).context(context)?;
                continue;
            }
            let file = SocketFile::bind(path, kind, group).context(context)?;
            if kind == SocketKind::Admin {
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

    /// Accepts a client of the admin socket, without blocking.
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

fn needed_by(config: &Config) -> Vec<(PathBuf, SocketKind)> {
    let (control, options) = (&config.control_socket, &config.forwarder);
    let mut needed = vec![(control.clone(), SocketKind::Seqpacket)];
    needed.push((admin::socket_path(control), SocketKind::Admin));
    needed.extend((options.prototype_socket.clone()).map(|path| (path, SocketKind::Legacy)));
    for endpoint in options.static_endpoints() {
        needed.extend(
            endpoint
                .socket
                .clone()
                .map(|path| (path, SocketKind::Seqpacket)),
        );
    }
    needed
}

#[derive(Clone, Copy, PartialEq)]
enum SocketKind {
    /// The control socket, or a static endpoint's.
    Seqpacket,
    /// Also `SOCK_SEQPACKET`, but for root only.
    Admin,
    /// The prototype's `SOCK_DGRAM` socket, with `SO_PASSCRED`.
    Legacy,
}

/// A bound socket. Dropping it removes the file, and the directories that were created for it.
struct SocketFile {
    socket: OwnedFd,
    path: PathBuf,
    kind: SocketKind,
    /// Distinguishes our file from one that has replaced it.
    inode: u64,
    _directories: CreatedDirectories,
}

impl SocketFile {
    /// Binds a socket at `path` for root and `group`. It replaces a dead daemon's socket.
    fn bind(path: &Path, kind: SocketKind, group: Option<Gid>) -> io::Result<Self> {
        let path = std::path::absolute(path)?;
        let directory = path.parent().ok_or(ErrorKind::InvalidInput)?;
        let missing = directory.ancestors().take_while(|it| !it.exists());
        let directories = CreatedDirectories(missing.map(PathBuf::from).collect());
        let mut builder = DirBuilder::new();
        builder.recursive(true).mode(0o755);
        with_umask(0o022, || builder.create(directory))?;

        // Two daemons that start at once must not both find the path unused.
        let lock = File::open(directory)?;
        retry_while_busy(|| lock.try_lock().map_err(|_| ErrorKind::ResourceBusy.into()))
            .context("locking its directory")?;
        check_unused(&path)?;
        let _ = fs::remove_file(&path);
        let socket = with_umask(0o177, || match kind {
            SocketKind::Seqpacket | SocketKind::Admin => {
                SeqpacketListener::bind(&path).map(OwnedFd::from)
            }
            SocketKind::Legacy => {
                let socket = UnixDatagram::unbound()?;
                setsockopt(&socket, sockopt::PassCred, &true)?;
                bind(socket.as_raw_fd(), &UnixAddr::new(&path)?)?;
                Ok(socket.into())
            }
        })?;
        let file = Self {
            socket,
            inode: fs::symlink_metadata(&path)?.ino(),
            path,
            kind,
            _directories: directories,
        };
        file.set_group(group).map(|()| file)
    }

    /// Lets only root and `group` connect from now on.
    fn set_group(&self, group: Option<Gid>) -> io::Result<()> {
        let mode = Mode::from_bits_truncate(match (self.kind, group) {
            (SocketKind::Legacy, _) => 0o770,
            (_, Some(_)) => 0o660,
            (_, None) => 0o600,
        });
        let group = group.unwrap_or_else(Gid::effective);
        lchown(&self.path, None, Some(group.as_raw())).context(format_args!(
            "changing its group to {group}, which needs membership or CAP_CHOWN"
        ))?;
        let no_follow = FchmodatFlags::NoFollowSymlink;
        Ok(fchmodat(AT_FDCWD, &self.path, mode, no_follow)?)
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if fs::symlink_metadata(&self.path).is_ok_and(|file| file.ino() == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// Fails if a daemon listens at `path`, or if something other than a socket is there.
pub(super) fn check_unused(path: &Path) -> io::Result<()> {
    retry_while_busy(|| {
        match fs::symlink_metadata(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            Ok(file) if file.file_type().is_socket() => {}
            Ok(_) => return Err(io::Error::other("it exists and is not a socket")),
            Err(error) => return Err(error),
        }
        if let Err(error) = Seqpacket::connect(path, Duration::from_secs(1)) {
            match error.raw_os_error() {
                Some(libc::ECONNREFUSED | libc::ENOENT) => return Ok(()),
                // A listener whose backlog is full, or a live datagram socket.
                Some(libc::EAGAIN | libc::EPROTOTYPE) => {}
                _ => return Err(error),
            }
        }
        let why = "another usnetd is listening there";
        Err(io::Error::new(ErrorKind::ResourceBusy, why))
    })
}

/// Innermost first. Dropping this removes those that are empty.
struct CreatedDirectories(Vec<PathBuf>);

impl Drop for CreatedDirectories {
    fn drop(&mut self) {
        for directory in &self.0 {
            let _ = fs::remove_dir(directory);
        }
    }
}

/// The umask is shared by all threads, but no other thread of the supervisor creates files.
pub(super) fn with_umask<T>(mask: u32, create: impl FnOnce() -> T) -> T {
    let previous = umask(Mode::from_bits_truncate(mask));
    let created = create();
    umask(previous);
    created
}
