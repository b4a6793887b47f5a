//! Parses and validates frames. Any byte may come from an attacker, so nothing here may panic.

pub(crate) mod dhcp;
pub(crate) mod error;
pub(crate) mod fragment;
pub(crate) mod icmp_error;
pub(crate) mod ip;
mod membership;
pub(crate) mod neighbour;
mod options;
pub(crate) mod packet;
pub(crate) mod transport;
