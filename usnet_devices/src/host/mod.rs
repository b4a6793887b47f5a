//! The host's interfaces, addresses and routes, read and changed over rtnetlink.

pub(crate) mod dump;
pub(crate) mod link;
mod monitor;
mod tables;

pub use monitor::Monitor;
pub use tables::{RouteLookup, Tables, route_request};
