//! The worker threads, which move frames between the links as the [`switch`](crate::switch) decides.
//!
//! A frame's path: `receive` takes a batch from a queue, `dispatch` has the switch classify each
//! frame and executes the verdict, and `transmit` enqueues the frame on the next link. On the way it
//! may cross to another worker (`handoff`), wait for the host's `firewall` (`held_frames`), or be copied
//! to a `capture`.
//!
//! Workers share no mutable state. Each has its own switch, with a copy of all claims and its own part
//! of the flows, and each queue belongs to one worker. A worker blocks only in `epoll_wait`.

mod capture;
mod counters;
mod dispatch;
mod firewall;
mod handoff;
mod held_frames;
mod meta;
mod receive;
mod threads;
mod transmit;
mod tx_queue;
mod worker;

pub use counters::{InterfaceCounters, LinkCounters};
pub(crate) use firewall::{Decision, Denial, HostFirewall};
pub use receive::OnFailure;
pub use threads::Workers;
pub use transmit::InterfaceConfig;
pub use worker::{Activity, Worker, WorkerQueues};
