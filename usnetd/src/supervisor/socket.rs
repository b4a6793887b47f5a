//! A listening socket's place in the file system.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::AT_FDCWD;
use nix::sys::socket::{UnixAddr, setsockopt, sockopt};
use nix::sys::stat::{FchmodatFlags, Mode, fchmodat, umask};
use nix::unistd::Gid;
use usnet_sys::{Context, Seqpacket, SeqpacketListener, retry_while_busy};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Connections,
    /// As those, for root's commands.
    Admin,
    /// The prototype's, with the sender's credentials on each.
    Datagrams,
}

/// A bound socket. Dropping it removes what was made for it.
pub(super) struct SocketFile {
    pub(super) socket: OwnedFd,
    path: PathBuf,
    kind: Kind,
    inode: u64,
    _directories: Made,
}

/// Directories that we made, innermost first.
struct Made(Vec<PathBuf>);

impl Drop for Made {
    fn drop(&mut self) {
        for directory in &self.0 {
            // It stays if someone else has put something there.
            let _ = fs::remove_dir(directory);
        }
    }
}

/// Fails if a daemon answers at `path`, or something other than a socket is there.
pub(super) fn check_vacant(path: &Path) -> io::Result<()> {
    retry_while_busy(|| {
        match fs::symlink_metadata(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            Ok(file) if file.file_type().is_socket() => {}
            Ok(_) => return Err(io::Error::other("it exists and is not a socket")),
            Err(error) => return Err(error),
        }
        match Seqpacket::connect(path, Duration::from_secs(1)) {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::ConnectionRefused | ErrorKind::NotFound
                ) =>
            {
                Ok(())
            }
            Err(error)
                if !matches!(
                    Errno::from_raw(error.raw_os_error().unwrap_or(0)),
                    Errno::EAGAIN | Errno::EPROTOTYPE
                ) =>
            {
                Err(error)
            }
            _ => Err(io::Error::new(
                ErrorKind::ResourceBusy,
                "another usnetd is listening there",
            )),
        }
    })
}

impl SocketFile {
    /// Listens at `path`, for root and `group` only, in place of a dead daemon's socket.
    pub(super) fn bind(path: &Path, kind: Kind, group: Option<Gid>) -> io::Result<Self> {
        let path = std::path::absolute(path)?;
        let directory = path.parent().ok_or(ErrorKind::InvalidInput)?;
        let missing = directory
            .ancestors()
            .take_while(|directory| !directory.exists());
        let directories = Made(missing.map(PathBuf::from).collect());
        with_umask(0o022, || {
            DirBuilder::new()
                .recursive(true)
                .mode(0o755)
                .create(directory)
        })?;

        // Two daemons that start at once must not both find the place empty.
        let turn = File::open(directory)?;
        retry_while_busy(|| turn.try_lock().map_err(|_| ErrorKind::ResourceBusy.into()))
            .context("locking its directory")?;
        check_vacant(&path)?;
        let _ = fs::remove_file(&path);
        let socket = match kind {
            Kind::Connections | Kind::Admin => {
                with_umask(0o177, || SeqpacketListener::bind(&path))?.into()
            }
            Kind::Datagrams => {
                let socket = UnixDatagram::unbound()?;
                setsockopt(&socket, sockopt::PassCred, &true)?;
                let address = UnixAddr::new(&path)?;
                with_umask(0o177, || {
                    nix::sys::socket::bind(socket.as_raw_fd(), &address)
                })?;
                socket.into()
            }
        };
        let inode = fs::symlink_metadata(&path)?.ino();
        let socket = Self {
            socket,
            path,
            kind,
            inode,
            _directories: directories,
        };
        socket.admit(group).map(|()| socket)
    }

    /// Lets `group` in beside root, and no other from now on.
    pub(super) fn admit(&self, group: Option<Gid>) -> io::Result<()> {
        let mode = Mode::from_bits_truncate(match (self.kind, group) {
            (Kind::Datagrams, _) => 0o770,
            (_, Some(_)) => 0o660,
            (_, None) => 0o600,
        });
        let group = group.unwrap_or_else(Gid::effective);
        std::os::unix::fs::lchown(&self.path, None, Some(group.as_raw())).context(format_args!(
            "giving it to group {group}, which takes being in it, or CAP_CHOWN"
        ))?;
        Ok(fchmodat(
            AT_FDCWD,
            &self.path,
            mode,
            FchmodatFlags::NoFollowSymlink,
        )?)
    }
}

/// None of the supervisor's other threads makes a file.
fn with_umask<T>(mask: u32, make: impl FnOnce() -> T) -> T {
    let previous = umask(Mode::from_bits_truncate(mask));
    let made = make();
    umask(previous);
    made
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if fs::symlink_metadata(&self.path).is_ok_and(|file| file.ino() == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}
