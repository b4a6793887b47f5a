//! The owner file, which tells the next forwarder which stack has each TCP connection.
//!
//! The workers map it and write each change at once, so it is up to date however they end. It is an
//! array of 64-byte records. The first is [`MAGIC`]. Each of the others is unused, or holds its kind, the
//! uid, the stack's number and the [tuple](Tuple::tcp_bytes).

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use nix::fcntl::{FallocateFlags, fallocate};
use usnet_packet::{Side, Tuple};
use usnet_sys::{Context, Mapping};

use super::private_file;
use crate::switch::{MAX_FLOWS, OwnerStore, Stack};

const RECORD_LEN: usize = 64;
const MAGIC: &[u8] = b"usnetd connection owners, format 1\n";
const MAX_LEN: usize = (1 + MAX_FLOWS) * RECORD_LEN;
/// How much the file grows at a time.
const GROWTH: usize = 256 << 10;

/// A record's kind is one more than its index here. Zero means unused.
const KINDS: [Option<Side>; 3] = [None, Some(Side::Wire), Some(Side::Kernel)];

/// The supervisor's view of the file, whose contents it does not trust.
#[derive(PartialEq)]
pub(crate) struct OwnerFile(PathBuf);

impl OwnerFile {
    pub(crate) fn beside(control_socket: &Path) -> Self {
        Self(control_socket.with_added_extension("owners"))
    }

    /// The file that an earlier forwarder has left.
    pub(crate) fn open(&self) -> Option<File> {
        private_file::open(&self.0).ok()
    }

    /// Creates the next forwarder's file. It gets its name from [`Self::commit`].
    pub(crate) fn create(&self) -> io::Result<File> {
        let path = self.temporary();
        let _ = fs::remove_file(&path);
        let mut options = File::options();
        options.read(true).write(true).create_new(true).mode(0o600);
        let created = options
            .open(&path)
            .and_then(|mut file| file.write_all(MAGIC).map(|()| file));
        created.context(path.display())
    }

    /// Replaces the earlier file, once the new forwarder has copied its records.
    pub(crate) fn commit(&self) -> io::Result<()> {
        fs::rename(self.temporary(), &self.0).context(self.0.display())
    }

    /// Removes the file, unless running services have connections that a later daemon could continue.
    pub(crate) fn remove_if_empty(&self) {
        if self
            .open()
            .is_none_or(|file| records(file).next().is_none())
        {
            self.remove();
        }
    }

    pub(crate) fn remove(&self) {
        let _ = fs::remove_file(&self.0);
    }

    fn temporary(&self) -> PathBuf {
        self.0.with_added_extension("new")
    }
}

/// The connections in a file. One of another format has none.
pub(crate) fn records(file: File) -> impl Iterator<Item = (Tuple, Stack)> {
    let mut reader = BufReader::with_capacity(GROWTH, file.take(MAX_LEN as u64));
    let mut all = std::iter::from_fn(move || {
        let mut record = [0; RECORD_LEN];
        reader.read_exact(&mut record).ok().map(|()| record)
    });
    let is_known = all.next().is_some_and(|first| first.starts_with(MAGIC));
    all.take_while(move |_| is_known).filter_map(|record| {
        let (&kind, rest) = record.split_first_chunk()?;
        let &relay = KINDS.get((u32::from_ne_bytes(kind) as usize).checked_sub(1)?)?;
        let (&user, rest) = rest.split_first_chunk()?;
        let (&id, rest) = rest.split_first_chunk()?;
        let (user, id) = (u32::from_le_bytes(user), u64::from_le_bytes(id));
        Some((
            Tuple::from_tcp_bytes(rest.first_chunk()?)?,
            Stack { user, id, relay },
        ))
    })
}

/// One worker's records, which alternate with those of the other workers.
#[derive(Debug)]
pub(crate) struct OwnerWriter {
    file: Arc<File>,
    mapping: Mapping,
    worker: usize,
    workers: usize,
    /// How much of the file has storage. A write beyond that could raise SIGBUS.
    allocated: usize,
    has_warned: bool,
}

impl OwnerWriter {
    pub(crate) fn new(file: Arc<File>, worker: usize, workers: usize) -> io::Result<Self> {
        Ok(Self {
            mapping: Mapping::shared(file.as_fd(), 0, MAX_LEN)?,
            file,
            worker,
            workers,
            allocated: 0,
            has_warned: false,
        })
    }

    #[cold]
    fn grow_beyond(&mut self, offset: usize) {
        let end = (offset + 1).next_multiple_of(GROWTH).min(MAX_LEN);
        let (start, len) = (self.allocated as _, (end - self.allocated) as _);
        match fallocate(&self.file, FallocateFlags::empty(), start, len) {
            Ok(()) => self.allocated = end,
            Err(error) if !std::mem::replace(&mut self.has_warned, true) => {
                tracing::warn!(
                    "the owner file cannot grow ({error}); a restart may lose connections"
                );
            }
            Err(_) => {}
        }
    }
}

impl OwnerStore for OwnerWriter {
    fn set(&mut self, index: usize, record: Option<(&Tuple, Stack)>) {
        let offset = (1 + index * self.workers + self.worker) * RECORD_LEN;
        if (self.allocated..MAX_LEN).contains(&offset) && record.is_some() {
            self.grow_beyond(offset);
        }
        if offset >= self.allocated {
            return;
        }
        // The kind is set last, so a worker that is killed leaves no half of a new record.
        if let Some((tuple, stack)) = record {
            self.mapping.write(offset + 4, &stack.user.to_le_bytes());
            self.mapping.write(offset + 8, &stack.id.to_le_bytes());
            self.mapping.write(offset + 16, &tuple.tcp_bytes());
        }
        let index = record.and_then(|(_, stack)| KINDS.iter().position(|&it| it == stack.relay));
        let kind = index.map_or(0, |index| index as u32 + 1);
        (self.mapping.word(offset)).store(kind, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use usnet_packet::protocol::TCP;

    use super::*;

    #[test]
    fn the_next_forwarder_reads_what_all_workers_have_left() {
        let directory = tempfile::tempdir().unwrap();
        let owners = OwnerFile::beside(&directory.path().join("control"));
        let file = Arc::new(owners.create().unwrap());
        let mut writers = [0, 1].map(|it| OwnerWriter::new(Arc::clone(&file), it, 2).unwrap());
        let [v4, v6] = ["198.51.100.1", "2001:db8::1"].map(|address| {
            let address = address.parse().unwrap();
            Tuple::new(TCP, (address, 40_001), (address, 443))
        });
        let stack = Stack {
            user: 1000,
            id: u64::MAX,
            relay: Some(Side::Kernel),
        };
        writers[0].set(0, Some((&v4, stack)));
        writers[1].set(0, Some((&v4, stack)));
        writers[1].set(0, None);
        writers[1].set(MAX_FLOWS / 16, Some((&v6, stack)));
        writers[0].set(MAX_FLOWS, Some((&v6, stack)));
        assert!(owners.open().is_none());
        owners.commit().unwrap();
        owners.remove_if_empty();
        assert_eq!(
            Vec::from_iter(records(owners.open().unwrap())),
            [(v4, stack), (v6, stack)]
        );

        writers[0].set(0, None);
        writers[1].set(MAX_FLOWS / 16, None);
        owners.remove_if_empty();
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 0);
    }
}
