//! The ioctls of network devices: a NIC's offloads, TAPs, netmap and VFIO.

pub mod ethtool;
pub mod netmap;
pub mod tap;
pub mod vfio;
