//! The server of the control socket, and the state that the forwarder's control thread keeps.
//!
//! The `server` decodes each request. `reports` and `explain` answer those that only ask, `claiming`
//! makes and ends claims, and the [`Registry`] carries out the other changes. Its tables of `clients`, `interfaces` and
//! `permits` apply their changes to the workers. `supervisor_client` requests privileged work.
//! `inspection` connects `usnetctl` to services, and `relays` attaches the relays.

mod channels;
pub(crate) mod claiming;
mod clients;
mod explain;
mod inspection;
mod interfaces;
mod permits;
mod registry;
mod relays;
mod reports;
pub(crate) mod server;
mod supervisor_client;

pub(crate) use channels::ChannelOptions;
pub(crate) use clients::FIRST_CLIENT_TOKEN;
pub use clients::{Client, ClientId, ClientKind};
pub use interfaces::Nic;
pub use registry::Registry;
pub(crate) use relays::{RelayLink, Relays};
pub(crate) use supervisor_client::OrRefusal;
