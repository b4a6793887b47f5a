//! The ioctls of network devices: a NIC's offloads, TAPs and netmap.

pub mod ethtool;
pub mod netmap;
pub mod tap;
