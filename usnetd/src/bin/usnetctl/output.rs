//! Standard output, as aligned tables or JSON, and messages on standard error.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};

use nix::unistd::{Uid, User};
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

/// Formats rows as aligned lines, first growing `widths` to fit them. Cells may hold untrusted text,
/// so they are escaped.
pub(crate) fn align<const N: usize>(widths: &mut [usize; N], rows: &[[String; N]]) -> String {
    for (column, cell) in rows.iter().flat_map(|row| row.iter().enumerate()) {
        widths[column] = widths[column].max(printable(cell).chars().count());
    }
    let pad = |(cell, width): (&String, usize)| format!("{:width$}  ", printable(cell));
    let line = |row: &[String; N]| String::from_iter(row.iter().zip(*widths).map(pad));
    Vec::from_iter(rows.iter().map(|row| line(row).trim_end().to_owned())).join("\n")
}

/// Splits a heading at its spaces.
pub(crate) fn heading_row<const N: usize>(heading: &str) -> [String; N] {
    let mut words = heading.split(' ');
    std::array::from_fn(|_| words.next().unwrap_or_default().into())
}

pub(crate) fn table<const N: usize>(
    heading: &str,
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows = Vec::from_iter([heading_row(heading)].into_iter().chain(rows));
    align(&mut [0; N], &rows)
}

/// Formats an optional value, with `-` for none.
pub(crate) fn cell(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// A cache of user names, by uid.
#[derive(Default)]
pub(crate) struct Users(BTreeMap<u32, String>);

impl Users {
    /// The user's name, or the uid if it has none.
    pub(crate) fn name(&mut self, uid: u32) -> String {
        let user = || User::from_uid(Uid::from_raw(uid)).ok().flatten();
        let name = || user().map_or(uid.to_string(), |user| user.name);
        self.0.entry(uid).or_insert_with(name).clone()
    }
}
