//! The memory budget that all connections share, and the buffers that are charged to it.

mod account;
mod buffer;
mod pool;

pub(crate) use account::Account;
pub(crate) use buffer::{Buffer, MIN_BUFFER_SIZE};
pub(crate) use pool::SHRINK_INTERVAL;
pub use pool::{Allocator, CONNECTION_COST, MemoryPool, Pages, Usage};
