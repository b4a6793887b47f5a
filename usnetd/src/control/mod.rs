//! The server of the control socket, and the state that the forwarder's control thread keeps.
//!
//! The `server` decodes each request. `reports` and `explain` answer those that only ask, and the
//! [`Registry`] carries out those that change something. It holds the tables of `clients`, `interfaces`,
//! `permits` and `captures`, each of which applies its changes to the workers. Whatever needs
//! privileges is requested from the `supervisor`.

mod captures;
mod channels;
mod claims;
mod client;
mod clients;
mod explain;
mod interfaces;
mod permits;
mod registry;
mod reports;
pub(crate) mod server;
mod supervisor;

pub(crate) use channels::ChannelOptions;
pub(crate) use client::FIRST_CLIENT_TOKEN;
pub use client::{Client, ClientId, ClientKind};
pub use interfaces::Nic;
pub use registry::Registry;
pub(crate) use reports::DaemonInfo;

pub(crate) use claims::resolve_pending_binds;
