//! For tests: sample frames, and layers that check or disturb any queue.

mod checking;
pub mod link_control;
mod lossy;
mod pipes;
pub mod reshape;
mod sample;

pub use checking::{Ledger, Operation};
pub use lossy::{Faults, Lossy};
pub use pipes::simulated_pipes;
pub use sample::{HOST_MAC, Kind, PEER_MAC, Sample, parse_ip, repair_checksum};
