//! The kernel's interfaces behind safe types. The only crate that may use `unsafe`.

pub mod bpf;
mod context;
mod discard;
pub mod ethtool;
#[cfg(feature = "host-names")]
mod host_name;
pub mod lifecycle;
mod mapping;
pub mod netlink;
pub mod netmap;
mod pages;
mod poller;
mod process;
pub mod qdisc;
mod retry;
pub mod rights;
mod seqpacket;
mod shadow_socket;
pub mod socket;
pub mod tap;
pub mod tc;
pub mod tcx;
pub mod termination;

pub use context::Context;
pub use discard::close_in_background;
pub use discard::{close_with_timeout, interrupt_lingering};
#[cfg(feature = "host-names")]
pub use host_name::{HostName, host_name};
pub use mapping::{Mapping, sealed_memory};
pub use netmap::SYNC_REQUESTS as NETMAP_SYNC_REQUESTS;
pub use pages::Pages;
pub use poller::eventfd;
pub use poller::{Notifier, Poller};
pub use process::PidFd;
pub use retry::retry_while_busy;
pub use seqpacket::{MAX_MESSAGE_LEN, Seqpacket, SeqpacketListener};
pub use shadow_socket::ignore_interfaces;
pub use socket::{cookie, join_group, unread_bytes};
