//! Everything below TCP and UDP: interfaces, addresses, routes, neighbours, multicast and DHCP.

mod addresses;
mod dhcp;
mod frames;
mod interface;
mod layer;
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
