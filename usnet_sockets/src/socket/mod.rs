//! The traits behind the public socket types. They behave as `std::net` does, and have two
//! implementations: the kernel's sockets in `kernel.rs`, and ours in `runtime/`. The blocking types
//! call them directly, and the Tokio and mio types set them non-blocking first.

mod kernel;
mod methods;
pub(crate) mod no_copy;
mod reachability;
pub(crate) mod settings;
mod stack_ref;
mod traits;
mod unbound;

pub(crate) use methods::methods;
pub(crate) use reachability::{is_loopback, may_use_wire};
pub(crate) use stack_ref::StackRef;
pub(crate) use traits::{
    Bound, ConnectOutcome, Datagrams, Drive, Group, Listener, Socket, Stream, UserStack, Waitable,
    Watch,
};
#[cfg(target_os = "linux")]
pub(crate) use unbound::timed_out;
pub(crate) use unbound::{Unbound, bind_udp, connect, retry_if_daemon_lost};
