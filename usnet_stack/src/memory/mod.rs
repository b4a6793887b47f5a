//! The memory budget that all connections share, and the buffers that are charged to it.

mod account;
mod buffer;
mod pool;

pub(super) use account::Account;
pub(super) use buffer::{Buffer, MIN_BUFFER_SIZE};
#[cfg(test)]
pub(super) use pool::CONNECTION_COST;
pub(super) use pool::{MemoryPool, SHRINK_INTERVAL};
