//! `read_no_copy` and `write_no_copy`: runs the program's closure on a socket's own buffer. The
//! socket stays locked meanwhile, so calls from within the closure are refused.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::panic::{self, AssertUnwindSafe};
use std::thread;

use super::Stream;

thread_local!(static IS_REENTRY_FORBIDDEN: Cell<bool> = const { Cell::new(false) });

/// Fails within [`forbidding_reentry`], where taking any socket's lock could deadlock.
pub(crate) fn ensure_not_reentered() -> io::Result<()> {
    let message = "our sockets cannot be used within read_no_copy, write_no_copy or a waker";
    match IS_REENTRY_FORBIDDEN.get() {
        true => Err(io::Error::new(ErrorKind::Deadlock, message)),
        false => Ok(()),
    }
}

/// Runs `work`, which may call the program's code while it holds a lock. It must not panic.
pub(crate) fn forbidding_reentry<T>(work: impl FnOnce() -> T) -> T {
    let was_forbidden = IS_REENTRY_FORBIDDEN.replace(true);
    let result = work();
    IS_REENTRY_FORBIDDEN.set(was_forbidden);
    result
}

/// Runs the program's closure and returns how many of `len` bytes it used. A panic is stored in
/// `outcome`, since unwinding through the stack would reset the connection.
fn call<R>(
    len: usize,
    outcome: &mut Option<thread::Result<R>>,
    closure: impl FnOnce() -> (usize, R),
) -> usize {
    let checked = AssertUnwindSafe(|| {
        let (used, value) = closure();
        assert!(used <= len, "the closure has used {used} bytes of {len}");
        (used, value)
    });
    let result = forbidding_reentry(|| panic::catch_unwind(checked));
    let used = result.as_ref().map_or(0, |&(used, _)| used);
    *outcome = Some(result.map(|(_, value)| value));
    used
}

/// Returns the closure's result, or resumes its panic.
fn resume<R>(outcome: Option<thread::Result<R>>) -> io::Result<R> {
    let result = outcome.ok_or(ErrorKind::ConnectionAborted)?;
    Ok(result.unwrap_or_else(|panic| panic::resume_unwind(panic)))
}

pub(crate) fn read<R>(stream: &dyn Stream, f: impl FnOnce(&[u8]) -> (usize, R)) -> io::Result<R> {
    let (mut f, mut outcome) = (Some(f), None);
    let mut take = |bytes: &[u8]| {
        f.take()
            .map_or(0, |f| call(bytes.len(), &mut outcome, || f(bytes)))
    };
    if stream.read_in_place(&mut take)? == 0 {
        take(&[]);
    }
    resume(outcome)
}

pub(crate) fn write<R>(
    stream: &dyn Stream,
    f: impl FnOnce(&mut [u8]) -> (usize, R),
) -> io::Result<R> {
    let (mut f, mut outcome) = (Some(f), None);
    stream.write_in_place(&mut |bytes| {
        f.take()
            .map_or(0, |f| call(bytes.len(), &mut outcome, || f(bytes)))
    })?;
    resume(outcome)
}
