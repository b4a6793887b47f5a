//! Writes a capture to a stream, or to files that are rotated.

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
use usnet_sys::{Context, Seqpacket};

use super::encoder::Encoder;
use super::record::MAX_MESSAGE_LEN;
use super::{Options, Record};

/// How often a full disk is tried again.
const RETRY: Duration = Duration::from_millis(250);

/// The end that records are read from, and the one for the forwarder. About 4 MiB fit between them.
pub fn channel() -> io::Result<(Seqpacket, OwnedFd)> {
    let (source, outlet) = Seqpacket::pair()?;
    // Without the right to that, the host's default size has to do.
    let _ = usnet_devices::channel::unix::enlarge_send_buffer(outlet.as_fd());
    Ok((source, outlet.into()))
}

/// What becomes of a file that is there already.
#[derive(Clone, Copy, PartialEq)]
pub enum Earlier {
    /// It is rotated away, as a full one would be.
    Kept,
    /// It is removed.
    Replaced,
}

/// Where a capture goes.
pub struct Writer {
    options: Options,
    file: File,
    /// Of a regular file: its path, and its length up to the last whole frame.
    place: Option<(PathBuf, u64)>,
    encoder: Encoder,
    /// Encoded and not yet written, and how many frames that is.
    pending: (Vec<u8>, u64),
}

impl Writer {
    /// Writes to a pipe or whatever else is open already, with no limit on the size.
    pub fn to_stream(file: File, options: Options) -> io::Result<Self> {
        let mut start = Vec::new();
        Ok(Self {
            encoder: Encoder::begin(&options, &mut start)?,
            pending: (start, 0),
            options,
            file,
            place: None,
        })
    }

    /// Writes to a new file that only its owner can read, or to the FIFO or device at `path`.
    pub fn to_path(path: &Path, options: Options, earlier: Earlier) -> io::Result<Self> {
        let open = || match fs::symlink_metadata(path) {
            // It would hold other users' traffic, and in a shared directory anyone can make a link.
            Ok(old) if old.is_symlink() => Err(io::Error::other("it is a symbolic link")),
            Ok(old) if !old.is_file() => Self::to_stream(open(path, false)?, options),
            old => {
                let is_kept = earlier == Earlier::Kept && old.is_ok_and(|old| old.len() > 0);
                let file = rotate(path, if is_kept { options.max_files } else { 1 })?;
                Ok(Self {
                    place: Some((path.into(), 0)),
                    ..Self::to_stream(file, options)?
                })
            }
        };
        open().context(path.display())
    }

    /// Writes what comes from `source` until that ends, or `most` frames are `written`. While the
    /// disk is full nothing is read, so that the forwarder counts what is lost.
    pub fn copy(&mut self, source: &Seqpacket, most: u64, written: &AtomicU64) -> io::Result<()> {
        let (mut buffer, mut left) = (vec![0; MAX_MESSAGE_LEN], most);
        loop {
            self.flush(source, written)?;
            if left == 0 {
                return Ok(());
            }
            let mut message = match recv(source.as_fd().as_raw_fd(), &mut buffer, MsgFlags::empty())
            {
                Ok(0) => return Ok(()),
                Err(Errno::EINTR) => continue,
                length => &buffer[..length?],
            };
            while let Some(record) = Record::take_from(&mut message).filter(|_| left > 0) {
                self.add(&record, source, written)?;
                left -= 1;
            }
        }
    }

    fn add(
        &mut self,
        record: &Record<'_>,
        source: &Seqpacket,
        written: &AtomicU64,
    ) -> io::Result<()> {
        let before = self.pending.0.len();
        self.encoder.add(record, &mut self.pending.0)?;
        if let Some((path, length)) = &self.place
            && length + self.pending.0.len() as u64 > self.options.max_size
        {
            let (path, files) = (path.clone(), self.options.max_files);
            self.pending.0.truncate(before);
            self.flush(source, written)?;
            self.file = patiently(source, || rotate(&path, files)).context(path.display())?;
            self.place = Some((path, 0));
            self.encoder = Encoder::begin(&self.options, &mut self.pending.0)?;
            self.encoder.add(record, &mut self.pending.0)?;
        }
        self.pending.1 += 1;
        Ok(())
    }

    fn flush(&mut self, source: &Seqpacket, written: &AtomicU64) -> io::Result<()> {
        let (bytes, frames) = &mut self.pending;
        match &mut self.place {
            None => self.file.write_all(bytes)?,
            Some((path, length)) => {
                // Whenever it ends, the file ends with a whole frame.
                let append = || {
                    let outcome = self.file.write_all_at(bytes, *length);
                    outcome.or_else(|error| self.file.set_len(*length).and(Err(error)))
                };
                patiently(source, append).context(path.display())?;
                *length += bytes.len() as u64;
            }
        }
        bytes.clear();
        written.fetch_add(std::mem::take(frames), Ordering::Relaxed);
        Ok(())
    }
}

/// Tries again while the disk is full, for as long as the capture lasts.
fn patiently<T>(source: &Seqpacket, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let is_full = |error: &io::Error| {
        [ErrorKind::StorageFull, ErrorKind::QuotaExceeded].contains(&error.kind())
    };
    let mut outcome = attempt();
    if let Some(error) = outcome.as_ref().err().filter(|error| is_full(error)) {
        tracing::warn!("the capture loses frames until there is room: {error}");
    }
    while outcome.as_ref().is_err_and(is_full) && !source.is_hung_up() {
        std::thread::sleep(RETRY);
        outcome = attempt();
    }
    outcome
}

fn open(path: &Path, is_new: bool) -> io::Result<File> {
    // With `O_CREAT` the kernel refuses another user's FIFO in a shared directory.
    let flags = OFlag::O_NOFOLLOW | OFlag::O_CREAT;
    let mut options = File::options();
    options.write(true).create_new(is_new).mode(0o600);
    options.custom_flags(flags.bits()).open(path)
}

/// Moves each file one number up, so that there are `files` with the new one that it returns.
fn rotate(path: &Path, files: u16) -> io::Result<File> {
    let numbered = |number: u16| match number {
        0 => path.into(),
        _ => path.with_added_extension(number.to_string()),
    };
    if path.try_exists()? {
        let last = (1..files).find(|&number| !numbered(number).exists());
        match last.unwrap_or(files - 1) {
            0 => fs::remove_file(path)?,
            last => ((0..last).rev()).try_for_each(|n| fs::rename(numbered(n), numbered(n + 1)))?,
        }
    }
    open(path, true)
}
