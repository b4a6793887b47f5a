//! The host's interfaces, addresses and routes, read and changed over rtnetlink, and its ports.

pub(crate) mod dump;
pub(crate) mod netdev;
mod ports;
mod tables;

pub use ports::{ephemeral_ports, reserved_ports};
pub use tables::{Monitor, RouteLookup, Tables, route_request};
