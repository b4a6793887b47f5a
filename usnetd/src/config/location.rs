//! Errors and warnings about settings: where the setting was given, and how its value is quoted.

use std::collections::BTreeMap;
use std::error::Error as _;
use std::fmt::Display;
use std::io;
use std::path::Path;

use clap::error::ContextKind::{InvalidArg, InvalidSubcommand, InvalidValue};

use crate::log::printable;

/// How many bytes [`excerpt`] keeps at each end of a long text.
const EXCERPT_LEN: usize = 120;

/// The location of each setting that was given, by the name of its field in `RawSettings`.
pub(super) type Locations = BTreeMap<String, Location>;

#[derive(Clone, Debug, PartialEq, derive_more::Display)]
pub(crate) enum Location {
    /// A flag's name, without the leading dashes.
    #[display("--{_0}")]
    Flag(String),
    /// An environment variable's name.
    Variable(String),
    /// `PATH:LINE`, or `PATH:LINE: KEY`.
    File(String),
}

impl Location {
    pub(super) fn line(path: &Path, line: usize) -> Self {
        Self::File(format!("{}:{line}", path.display()))
    }

    pub(super) fn key(path: &Path, line: usize, key: &str) -> Self {
        Self::File(format!("{}:{line}: {}", path.display(), excerpt(key)))
    }

    /// `LOCATION: message`. The message may quote a value of any length and content.
    pub(super) fn annotate(&self, message: impl Display) -> String {
        format!("{self}: {}", excerpt(&message.to_string()))
    }

    pub(super) fn error(&self, message: impl Display) -> io::Error {
        io::Error::other(self.annotate(message))
    }
}

/// Escapes control characters, and cuts the middle out of a long text. The end is kept because a
/// message usually quotes the value first and then says what is wrong with it.
pub(super) fn excerpt(text: &str) -> String {
    if text.len() <= 3 * EXCERPT_LEN {
        return printable(text);
    }
    let start = &text[..text.floor_char_boundary(EXCERPT_LEN)];
    let end = &text[text.floor_char_boundary(text.len() - EXCERPT_LEN)..];
    printable(&format!("{start}[...]{end}"))
}

/// If a clap error would quote a huge argument in full, shortens the argument to an excerpt.
pub fn shorten_error(error: clap::Error) -> clap::Error {
    let quoted = [InvalidSubcommand, InvalidArg, InvalidValue].map(|kind| error.get(kind));
    let mut parts = Vec::from_iter(quoted.into_iter().flatten().map(ToString::to_string));
    if parts.iter().all(|part| part.len() <= 3 * EXCERPT_LEN) {
        return error;
    }
    parts.push((error.source()).map_or(error.kind().to_string(), ToString::to_string));
    let message = Vec::from_iter(parts.iter().map(|part| excerpt(part))).join(": ");
    clap::Error::raw(error.kind(), message + "\n")
}
