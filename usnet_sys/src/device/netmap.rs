//! netmap's ioctls, and the memory region that its ports share.

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use netmap_sys::netmap::{NIOCREGIF, NIOCRXSYNC, NIOCTXSYNC, netmap_if, nmreq};
use nix::errno::Errno;
use parking_lot::Mutex;

use crate::Mapping;

const DEVICE: &str = "/dev/netmap";
/// The size of `struct nmreq`.
pub const REQUEST_LEN: usize = size_of::<nmreq>();

/// The only ioctls that are made on an open port, for a seccomp filter to allow.
pub const SYNC_REQUESTS: [u64; 2] = [NIOCTXSYNC as u64, NIOCRXSYNC as u64];

/// Opens `/dev/netmap`.
pub fn open_device() -> io::Result<OwnedFd> {
    let device = File::options().read(true).write(true).open(DEVICE);
    device.map(Into::into).map_err(|error| {
        let advice = match error.kind() {
            io::ErrorKind::NotFound => "; load the netmap kernel module",
            _ => "",
        };
        io::Error::new(error.kind(), format!("{DEVICE}: {error}{advice}"))
    })
}

/// `NIOCREGIF`: binds a descriptor to a port. The kernel overwrites `request` with its reply.
pub fn register(device: BorrowedFd<'_>, request: &mut [u8; REQUEST_LEN]) -> io::Result<()> {
    // Other commands would take a pointer from the request.
    request[offset_of!(nmreq, nr_cmd)..][..2].fill(0);
    // SAFETY: This request copies one `nmreq` in and out, at any alignment.
    let result = unsafe { libc::ioctl(device.as_raw_fd(), NIOCREGIF as _, request.as_mut_ptr()) };
    Ok(Errno::result(result).map(drop)?)
}

/// `NIOCTXSYNC` or `NIOCRXSYNC`: exchanges slots with the kernel on the transmit or receive rings.
pub fn synchronize(device: BorrowedFd<'_>, transmit: bool) -> io::Result<()> {
    let request = if transmit { NIOCTXSYNC } else { NIOCRXSYNC };
    // SAFETY: These requests take no argument.
    match Errno::result(unsafe { libc::ioctl(device.as_raw_fd(), request as _, 0) }) {
        Ok(_) | Err(Errno::EINTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// A mapped netmap region, which several ports, threads and processes use at once.
///
/// # Trust
///
/// Memory safety here rests on netmap's ownership rule, which no type can enforce: each buffer is
/// named by exactly one slot or one entry of the spare list, and a slot belongs to the side that
/// has it between `head` and `tail`. **Every process that maps the region, and every caller of
/// [`Self::fill`], [`Mapping::word`] and [`OwnedBuffer::swap`], is trusted to keep that rule.**
/// Whoever breaks it can change bytes behind a `&[u8]` from [`OwnedBuffer::bytes`], even after a
/// parser has checked them. Accesses through this type stay inside the mapping in any case.
#[derive(Debug, derive_more::Deref)]
pub struct Region(Mapping);

impl Region {
    /// Maps the first `len` bytes of the region of a registered port.
    pub fn map(device: BorrowedFd<'_>, len: usize) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self(Mapping::shared(device, 0, len)?)))
    }

    /// Copies bytes into a buffer. The caller must own the slot that names it.
    #[inline]
    pub fn fill(&self, offset: usize, bytes: &[u8]) {
        let destination = self.0.at(offset, bytes.len());
        // SAFETY: The destination is in bounds. `bytes` lies outside the region or in an
        // `OwnedBuffer`, which no slot names, so the two do not overlap.
        unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), destination, bytes.len()) }
    }
}

/// Where a region's buffers lie.
#[derive(Clone, Copy, Debug)]
pub struct Buffers {
    /// The offset of buffer 0.
    pub start: usize,
    /// The length of each buffer.
    pub len: usize,
    /// The number of buffers.
    pub count: usize,
}

impl Buffers {
    /// A buffer's offset in the region. `None` if the index is out of range, or is one of the two
    /// that netmap reserves.
    #[inline]
    pub fn offset(&self, index: u32) -> Option<usize> {
        let is_valid = (2..self.count).contains(&(index as usize));
        is_valid.then(|| self.start + index as usize * self.len)
    }
}

/// A port's extra buffers. They stay in the kernel's linked list (`ni_bufs_head`), so that the
/// kernel can free them however this process ends. Each buffer's first word is the next one's
/// index.
#[derive(Debug)]
pub struct SpareBuffers {
    region: Arc<Region>,
    buffers: Buffers,
    /// The offset of the list's head. The lock guards the whole list.
    first: Mutex<usize>,
}

impl SpareBuffers {
    /// `port` is the offset of the port's `netmap_if`.
    pub fn new(region: Arc<Region>, buffers: Buffers, port: usize) -> Arc<Self> {
        Arc::new(Self {
            region,
            buffers,
            first: Mutex::new(port + offset_of!(netmap_if, ni_bufs_head)),
        })
    }

    /// Takes a buffer from the list, unless that is empty.
    #[inline]
    pub fn take(self: &Arc<Self>) -> Option<OwnedBuffer> {
        let first = self.first.lock();
        let head = self.region.word(*first);
        let index = head.load(Relaxed);
        let offset = self.buffers.offset(index)?;
        head.store(self.region.word(offset).load(Relaxed), Relaxed);
        Some(OwnedBuffer {
            spares: Arc::clone(self),
            index,
            offset,
        })
    }
}

/// A buffer that no slot names, so nobody else uses it. Dropping it returns it to the spare list.
#[derive(Debug)]
pub struct OwnedBuffer {
    spares: Arc<SpareBuffers>,
    index: u32,
    offset: usize,
}

impl OwnedBuffer {
    /// Swaps buffers with a slot that the caller owns; `slot` is its `buf_idx`. Returns `false` if
    /// the slot is in another region or names no valid buffer.
    #[inline]
    pub fn swap(&mut self, region: &Arc<Region>, slot: &AtomicU32) -> bool {
        let index = slot.load(Relaxed);
        let is_same_region = Arc::ptr_eq(region, &self.spares.region);
        let Some(offset) = self.spares.buffers.offset(index).filter(|_| is_same_region) else {
            return false;
        };
        slot.store(self.index, Relaxed);
        (self.index, self.offset) = (index, offset);
        true
    }

    #[inline]
    fn memory(&self) -> *mut [u8] {
        let len = self.spares.buffers.len;
        std::ptr::slice_from_raw_parts_mut(self.spares.region.0.at(self.offset, len), len)
    }

    /// The whole buffer.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: The buffer is in bounds, and `self` keeps the region mapped. No slot names it, so
        // neither the kernel nor a process that keeps netmap's rule touches it.
        unsafe { &*self.memory() }
    }

    /// The whole buffer, for writing.
    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: As above, and `self` is borrowed mutably.
        unsafe { &mut *self.memory() }
    }
}

impl Drop for OwnedBuffer {
    #[inline]
    fn drop(&mut self) {
        let (first, region) = (self.spares.first.lock(), &self.spares.region);
        let next = region.word(*first).load(Relaxed);
        region.word(self.offset).store(next, Relaxed);
        region.word(*first).store(self.index, Relaxed);
    }
}
