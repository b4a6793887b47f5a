//! Private memory that returns to the kernel when it is dropped. Freed heap memory may not.

use std::ops::{Deref, DerefMut};
use std::{io, slice};

use crate::Mapping;

/// An anonymous mapping, zero at first. A page uses memory only once it is written.
#[derive(Debug)]
pub struct Pages(Mapping);

impl Pages {
    /// Maps `len` bytes.
    pub fn new(len: usize) -> io::Result<Self> {
        Mapping::anonymous(len).map(Self)
    }
}

impl Deref for Pages {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        let len = self.0.size();
        // SAFETY: The mapping is private, initialised and never lent, so only a borrow of `self`
        // reaches its bytes.
        unsafe { slice::from_raw_parts(self.0.at(0, len).as_ptr(), len) }
    }
}

impl DerefMut for Pages {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        let len = self.0.size();
        // SAFETY: As above, and this borrow is exclusive.
        unsafe { slice::from_raw_parts_mut(self.0.at(0, len).as_ptr(), len) }
    }
}
