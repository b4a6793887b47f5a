//! Scaffolding for usnet's tests and fuzz targets. No product crate depends on it.

pub mod frames;
pub mod queues;
