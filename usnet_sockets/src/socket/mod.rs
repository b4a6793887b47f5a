//! The traits behind the public socket types. They behave as `std::net` does, and have two
//! implementations: the kernel's sockets in `kernel.rs`, and ours in `runtime/`. The blocking types
//! call them directly, and the Tokio and mio types set them non-blocking first.

mod kernel;
mod methods;
pub(crate) mod no_copy;
pub(crate) mod settings;
mod stack;
mod traits;
mod unbound;

pub(crate) use methods::methods;
pub(crate) use stack::{Bound, ConnectOutcome, StackRef, UserStack, may_use_wire};
pub(crate) use traits::{Datagrams, Drive, Group, Listener, Socket, Stream, Waitable, Watch};
#[cfg(target_os = "linux")]
pub(crate) use unbound::timed_out;
pub(crate) use unbound::{Unbound, bind_udp, connect, retry_if_daemon_lost};
