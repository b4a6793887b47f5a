//! Supplies a stack's large buffers with `mmap`, so that the kernel gets freed ones back.

use parking_lot::Mutex;
use usnet_stack::memory::{Allocator, Pages, Usage};

/// The allocator for a [`MemoryPool`](usnet_stack::memory::MemoryPool).
#[derive(Default)]
pub struct MappedMemory(Mutex<Usage>);

impl Allocator for MappedMemory {
    fn allocate(&self, len: usize) -> Option<Pages> {
        Some(Box::new(usnet_sys::Pages::map_anon(len).ok()?))
    }

    fn trim_heap(&self) {
        usnet_sys::trim_heap();
    }

    fn with_usage(&self, update: &mut dyn FnMut(&mut Usage)) {
        update(&mut self.0.lock());
    }
}
