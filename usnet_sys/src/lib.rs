//! Linux behind safe types. This is the only crate in usnet that may use `unsafe`.
//!
//! It knows nothing of claims or backends, and parses nothing that a network peer sent. Its safe
//! functions are sound for any arguments, with one exception: the buffers of a netmap region, for
//! which [`netmap::Region`] states the assumption.

pub mod bpf;
mod close;
mod device;
mod error;
mod heap;
#[cfg(feature = "host-names")]
mod host_name;
pub mod lifecycle;
mod mapping;
pub mod netlink;
mod poller;
pub mod socket;
pub mod termination;

pub use close::{close_in_background, close_with_timeout, interrupt_lingering};
pub use device::{ethtool, netmap, tap, vfio};
pub use error::{Context, retry_while_busy};
pub use heap::trim_heap;
#[cfg(feature = "host-names")]
pub use host_name::{HostName, host_name};
pub use lifecycle::PidFd;
pub use mapping::{Mapping, sealed_memory};
/// Private memory that returns to the kernel when it is dropped, which freed heap memory may not.
pub use memmap2::MmapMut as Pages;
pub use poller::{Notifier, Poller, eventfd};
pub use socket::seqpacket::{MAX_MESSAGE_LEN, Seqpacket, SeqpacketListener};
pub use socket::{
    InterfaceFilter, cookie, ignore_interfaces, join_group, namespace_cookie, unread_bytes,
};
