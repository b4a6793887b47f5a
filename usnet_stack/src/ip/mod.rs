//! Everything below TCP and UDP: links, addresses, routes, neighbours, multicast and DHCP.

mod addresses;
mod dhcp;
mod frames;
mod layer;
mod link;
mod multicast;
mod neighbours;
mod output;
mod routing;
mod transmit;

pub use addresses::{Addressing, HostTables, Subnets};
pub use frames::OutgoingSegment;
pub use layer::IpLayer;
pub use output::Output;
pub use routing::{RouteDecision, RouteQuery};
pub use transmit::TransmitQueue;
