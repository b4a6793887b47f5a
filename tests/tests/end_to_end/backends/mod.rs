//! What is particular to one way of taking a NIC over.

pub(crate) mod hooks;
pub(crate) mod macvtap;
pub(crate) mod netmap;
pub(crate) mod virtio;
