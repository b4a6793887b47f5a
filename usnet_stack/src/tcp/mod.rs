//! TCP: connections, and the tables that find a segment's connection or listener.

mod connection;
mod connector;
mod cookie;
mod demux;
mod dispatch;
mod handshake;
mod listeners;
mod output;
mod table;
mod timestamps;

pub use connection::{Connection, TableEvent, Transmitted};
pub use connector::{ConnectRequest, Connector};
pub use demux::Demux;
pub use dispatch::Dispatch;
pub use output::Output;
pub use table::{Counts, Table};
