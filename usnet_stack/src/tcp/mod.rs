//! TCP: connections, and the tables that find a segment's connection or listener.

mod connect;
mod connection;
mod cookie;
mod demux;
mod handshake;
mod listeners;
mod table;
mod timestamps;

pub use connect::ConnectRequest;
pub use connection::{Connection, TableEvent, Transmitted};
pub use demux::{Demux, Dispatch};
pub use table::{Counts, Table};
