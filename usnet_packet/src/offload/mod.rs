//! A NIC's offloads in software: checksums, segmentation (GSO), merging (GRO), and IP fragments.

pub(crate) mod fit;
mod merge;
pub(crate) mod reassembly;
mod segmentation;
mod tunnel;

pub use fit::{Unfit, fit, partial_checksum, suits};
pub use merge::{absorb_fin, merge};
pub use segmentation::Segmentation;
pub use tunnel::{TunnelSegmentation, complete_inner_checksum};
