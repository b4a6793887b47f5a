//! Errors that say what was being done.

use std::fmt::Display;
use std::io;

/// Adds what was being done to an error's message, and keeps its `ErrorKind`.
pub trait Context<T> {
    /// On error, the message becomes "`what`: cause".
    fn context(self, what: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, what: impl Display) -> io::Result<T> {
        self.map_err(|error| {
            let error = error.into();
            io::Error::new(error.kind(), format!("{what}: {error}"))
        })
    }
}
