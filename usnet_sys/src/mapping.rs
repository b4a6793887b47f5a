//! Memory that another process or the kernel may change at any time.

use std::ffi::CStr;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::atomic::AtomicU32;

use memmap2::{MmapOptions, MmapRaw};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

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
pub struct Mapping(MmapRaw);

impl Mapping {
    /// Maps part of a file or device.
    pub fn shared(file: BorrowedFd<'_>, offset: u64, len: usize) -> io::Result<Self> {
        let mapping = MmapOptions::new().offset(offset).len(len).map_raw(&file);
        mapping.map(Self)
    }

    /// The length in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.len()
    }

    /// A pointer to `len` bytes at `offset`, after checking the bounds.
    #[inline]
    pub(crate) fn at(&self, offset: usize, len: usize) -> *mut u8 {
        let is_inside = offset <= self.size() && len <= self.size() - offset;
        assert!(is_inside, "outside the mapping");
        self.0.as_mut_ptr().wrapping_add(offset)
    }

    /// The atomic word at `offset`, which must be a multiple of four.
    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU32 {
        let word = self.at(offset, 4).cast::<AtomicU32>();
        assert!(word.is_aligned());
        // SAFETY: It is in bounds, aligned and mapped for as long as `self` is borrowed. Every bit
        // pattern is valid, and an atomic may change behind a shared reference.
        unsafe { &*word }
    }

    /// Copies bytes out.
    #[inline(always)]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        let source = self.at(offset, bytes.len());
        // SAFETY: The source is in bounds, and cannot overlap `bytes` since no reference to the
        // mapping's bytes exists. Whatever another process writes meanwhile is a valid `u8`.
        unsafe { copy(source, bytes.as_mut_ptr(), bytes.len()) }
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
        unsafe { copy(bytes.as_ptr(), destination, bytes.len()) }
    }
}

/// Copies a short frame as two overlapping blocks of fixed size, which is faster than calling
/// `memcpy`.
#[inline(always)]
unsafe fn copy(source: *const u8, destination: *mut u8, len: usize) {
    // SAFETY: Each block below lies within the `len` bytes.
    let block = |at, len| unsafe {
        ptr::copy_nonoverlapping(source.wrapping_add(at), destination.wrapping_add(at), len)
    };
    match len {
        32..=64 => _ = (block(0, 32), block(len - 32, 32)),
        65..=128 => _ = (block(0, 64), block(len - 64, 64)),
        _ => block(0, len),
    }
}
