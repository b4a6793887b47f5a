//! The server of the control socket, and the state that the forwarder's control thread keeps.
//!
//! `server` decodes each request. The [`Registry`] carries out those that change something, and
//! `reports` and `explain` answer those that only ask. The registry is made of one type for each of
//! `clients`, `interfaces`, `channels`, `claims`, `permits` and `captures`. These apply their changes to
//! the workers, and leave whatever needs privileges to the `supervisor`.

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
pub(crate) use supervisor::SupervisorClient;
