//! Scaffolding for usnet's tests and fuzz targets. No product crate depends on it.

#![forbid(unsafe_code)]

mod choices;
pub mod frames;
#[cfg(feature = "daemon")]
pub mod fuzz_control;
#[cfg(feature = "daemon")]
pub mod fuzz_switch;
pub mod queues;
pub mod stack;
#[cfg(feature = "daemon")]
pub mod switch_fixture;
pub mod virtio;
