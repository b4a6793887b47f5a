//! Memory that another process or the kernel may change at any time.

use std::ffi::CStr;
use std::io;
use std::num::NonZeroUsize;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU32;

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

/// Creates a memfd whose size is sealed. Shrinking it would send SIGBUS to whoever has it mapped.
pub fn sealed_memory(name: &CStr, len: u64) -> io::Result<OwnedFd> {
    let file = memfd_create(name, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?;
    let file = std::fs::File::from(file);
    file.set_len(len)?;
    let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
    fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
    Ok(file.into())
}

/// A mapping that is accessed only through atomics and copies.
///
/// No reference to its plain bytes is ever formed, so a concurrent writer can garble a copy but
/// cannot change a value after it was checked. Every access is bounds-checked and panics on
/// failure, so callers must mask or check any offset that another process chose.
#[derive(Debug)]
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: The value owns its range of addresses, which is tied to no thread.
unsafe impl Send for Mapping {}

impl Mapping {
    const ACCESS: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

    /// Maps part of a file or device.
    pub fn shared(file: BorrowedFd<'_>, offset: u64, len: usize) -> io::Result<Self> {
        let size = NonZeroUsize::new(len).ok_or(io::ErrorKind::InvalidInput)?;
        let offset = offset.try_into().map_err(|_| io::ErrorKind::InvalidInput)?;
        // SAFETY: The kernel picks an unused address, so no existing memory is affected.
        let start = unsafe { mmap(None, size, Self::ACCESS, MapFlags::MAP_SHARED, file, offset) }?;
        Ok(Self {
            start: start.cast(),
            len,
        })
    }

    /// Maps fresh zeroed memory.
    pub(super) fn anonymous(len: usize) -> io::Result<Self> {
        let size = NonZeroUsize::new(len).ok_or(io::ErrorKind::InvalidInput)?;
        // SAFETY: As above.
        let start = unsafe { mmap_anonymous(None, size, Self::ACCESS, MapFlags::MAP_PRIVATE) }?;
        Ok(Self {
            start: start.cast(),
            len,
        })
    }

    /// The length in bytes.
    pub fn size(&self) -> usize {
        self.len
    }

    /// A pointer to `len` bytes at `offset`, after checking the bounds.
    #[inline]
    pub(crate) fn at(&self, offset: usize, len: usize) -> NonNull<u8> {
        assert!(
            offset <= self.len && len <= self.len - offset,
            "outside the mapping"
        );
        // SAFETY: `offset` is within the mapping or at its end.
        unsafe { self.start.add(offset) }
    }

    /// The atomic word at `offset`, which must be a multiple of four.
    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU32 {
        let word = self.at(offset, 4).cast::<AtomicU32>();
        assert!(word.is_aligned());
        // SAFETY: It is in bounds, aligned and mapped for as long as `self` is borrowed. Every bit
        // pattern is valid, and an atomic may change behind a shared reference.
        unsafe { word.as_ref() }
    }

    /// Copies bytes out.
    #[inline(always)]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        let source = self.at(offset, bytes.len());
        // SAFETY: The source is in bounds, and cannot overlap `bytes` since no reference to the
        // mapping's bytes exists. Whatever another process writes meanwhile is a valid `u8`.
        unsafe { copy(source.as_ptr(), bytes.as_mut_ptr(), bytes.len()) }
    }

    /// Copies `N` bytes out.
    #[inline]
    pub fn read_array<const N: usize>(&self, offset: usize) -> [u8; N] {
        let mut bytes = [0; N];
        self.read(offset, &mut bytes);
        bytes
    }

    /// Copies bytes in.
    #[inline(always)]
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        let destination = self.at(offset, bytes.len());
        // SAFETY: As for `read`, and `&mut self` rules out a live reference from `word`.
        unsafe { copy(bytes.as_ptr(), destination.as_ptr(), bytes.len()) }
    }
}

/// Copies a short frame as two overlapping blocks of fixed size, which is faster than calling
/// `memcpy`.
#[inline(always)]
unsafe fn copy(source: *const u8, destination: *mut u8, len: usize) {
    // SAFETY: Each piece below lies within the `len` bytes.
    let piece = |start, len| unsafe {
        ptr::copy_nonoverlapping(
            source.wrapping_add(start),
            destination.wrapping_add(start),
            len,
        )
    };
    match len {
        32..=64 => _ = (piece(0, 32), piece(len - 32, 32)),
        65..=128 => _ = (piece(0, 64), piece(len - 64, 64)),
        _ => piece(0, len),
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: The range is ours alone, and nothing borrowed from it outlives `self`.
        let _ = unsafe { munmap(self.start.cast(), self.len) };
    }
}
