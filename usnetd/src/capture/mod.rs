//! Captures. The forwarder sends records down a socket that it never waits for, and `usnetctl`
//! or the [`recorder`] writes them to a file or a pipe.

mod encoder;
mod record;
pub mod recorder;
mod writer;

pub use crate::config::capture::{Format, Options};
pub(crate) use record::{BATCH_LEN, Record};
pub use writer::{Earlier, Writer, channel};
