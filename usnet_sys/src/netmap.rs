//! netmap's device, and the memory that it shares between all of a region's ports.

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use netmap_sys::netmap::{NIOCREGIF, NIOCRXSYNC, NIOCTXSYNC, netmap_if, nmreq};
use nix::errno::Errno;
use parking_lot::Mutex;

use crate::Mapping;

const DEVICE: &str = "/dev/netmap";
/// The size of `struct nmreq`.
pub const REQUEST_LEN: usize = size_of::<nmreq>();

/// The only requests that are made on an open port.
pub const SYNC_REQUESTS: [u64; 2] = [NIOCTXSYNC as u64, NIOCRXSYNC as u64];

pub fn open_device() -> io::Result<OwnedFd> {
    let device = File::options()
        .read(true)
        .write(true)
        .open(DEVICE)
        .map_err(|error| {
            let advice = if error.kind() == io::ErrorKind::NotFound {
                "; load the netmap kernel module"
            } else {
                ""
            };
            io::Error::new(error.kind(), format!("{DEVICE}: {error}{advice}"))
        })?;
    Ok(device.into())
}

/// Binds a descriptor to a port. The kernel writes its answer over `request`.
pub fn register(device: BorrowedFd<'_>, request: &mut [u8; REQUEST_LEN]) -> io::Result<()> {
    // Other commands would take a pointer from the request.
    request[offset_of!(nmreq, nr_cmd)..][..2].fill(0);
    // SAFETY: This request copies one `nmreq` in and out, at any alignment.
    Errno::result(unsafe {
        libc::ioctl(device.as_raw_fd(), NIOCREGIF as _, request.as_mut_ptr())
    })?;
    Ok(())
}

/// Tells the kernel what we did to the transmit or the receive rings, and learns what it did.
pub fn synchronize(device: BorrowedFd<'_>, transmit: bool) -> io::Result<()> {
    let request = if transmit { NIOCTXSYNC } else { NIOCRXSYNC };
    // SAFETY: These requests take no argument.
    match Errno::result(unsafe { libc::ioctl(device.as_raw_fd(), request as _, 0) }) {
        Ok(_) | Err(Errno::EINTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// A mapped region, which the queues of several ports and threads use at once.
///
/// netmap's rule keeps them apart: each buffer is named by one slot, and a slot belongs to whoever
/// has it between `head` and `tail`. **Every process that maps the region is trusted to keep it.**
#[derive(Debug)]
pub struct Region(Mapping);

// SAFETY: Shared words are atomic, and by netmap's rule no two threads touch the same other bytes.
unsafe impl Sync for Region {}

impl std::ops::Deref for Region {
    type Target = Mapping;

    fn deref(&self) -> &Mapping {
        &self.0
    }
}

impl Region {
    pub fn map(device: BorrowedFd<'_>, len: usize) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self(Mapping::shared(device, 0, len)?)))
    }

    /// Copies bytes into a buffer whose slot the caller has.
    #[inline]
    pub fn fill(&self, offset: usize, bytes: &[u8]) {
        let destination = self.0.at(offset, bytes.len());
        // SAFETY: It is in bounds. `bytes` is elsewhere, or a loan, whose buffer no slot names.
        unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), destination.as_ptr(), bytes.len()) }
    }
}

/// Where a region's buffers lie.
#[derive(Clone, Copy, Debug)]
pub struct Buffers {
    pub start: usize,
    pub len: usize,
    pub count: usize,
}

impl Buffers {
    /// `None` for an index out of range, or one of the two that netmap keeps for itself.
    #[inline]
    pub fn offset(&self, index: u32) -> Option<usize> {
        (2..self.count)
            .contains(&(index as usize))
            .then(|| self.start + index as usize * self.len)
    }
}

/// A port's spare buffers. They stay in the kernel's own list, each naming the next in its first
/// word, so that the kernel can free them however this process ends.
#[derive(Debug)]
pub struct Lender {
    region: Arc<Region>,
    buffers: Buffers,
    /// The offset of the word that names the first.
    first: Mutex<usize>,
}

impl Lender {
    /// `port` is the offset of the port's `netmap_if`.
    pub fn new(region: Arc<Region>, buffers: Buffers, port: usize) -> Arc<Self> {
        Arc::new(Self {
            region,
            buffers,
            first: Mutex::new(port + offset_of!(netmap_if, ni_bufs_head)),
        })
    }

    #[inline]
    pub fn lend(self: &Arc<Self>) -> Option<Loan> {
        let first = self.first.lock();
        let index = self.region.word(*first).load(Ordering::Relaxed);
        let offset = self.buffers.offset(index)?;
        self.region.word(*first).store(
            self.region.word(offset).load(Ordering::Relaxed),
            Ordering::Relaxed,
        );
        Some(Loan {
            lender: Arc::clone(self),
            index,
            offset,
        })
    }
}

/// A buffer that no slot names, and that is therefore ours alone. Dropping it makes it a spare.
#[derive(Debug)]
pub struct Loan {
    lender: Arc<Lender>,
    index: u32,
    offset: usize,
}

impl Loan {
    /// Trades buffers with a slot that the caller has. `false` if the slot is in another region,
    /// or names no buffer.
    #[inline]
    pub fn trade(&mut self, region: &Arc<Region>, slot: &AtomicU32) -> bool {
        let index = slot.load(Ordering::Relaxed);
        let Some(offset) = self
            .lender
            .buffers
            .offset(index)
            .filter(|_| Arc::ptr_eq(region, &self.lender.region))
        else {
            return false;
        };
        slot.store(self.index, Ordering::Relaxed);
        (self.index, self.offset) = (index, offset);
        true
    }

    #[inline]
    fn memory(&self) -> *mut [u8] {
        let len = self.lender.buffers.len;
        std::ptr::slice_from_raw_parts_mut(self.lender.region.0.at(self.offset, len).as_ptr(), len)
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: It is in bounds and stays mapped while the lender lives. No slot names it, so
        // neither the kernel nor a process that keeps netmap's rule touches it.
        unsafe { &*self.memory() }
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: As above, and the loan is borrowed mutably.
        unsafe { &mut *self.memory() }
    }
}

impl Drop for Loan {
    #[inline]
    fn drop(&mut self) {
        let (first, region) = (self.lender.first.lock(), &self.lender.region);
        region.word(self.offset).store(
            region.word(*first).load(Ordering::Relaxed),
            Ordering::Relaxed,
        );
        region.word(*first).store(self.index, Ordering::Relaxed);
    }
}
