//! Supplies the stack's large buffers with `mmap`, so that the kernel gets freed ones back.

use parking_lot::Mutex;
use usnet_stack::memory::{Allocator, Pages, Usage};

#[derive(Default)]
pub(super) struct MappedMemory(Mutex<Usage>);

impl Allocator for MappedMemory {
    fn allocate(&self, len: usize) -> Option<Pages> {
        Some(Box::new(usnet_sys::Pages::map_anon(len).ok()?))
    }

    fn with_usage(&self, update: &mut dyn FnMut(&mut Usage)) {
        update(&mut self.0.lock());
    }
}
