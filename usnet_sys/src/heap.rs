//! The C library's heap.

/// Returns its free pages to the kernel. glibc keeps those that lie between allocations; musl does not.
pub fn trim_heap() {
    // SAFETY: It takes no pointer, and leaves every allocation alone.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
