//! Standard output, as aligned tables or JSON, and messages on standard error.

use std::borrow::Cow;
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
        self.write_json(&serde_json::to_string_pretty(value)?)?;
        writeln!(self.stream)
    }

    /// serde_json escapes only the C0 controls, but a terminal also acts on others.
    fn write_json(&mut self, json: &str) -> io::Result<()> {
        if json.bytes().max() <= Some(b'~') {
            return self.stream.write_all(json.as_bytes());
        }
        json.chars().try_for_each(|c| match c {
            ..='~' => write!(self.stream, "{c}"),
            _ => (c.encode_utf16(&mut [0; 2]).iter())
                .try_for_each(|unit| write!(self.stream, "\\u{unit:04x}")),
        })
    }
}

/// A table or a JSON array that is printed as it grows, because it may have a million rows.
pub(crate) struct Listing<'a, const N: usize> {
    output: &'a mut Output,
    widths: [usize; N],
    /// The table's rows that have not been printed.
    rows: Vec<[String; N]>,
    is_empty: bool,
}

impl<'a, const N: usize> Listing<'a, N> {
    /// A table is printed in batches of this size. Columns can widen from one batch to the next.
    const BATCH: usize = 10_000;

    pub(crate) fn new(output: &'a mut Output, heading: &str) -> Self {
        Self {
            output,
            widths: [0; N],
            rows: vec![heading_row(heading)],
            is_empty: true,
        }
    }

    /// Adds `value` as JSON, or else as `cells` formats it.
    pub(crate) fn push<T: Serialize>(
        &mut self,
        value: &T,
        cells: impl FnOnce(&T) -> [String; N],
    ) -> io::Result<()> {
        let before = if std::mem::take(&mut self.is_empty) {
            '['
        } else {
            ','
        };
        if self.output.is_json {
            write!(self.output.stream, "{before}\n  ")?;
            return self.output.write_json(&serde_json::to_string(value)?);
        }
        if self.rows.len() == Self::BATCH {
            self.print_rows()?;
        }
        self.rows.push(cells(value));
        Ok(())
    }

    fn print_rows(&mut self) -> io::Result<()> {
        let text = align(&mut self.widths, &self.rows);
        self.rows.clear();
        writeln!(self.output.stream, "{text}")
    }

    pub(crate) fn finish(mut self) -> io::Result<()> {
        match (self.output.is_json, self.is_empty) {
            (true, true) => writeln!(self.output.stream, "[]"),
            (true, false) => writeln!(self.output.stream, "\n]"),
            (false, _) => self.print_rows(),
        }
    }
}

/// Escapes a cell, which may hold untrusted text, and returns it with its width.
fn escape(cell: &str) -> (Cow<'_, str>, usize) {
    if cell.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return (cell.into(), cell.len());
    }
    let escaped = printable(cell);
    let width = escaped.chars().count();
    (escaped.into(), width)
}

/// Formats rows as aligned lines, first growing `widths` to fit them.
fn align<const N: usize>(widths: &mut [usize; N], rows: &[[String; N]]) -> String {
    for (column, cell) in rows.iter().flat_map(|row| row.iter().enumerate()) {
        widths[column] = widths[column].max(escape(cell).1);
    }
    let mut text = String::new();
    for row in rows {
        for ((cell, len), width) in row.iter().map(|cell| escape(cell)).zip(*widths) {
            text.push_str(&cell);
            text.extend(std::iter::repeat_n(' ', width - len + 2));
        }
        text.truncate(text.trim_end_matches(' ').len());
        text.push('\n');
    }
    text.pop();
    text
}

/// Splits a heading at its spaces.
fn heading_row<const N: usize>(heading: &str) -> [String; N] {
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
    value.map_or_else(|| "-".into(), |value| value.to_string())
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
