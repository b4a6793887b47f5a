//! The kernel's interfaces behind safe types. The only module that may use `unsafe`.

pub(crate) mod bpf;
mod context;
pub(crate) mod ethtool;
pub(crate) mod link;
mod mapping;
pub(crate) mod netlink;
pub mod network;
mod poller;
mod seqpacket;
pub(crate) mod socket;
pub(crate) mod tap;
pub(crate) mod tc;
mod twin;

pub use context::Context;
pub(crate) use mapping::{Mapping, sealed_memory};
pub(crate) use poller::event;
pub use poller::{Alarm, Poller};
pub use seqpacket::{MAX_MESSAGE_LEN, Seqpacket, SeqpacketListener};
pub use twin::shield;
