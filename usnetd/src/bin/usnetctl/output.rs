//! Standard output, as text or JSON, and messages on standard error.

use std::io::{self, BufWriter, Write};

use serde::Serialize;
use usnetd::log::printable;

/// Prints a message on standard error.
pub(crate) fn notice(text: &str) {
    let _ = writeln!(io::stderr(), "usnetctl: {}", printable(text));
}

pub(crate) struct Output {
    pub(crate) stream: BufWriter<io::Stdout>,
    pub(crate) is_json: bool,
}

impl Output {
    /// Prints `value` as JSON, or else as `text` formats it.
    pub(crate) fn show<T: Serialize>(
        &mut self,
        value: &T,
        text: impl Fn(&T) -> String,
    ) -> io::Result<()> {
        if !self.is_json {
            return writeln!(self.stream, "{}", text(value));
        }
        // serde_json escapes only the C0 controls, but a terminal also acts on others.
        for c in serde_json::to_string_pretty(value)?.chars() {
            match c {
                ..='~' => write!(self.stream, "{c}")?,
                _ => (c.encode_utf16(&mut [0; 2]).iter())
                    .try_for_each(|unit| write!(self.stream, "\\u{unit:04x}"))?,
            }
        }
        writeln!(self.stream)
    }
}
