//! One Unix socket in the file system: its directory, owner and mode, and its removal.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::fcntl::AT_FDCWD;
use nix::sys::socket::{UnixAddr, bind, setsockopt, sockopt};
use nix::sys::stat::{FchmodatFlags, Mode, fchmodat, umask};
use nix::unistd::Gid;
use usnet_sys::{Context, Seqpacket, SeqpacketListener, retry_while_busy};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// The control socket, or a static endpoint's.
    Seqpacket,
    /// Also `SOCK_SEQPACKET`, but for root only.
    Admin,
    /// The prototype's `SOCK_DGRAM` socket, with `SO_PASSCRED`.
    Legacy,
}

/// A bound socket. Dropping it removes the file, and the directories that were created for it.
pub(super) struct SocketFile {
    pub(super) socket: OwnedFd,
    path: PathBuf,
    kind: Kind,
    /// Tells our file from one that has replaced it.
    inode: u64,
    _directories: CreatedDirectories,
}

impl SocketFile {
    /// Binds a socket at `path` for root and `group`. It replaces a dead daemon's socket.
    pub(super) fn bind(path: &Path, kind: Kind, group: Option<Gid>) -> io::Result<Self> {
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
            Kind::Seqpacket | Kind::Admin => SeqpacketListener::bind(&path).map(OwnedFd::from),
            Kind::Legacy => {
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
    pub(super) fn set_group(&self, group: Option<Gid>) -> io::Result<()> {
        let mode = Mode::from_bits_truncate(match (self.kind, group) {
            (Kind::Legacy, _) => 0o770,
            (_, Some(_)) => 0o660,
            (_, None) => 0o600,
        });
        let group = group.unwrap_or_else(Gid::effective);
        std::os::unix::fs::lchown(&self.path, None, Some(group.as_raw())).context(format_args!(
            "giving it to group {group}, which takes being in it, or CAP_CHOWN"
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
pub(crate) fn check_unused(path: &Path) -> io::Result<()> {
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
fn with_umask<T>(mask: u32, create: impl FnOnce() -> T) -> T {
    let previous = umask(Mode::from_bits_truncate(mask));
    let created = create();
    umask(previous);
    created
}
