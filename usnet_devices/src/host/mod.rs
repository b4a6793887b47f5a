//! The host's interfaces, addresses and routes, read and changed over rtnetlink.

mod changes;
pub(crate) mod link;
pub(crate) mod macvtap;
pub mod tables;

pub use changes::Changes;
pub use tables::Tables;
