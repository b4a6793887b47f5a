//! The kernel's interfaces behind safe types. The only module that may use `unsafe`.

mod bans;
pub(crate) mod bpf;
mod changes;
mod context;
mod discard;
pub(crate) mod ethtool;
#[cfg(feature = "host-names")]
mod host_name;
mod ipsec;
pub mod lifecycle;
pub(crate) mod link;
pub(crate) mod macvtap;
mod mapping;
pub(crate) mod netlink;
pub(crate) mod netmap;
pub mod network;
mod pages;
mod poller;
mod prober;
mod process;
pub(crate) mod qdisc;
mod retry;
pub(crate) mod rights;
mod seqpacket;
pub(crate) mod socket;
pub(crate) mod tap;
pub(crate) mod tc;
pub(crate) mod tcx;
pub mod termination;
mod twin;
mod witness;

pub use bans::Bans;
pub use context::Context;
pub(crate) use discard::discard_later;
pub use discard::{discard, interrupt_lingering};
#[cfg(feature = "host-names")]
pub use host_name::{HostName, host_name};
pub use ipsec::IpsecPolicies;
pub(crate) use mapping::{Mapping, sealed_memory};
pub use netlink::Netlink;
pub use netmap::SYNC_REQUESTS as NETMAP_SYNC_REQUESTS;
pub use pages::Pages;
pub(crate) use poller::event;
pub use poller::{Alarm, Poller};
pub use prober::Prober;
pub use process::Lifeline;
pub use retry::while_busy;
pub use seqpacket::{MAX_MESSAGE_LEN, Seqpacket, SeqpacketListener};
pub use socket::{cookie, join_group, unread_bytes};
pub use twin::shield;
pub use witness::Witness;
