//! Where a setting was given, so that errors and warnings can point to it.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::io;
use std::path::Path;

use crate::log::printable;

/// How many bytes [`excerpt`] keeps at each end of a long text.
const EXCERPT_LEN: usize = 120;

/// The location of each setting that was given, by the name of its field in `Settings`.
pub(super) type Locations = BTreeMap<String, Location>;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Location {
    /// A flag's name, without the leading dashes.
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

impl Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Flag(name) => write!(f, "--{name}"),
            Self::Variable(text) | Self::File(text) => f.write_str(text),
        }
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
