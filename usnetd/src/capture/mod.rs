//! Writes captured frames as pcapng or pcap.
//!
//! The forwarder sends records over a socket that it never blocks on. A [`CaptureWriter`] in
//! `usnetctl capture` or in the [`recorder`] process encodes them for a file or a pipe.

mod encoder;
mod record;
pub mod recorder;
mod writer;

pub(crate) use record::{BATCH_LEN, CaptureRecord};
pub use writer::{CaptureWriter, ExistingFile, channel};
