//! The traits behind the public socket types. They behave as `std::net` does, and have two
//! implementations: the kernel's sockets in `kernel.rs`, and ours in `runtime/`. The blocking types
//! call them directly, and the Tokio and mio types set them non-blocking first.

mod inherited;
mod kernel;
#[cfg(target_os = "linux")]
mod kernel_info;
mod methods;
pub(crate) mod no_copy;
pub(crate) mod pending;
pub(crate) mod settings;
mod stack;
mod traits;
mod unbound;
mod watch;

pub(crate) use inherited::{inherit_listener, inherit_udp};
pub(crate) use methods::methods;
#[cfg(target_os = "linux")]
pub(crate) use pending::Answer;
pub(crate) use pending::Pending;
#[cfg(target_os = "linux")]
pub(crate) use stack::{Bound, ConnectOutcome, may_use_wire};
pub(crate) use stack::{StackRef, UserStack};
#[cfg(feature = "quinn")]
pub(crate) use traits::Batches;
pub(crate) use traits::{Datagrams, Group, Listener, Socket, Stream};
#[cfg(target_os = "linux")]
pub(crate) use unbound::timed_out;
pub(crate) use unbound::{Unbound, bind_udp, connect, listen};
pub(crate) use watch::{Drive, Waitable, Watch};
