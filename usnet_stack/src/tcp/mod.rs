//! TCP: connections, and the tables that find a segment's connection or listener.

mod connection;
mod cookie;
mod demux;
mod handover;
mod handshake;
mod info;
mod listeners;
mod relay;
mod signal;
mod syn_source;
mod table;
mod timestamps;

pub use connection::{Connection, TableEvent, Transmitted};
pub use demux::{Demux, Dispatch};
pub use handover::Handover;
pub use info::{TcpInfo, TcpState};
pub use relay::Relay;
pub use signal::{IncomingSignal, parse_signal};
pub use table::{Counts, Table, TupleUse};
