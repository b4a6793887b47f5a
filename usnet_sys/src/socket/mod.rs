//! Sockets: the calls that nix and socket2 lack, and the kinds of socket that usnet sets up.

mod filter;
mod inet;
mod message;
pub mod packet;
mod raw;
pub(crate) mod seqpacket;
mod tcp_info;
pub mod xdp;

pub use filter::{
    InterfaceFilter, QueueShare, drop_all, drop_where, ignore_interfaces, lock_filter,
};
pub use inet::{cookie, ip, join_group, namespace_cookie, sink};
pub use message::{MAX_MESSAGES, ScmRights, receive_many, send_many};
pub use raw::unread_bytes;
pub use tcp_info::{TcpInfo, tcp_info};
