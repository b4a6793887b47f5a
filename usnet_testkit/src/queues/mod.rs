//! Queues for tests: wrappers that check or disturb any queue, and simulated devices.

mod checker;
mod lossy;
mod netmap_pipes;

pub use checker::{Checker, Operation};
pub use lossy::{Faults, Lossy};
pub use netmap_pipes::simulated_pipes;
