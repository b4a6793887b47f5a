//! Queues for tests: wrappers that check or disturb any queue, and simulated devices.

mod checker;
mod hostile_ring;
mod lossy;
mod netmap_pipes;

pub use checker::{Checker, Operation};
pub use hostile_ring::fuzz_ring;
pub use lossy::{Faults, Lossy};
pub use netmap_pipes::simulated_pipes;
