//! Builds frames for tests, valid or deliberately malformed.

pub mod link_control;
pub mod reshape;
mod sample;

pub use sample::{HOST_MAC, Kind, PEER_MAC, Sample, parse_ip, repair_checksum};
