//! Adds context to I/O errors, and retries after `ResourceBusy`.

use std::fmt::Display;
use std::io;
use std::io::ErrorKind::ResourceBusy;
use std::time::{Duration, Instant};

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

/// Retries for up to two seconds on `ResourceBusy`: the previous owner may still be letting go.
pub fn retry_while_busy<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let deadline = Instant::now() + Duration::from_secs(2);
    loop {
        match attempt() {
            Err(error) if error.kind() == ResourceBusy && Instant::now() < deadline => {}
            result => return result,
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}
