//! A capture file that is rotated to `FILE.1`, `FILE.2` and so on.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;
use usnet_sys::Context;

/// What to do with a file that exists when a capture starts.
#[derive(Clone, Copy, PartialEq)]
pub enum ExistingFile {
    /// Rotate it, as if it were full.
    Rotate,
    /// Delete it.
    Replace,
}

pub(super) struct RotatingFile {
    path: PathBuf,
    file: File,
    /// The length up to the end of the last complete write.
    len: u64,
}

impl RotatingFile {
    /// Renames the existing files one number up and creates a new one, keeping `max_files` in all.
    pub(super) fn create(path: &Path, max_files: u16) -> io::Result<Self> {
        let numbered = |number: u16| match number {
            0 => path.into(),
            _ => path.with_added_extension(number.to_string()),
        };
        if path.try_exists()? {
            let free = (1..max_files).find(|&number| !numbered(number).exists());
            match free.unwrap_or(max_files - 1) {
                0 => fs::remove_file(path)?,
                last => {
                    ((0..last).rev()).try_for_each(|n| fs::rename(numbered(n), numbered(n + 1)))?
                }
            }
        }
        Ok(Self {
            path: path.into(),
            file: open_options().create_new(true).open(path)?,
            len: 0,
        })
    }

    pub(super) fn len(&self) -> u64 {
        self.len
    }

    pub(super) fn rotate(&mut self, max_files: u16) -> io::Result<()> {
        *self = Self::create(&self.path, max_files).context(self.path.display())?;
        Ok(())
    }

    /// Appends all of `bytes` or none, so that the file never ends in the middle of a frame.
    pub(super) fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        if let Err(error) = self.file.write_all_at(bytes, self.len) {
            return (self.file.set_len(self.len).and(Err(error))).context(self.path.display());
        }
        self.len += bytes.len() as u64;
        Ok(())
    }
}

/// Write-only, mode 0600, and no symbolic links.
pub(super) fn open_options() -> fs::OpenOptions {
    // With `O_CREAT`, fs.protected_fifos refuses another user's FIFO in a shared directory.
    let flags = OFlag::O_NOFOLLOW | OFlag::O_CREAT;
    let mut options = File::options();
    options.write(true).mode(0o600).custom_flags(flags.bits());
    options
}
