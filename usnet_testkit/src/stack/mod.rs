//! `usnet_stack` on a virtual clock: a single-threaded host, a scripted peer, and fuzz harnesses.

mod environment;
pub mod fuzz;
mod host;
mod pattern;
pub mod relay;
mod script;

pub use environment::{INTERFACE, Kernel, Queue, Setup, interface};
pub use host::{Host, PORT, Read, Socket, UdpQueue};
pub use pattern::{CHUNK, pattern};
pub use script::{ACK, FIN, OPTIONS, RST, SYN, Script, SentSegment, Subject, V4, V6, flags};
