//! Frame buffers: who owns one, where it is recycled, and how frames are batched.

pub(crate) mod batch;
pub(crate) mod frame;
pub(crate) mod pool;
