//! Everything below TCP and UDP: interfaces, addresses, routes, neighbours, multicast and DHCP.

mod addresses;
mod dhcp;
mod frames;
mod interface;
mod layer;
mod multicast;
mod neighbours;
mod output;
mod path_mtus;
mod route_cache;
mod routing;
mod transmit;

pub use addresses::{Addressing, HostAddresses, Subnets};
pub use frames::OutgoingSegment;
pub(crate) use frames::SplitFrame;
pub use layer::IpLayer;
pub use output::Output;
pub use path_mtus::PathMtus;
pub use route_cache::{RouteAnswer, RouteCache};
pub use routing::RouteDecision;
pub use transmit::TransmitQueue;
pub(crate) use transmit::Transmitter;
