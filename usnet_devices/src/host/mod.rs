//! The host's interfaces, addresses and routes, read and changed over rtnetlink.

pub(crate) mod dump;
pub(crate) mod netdev;
mod tables;

pub use tables::{Monitor, RouteLookup, Tables, route_request};
