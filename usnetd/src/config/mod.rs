//! The daemon's configuration: flags, environment variables and a file, merged and validated.
//!
//! `settings` declares every option once, for clap and for serde. `merge` fills that struct from
//! the TOML file, the 2019 prototype's variables and the command line, in rising precedence.
//! `effective` turns the result into the `Config` that the supervisor runs with.

mod capture;
mod effective;
mod file;
mod flags;
mod forwarder;
mod location;
mod merge;
mod parse;
mod prototype;
mod settings;
mod static_endpoint;
#[cfg(test)]
mod tests;
mod toml_file;
mod validate;
mod values;

pub use capture::{CaptureFormat, CaptureOptions, CaptureOutput};
pub(crate) use effective::{Config, ResolvedConfig};
pub(crate) use file::ConfigFile;
pub use flags::{Flags, Role};
pub(crate) use forwarder::ForwarderOptions;
pub(crate) use validate::{ADMIN_SOCKET_EXTENSION, MAX_NICS};
pub(crate) use values::{BackendChoice, OnCrash, Workers};
