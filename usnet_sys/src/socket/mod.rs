//! Sockets: the calls that nix and socket2 lack, and the kinds of socket that usnet sets up.

mod batch;
mod filter;
mod inet;
pub mod packet;
mod raw;
mod rights;
pub(crate) mod seqpacket;
pub mod xdp;

pub use batch::{MAX_MESSAGES, receive_many, send_many};
pub use filter::{QueueShare, drop_all, drop_where, ignore_interfaces, lock_filter};
pub use inet::{cookie, ip, join_group, sink};
pub use raw::unread_bytes;
pub use rights::ScmRights;
