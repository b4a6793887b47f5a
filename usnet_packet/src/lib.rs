//! Ethernet frames for usnet: the one parser for the switch and the socket library, and the code
//! that builds, checksums, segments and reassembles frames.
//!
//! Start at [`Frame`] for buffers, [`Packet::parse`] for parsing, and [`offload::fit()`] for sending.
//!
//! This crate makes no system call, takes no lock and reads no clock; `clippy.toml` enforces that.
//! The exception is the `netmap` feature, with which dropping a frame may return its buffer to a
//! list that has a lock.

#![forbid(unsafe_code)]

mod buffer;
mod build;
mod cidr;
pub mod host;
pub mod offload;
mod parse;
mod side;
mod steering;
mod wire;

pub use buffer::batch::Batch;
pub use buffer::frame::{Frame, MAX_FRAME_LEN, Offload, TransportChecksum};
pub use buffer::pool::Pool;
pub use build::neighbour::{advertisement, solicitation};
pub use build::{answer, nat, probe};
pub use cidr::{Cidr, CidrError};
pub use offload::fit::Capabilities;
pub use offload::reassembly::{Reassembly, ReassemblyOutcome};
pub use parse::ParseError;
pub use parse::dhcp::Dhcp;
pub use parse::icmp_error::{IcmpError, IcmpErrorKind};
pub use parse::ip::Ip;
pub use parse::neighbour::{Neighbour, NeighbourKind};
pub use parse::packet::{Content, DatagramId, Fragment, Packet};
pub use parse::transport::Transport;
pub use side::Side;
pub use steering::{Rss, Steering};
pub use wire::ethernet::{
    ETHERNET_HEADER_LEN, Mac, ethertype, group_mac, is_group, parse_mac, write_ethernet_header,
};
pub use wire::ip::{ECN_MASK, ip_header_len, is_interface_local, is_peer, wildcard};
pub use wire::tcp::{TcpFlags, TcpHeader};
pub use wire::tuple::Tuple;
pub use wire::vlan::{Tag, Vlan};
pub use wire::{checksum, protocol, signal};
