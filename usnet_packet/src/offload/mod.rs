//! A NIC's offloads in software: checksums, segmentation (GSO), merging (GRO), and IP fragments.

pub(crate) mod capabilities;
mod fit;
mod fragmentation;
mod merge;
pub(crate) mod reassembly;
mod segmentation;
mod unfit;

pub use fit::{fit, partial_checksum, suits};
pub use merge::{absorb_fin, merge};
pub use segmentation::Segmentation;
pub use unfit::Unfit;
