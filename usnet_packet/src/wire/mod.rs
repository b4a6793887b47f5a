//! Header formats, addresses and checksums, which parsing and building share.

pub mod checksum;
pub(crate) mod ethernet;
pub(crate) mod field;
pub(crate) mod ip;
pub(crate) mod tcp;
pub(crate) mod tuple;
pub(crate) mod vlan;
