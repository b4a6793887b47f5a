//! Builds new frames, and rewrites existing ones.

pub mod answer;
pub mod nat;
pub(crate) mod neighbour;
pub mod probe;
