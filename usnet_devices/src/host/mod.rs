//! The host's interfaces, addresses, routes, neighbours and sysctls, as the kernel reports them.

pub(crate) mod dump;
pub mod limitations;
mod monitor;
pub(crate) mod namespace;
pub mod neighbours;
pub(crate) mod netdev;
mod routes;
mod rss;
mod sysctls;
mod tables;

pub use monitor::{Change, Monitor};
pub use routes::Router;
pub use rss::rss_for;
pub use sysctls::{congestion_sysctls, ephemeral_ports, reserved_ports, sysctl};
pub use tables::{PolicyRules, Tables};
