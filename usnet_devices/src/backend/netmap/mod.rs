//! netmap ports as queues: a NIC, its host rings, a pipe or a VALE port.
//!
//! Ports in one memory region pass a frame on by swapping buffers. A process that can map one of
//! them can read and write the buffers of all, so a pipe is for trusted endpoints only.

mod driver;
mod memory;
mod port;
mod queues;
mod ring;

pub use driver::Driver;
pub use memory::{Memory, open};
pub use port::{PortKind, Registration};
pub(crate) use port::{PortOptions, parse_name};

/// Checks that netmap's device can be opened. The error says what is missing.
pub fn check_available() -> std::io::Result<()> {
    usnet_sys::netmap::open_device().map(drop)
}
