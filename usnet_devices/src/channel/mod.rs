//! The channels between the switch and an endpoint.

pub mod ring;
pub mod unix;
