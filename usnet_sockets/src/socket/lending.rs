//! Runs a program's closure on a socket's own buffer, which stays locked meanwhile.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::panic::{self, AssertUnwindSafe};
use std::thread;

use super::Stream;

thread_local!(static IS_LENDING: Cell<bool> = const { Cell::new(false) });

/// Fails within such a closure, where waiting for any socket's lock could be waiting for ever.
pub(crate) fn ensure_outside() -> io::Result<()> {
    let message = "our sockets cannot be used within read_no_copy, write_no_copy or a waker";
    match IS_LENDING.get() {
        true => Err(io::Error::new(ErrorKind::Deadlock, message)),
        false => Ok(()),
    }
}

/// Does `work`, which may run the program's code while it holds a lock, and does not panic.
pub(crate) fn inside<T>(work: impl FnOnce() -> T) -> T {
    let was_lending = IS_LENDING.replace(true);
    let result = work();
    IS_LENDING.set(was_lending);
    result
}

/// Returns how many of `len` bytes the closure has used. Its panic is kept out of the stack.
fn lend<R>(
    len: usize,
    outcome: &mut Option<thread::Result<R>>,
    closure: impl FnOnce() -> (usize, R),
) -> usize {
    let checked = AssertUnwindSafe(|| {
        let (used, value) = closure();
        assert!(used <= len, "the closure has used {used} bytes of {len}");
        (used, value)
    });
    let result = inside(|| panic::catch_unwind(checked));
    let used = result.as_ref().map_or(0, |&(used, _)| used);
    *outcome = Some(result.map(|(_, value)| value));
    used
}

fn resume<R>(outcome: Option<thread::Result<R>>) -> Option<R> {
    outcome.map(|result| result.unwrap_or_else(|panic| panic::resume_unwind(panic)))
}

pub(crate) fn read<R>(stream: &dyn Stream, f: impl FnOnce(&[u8]) -> (usize, R)) -> io::Result<R> {
    let (mut f, mut outcome) = (Some(f), None);
    let mut take = |bytes: &[u8]| {
        f.take()
            .map_or(0, |f| lend(bytes.len(), &mut outcome, || f(bytes)))
    };
    if stream.read_in_place(&mut take)? == 0 {
        take(&[]);
    }
    resume(outcome).ok_or_else(|| ErrorKind::ConnectionAborted.into())
}

pub(crate) fn write<R>(
    stream: &dyn Stream,
    f: impl FnOnce(&mut [u8]) -> (usize, R),
) -> io::Result<R> {
    let (mut f, mut outcome) = (Some(f), None);
    stream.write_in_place(&mut |bytes| {
        f.take()
            .map_or(0, |f| lend(bytes.len(), &mut outcome, || f(bytes)))
    })?;
    resume(outcome).ok_or_else(|| ErrorKind::ConnectionAborted.into())
}
