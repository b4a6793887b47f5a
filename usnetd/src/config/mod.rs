//! The daemon's configuration: flags, environment variables and a file, merged and validated.
//!
//! `settings` declares every option once, for clap and for serde. `effective` fills that struct
//! from the TOML file, the 2019 prototype's variables and the command line, in rising precedence,
//! and turns it into the `Config` that the supervisor runs with.

mod capture;
mod effective;
mod file;
mod forwarder;
mod location;
mod prototype;
mod settings;
mod static_endpoint;
#[cfg(test)]
mod tests;
mod toml_file;
mod values;

pub use capture::{CaptureFormat, CaptureOptions, CaptureOutput};
pub(crate) use effective::{Config, ResolvedConfig};
pub(crate) use file::ConfigFile;
pub(crate) use forwarder::{ForwarderOptions, MAX_NICS};
pub use location::shorten_error;
pub use settings::{Flags, Role};
pub(crate) use values::{BackendChoice, OnCrash, WorkerCount};
