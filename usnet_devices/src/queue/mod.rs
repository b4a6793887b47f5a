//! The batched queue interface that every backend and channel implements.
//!
//! A frame is always in exactly one place: with the sender, in the queue, with the receiver, or
//! back in a [`Pool`](crate::Pool). [`Transmit::enqueue`] takes it by value and gives it back only
//! inside [`Full`], so the compiler enforces that rule.
//!
//! No call blocks. A receiver that finds nothing calls [`Receive::prepare_to_sleep`] and then waits
//! on [`Receive::readiness`]. Only then does a sender make a system call to wake it.

mod busy_poll;
mod doorbell;
mod loopback;
mod traits;

#[doc(hidden)]
pub use busy_poll::BusyPoll;
pub(crate) use doorbell::Doorbell;
pub use doorbell::Wakeup;
pub use loopback::loopback;
pub use traits::{Flushed, Full, Queues, Receive, Transmit};
pub use usnet_packet::{Batch, Capabilities};
