//! Formats aligned text tables.

use std::iter;

use nix::unistd::{Uid, User};
use usnetd::log::printable;

/// The widths of a table's columns.
pub(crate) struct Columns<const N: usize>([usize; N]);

impl<const N: usize> Columns<N> {
    pub(crate) fn for_heading(heading: [&str; N]) -> Self {
        Self(heading.map(str::len))
    }

    /// Widens the columns as far as `row` needs.
    pub(crate) fn fit(&mut self, row: &[String; N]) {
        for (width, cell) in self.0.iter_mut().zip(row) {
            *width = printable(cell).chars().count().max(*width);
        }
    }

    /// Formats a row. Cells may hold untrusted text, so they are escaped.
    pub(crate) fn line(&self, row: &[String; N]) -> String {
        let cells = row.iter().zip(self.0);
        let cells = cells.map(|(cell, width)| format!("{:width$}  ", printable(cell)));
        String::from_iter(cells).trim_end().into()
    }
}

pub(crate) fn table<const N: usize>(
    heading: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows = Vec::from_iter(iter::once(heading.map(String::from)).chain(rows));
    let mut columns = Columns::for_heading(heading);
    rows.iter().for_each(|row| columns.fit(row));
    Vec::from_iter(rows.iter().map(|row| columns.line(row))).join("\n")
}

/// The user's name, or the uid if it has none.
pub(crate) fn user_name(uid: u32) -> String {
    let user = User::from_uid(Uid::from_raw(uid)).ok().flatten();
    user.map_or_else(|| uid.to_string(), |user| user.name)
}

/// Formats an optional value, with `-` for none.
pub(crate) fn cell(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}
