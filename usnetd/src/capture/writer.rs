//! Reads records from the forwarder's socket, and writes them to a stream or to rotated files.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::socket::{MsgFlags, recv};
use usnet_devices::channel::unix::enlarge_send_buffer;
use usnet_sys::{Context, Seqpacket};

use super::encoder::Encoder;
use super::record::{CaptureRecord, MAX_MESSAGE_LEN};
use crate::config::CaptureOutput;

/// How often a write is retried while the disk is full.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);

/// Creates a capture's socket pair: the writer's end, and the forwarder's. It buffers about 4 MiB.
pub fn channel() -> io::Result<(Seqpacket, OwnedFd)> {
    let (receiver, sender) = Seqpacket::pair()?;
    // Without CAP_NET_ADMIN this fails, and the default buffer size has to do.
    let _ = enlarge_send_buffer(sender.as_fd());
    Ok((receiver, sender.into()))
}

/// Writes one capture.
pub struct CaptureWriter {
    output: CaptureOutput,
    destination: Destination,
    encoder: Encoder,
    /// Encoded, but not yet written.
    pending: Vec<u8>,
    pending_frames: u64,
}

enum Destination {
    /// A pipe, FIFO or device. It has no size limit.
    Stream(File),
    File(RotatingFile),
}

impl CaptureWriter {
    /// Writes to a pipe or another open file, without rotation.
    pub fn to_stream(file: File, output: CaptureOutput) -> io::Result<Self> {
        Self::new(Destination::Stream(file), output)
    }

    /// Writes to a new file that only its owner can read, or to the FIFO or device at `path`.
    pub fn to_path(path: &Path, output: CaptureOutput, existing: ExistingFile) -> io::Result<Self> {
        let destination = match fs::symlink_metadata(path) {
            // Anybody can plant a link in a shared directory, to get hold of other users' traffic.
            Ok(old) if old.is_symlink() => Err(io::Error::other("it is a symbolic link")),
            Ok(old) if !old.is_file() => open_options().open(path).map(Destination::Stream),
            Ok(old) if old.len() > 0 && existing == ExistingFile::Rotate => {
                RotatingFile::create(path, output.max_files).map(Destination::File)
            }
            _ => RotatingFile::create(path, 1).map(Destination::File),
        };
        Self::new(destination.context(path.display())?, output)
    }

    fn new(destination: Destination, output: CaptureOutput) -> io::Result<Self> {
        let mut pending = Vec::new();
        Ok(Self {
            encoder: Encoder::begin(output, &mut pending)?,
            output,
            destination,
            pending,
            pending_frames: 0,
        })
    }

    /// Writes the records from `source` until it is closed or `limit` frames are written, and counts
    /// them in `written`. Reads nothing while the disk is full, so the forwarder counts the losses.
    pub fn copy(&mut self, source: &Seqpacket, limit: u64, written: &AtomicU64) -> io::Result<()> {
        let (mut buffer, mut remaining) = (vec![0; MAX_MESSAGE_LEN], limit);
        let fd = source.as_fd().as_raw_fd();
        loop {
            self.flush(source, written)?;
            if remaining == 0 {
                return Ok(());
            }
            let mut message = match recv(fd, &mut buffer, MsgFlags::empty()) {
                Ok(0) => return Ok(()),
                Err(Errno::EINTR) => continue,
                length => &buffer[..length?],
            };
            while let Some(record) =
                CaptureRecord::take_from(&mut message).filter(|_| remaining > 0)
            {
                self.add(&record, source, written)?;
                remaining -= 1;
            }
        }
    }

    /// Encodes a record. Rotates the file first if the record does not fit.
    fn add(
        &mut self,
        record: &CaptureRecord,
        source: &Seqpacket,
        written: &AtomicU64,
    ) -> io::Result<()> {
        let record_start = self.pending.len();
        self.encoder.add(record, &mut self.pending)?;
        if let Destination::File(file) = &self.destination
            && file.len + self.pending.len() as u64 > self.output.max_size
        {
            self.pending.truncate(record_start);
            self.flush(source, written)?;
            if let Destination::File(file) = &mut self.destination {
                let rotate = || {
                    RotatingFile::create(&file.path, self.output.max_files)
                        .context(file.path.display())
                };
                *file = retry_while_disk_full(source, rotate)?;
            }
            self.encoder = Encoder::begin(self.output, &mut self.pending)?;
            self.encoder.add(record, &mut self.pending)?;
        }
        self.pending_frames += 1;
        Ok(())
    }

    fn flush(&mut self, source: &Seqpacket, written: &AtomicU64) -> io::Result<()> {
        match &mut self.destination {
            Destination::Stream(stream) => stream.write_all(&self.pending)?,
            Destination::File(file) => {
                retry_while_disk_full(source, || file.append(&self.pending))?
            }
        }
        self.pending.clear();
        written.fetch_add(std::mem::take(&mut self.pending_frames), Ordering::Relaxed);
        Ok(())
    }
}

/// Repeats `attempt` after `ENOSPC` or `EDQUOT`, until the other end of `source` is closed.
fn retry_while_disk_full<T>(
    source: &Seqpacket,
    mut attempt: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    let is_full = |error: &io::Error| {
        [ErrorKind::StorageFull, ErrorKind::QuotaExceeded].contains(&error.kind())
    };
    let mut result = attempt();
    if let Some(error) = result.as_ref().err().filter(|error| is_full(error)) {
        tracing::warn!("the capture loses frames until there is room: {error}");
    }
    while result.as_ref().is_err_and(is_full) && !source.is_hung_up() {
        std::thread::sleep(RETRY_INTERVAL);
        result = attempt();
    }
    result
}

/// What to do with a file that exists when a capture starts.
#[derive(Clone, Copy, PartialEq)]
pub enum ExistingFile {
    /// Rotate it, as if it were full.
    Rotate,
    /// Delete it.
    Replace,
}

/// A file that is rotated to `FILE.1`, `FILE.2` and so on.
struct RotatingFile {
    path: PathBuf,
    file: File,
    /// The length up to the end of the last complete write.
    len: u64,
}

impl RotatingFile {
    /// Renames the existing files one number up and creates a new one, keeping `max_files` in all.
    fn create(path: &Path, max_files: u16) -> io::Result<Self> {
        let numbered = |number: u16| match number {
            0 => path.into(),
            _ => path.with_added_extension(number.to_string()),
        };
        if path.try_exists()? {
            let free = (1..max_files).find(|&number| !numbered(number).exists());
            let last = free.unwrap_or(max_files - 1);
            if last == 0 {
                fs::remove_file(path)?;
            }
            ((0..last).rev()).try_for_each(|n| fs::rename(numbered(n), numbered(n + 1)))?;
        }
        Ok(Self {
            path: path.into(),
            file: open_options().create_new(true).open(path)?,
            len: 0,
        })
    }

    /// Appends all of `bytes` or none, so that the file never ends in the middle of a frame.
    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        if let Err(error) = self.file.write_all_at(bytes, self.len) {
            return (self.file.set_len(self.len).and(Err(error))).context(self.path.display());
        }
        self.len += bytes.len() as u64;
        Ok(())
    }
}

/// Write-only, mode 0600, and no symbolic links.
fn open_options() -> fs::OpenOptions {
    // With `O_CREAT`, fs.protected_fifos refuses another user's FIFO in a shared directory.
    let flags = OFlag::O_NOFOLLOW | OFlag::O_CREAT;
    let mut options = File::options();
    options.write(true).mode(0o600).custom_flags(flags.bits());
    options
}
