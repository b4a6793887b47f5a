//! Requests to usnetd that a socket call has made, and how long the call waits for their answers.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::watch::Watch;

/// The longest that a call waits which must not block, but cannot be `async` either. Even on a busy host
/// usnetd answers within it, so a port is served when its `bind` returns, and a refusal is an error.
const BRIEFLY: Duration = Duration::from_millis(100);

/// An answer from usnetd that may not have come yet. It becomes readable when it has.
pub(crate) trait Answer: Watch + Send {
    /// `None` until it has come.
    fn outcome(&self) -> Option<io::Result<()>>;

    /// Blocks until it has come or `deadline` passes.
    fn wait_until(&self, deadline: Option<Instant>) -> io::Result<()>;

    /// Since when usnetd has owed us this answer or an earlier one.
    fn owed_since(&self) -> Instant;
}

/// `None` if there is nothing to wait for.
pub(crate) type Pending = Option<Arc<dyn Answer>>;

/// Waits for the answer. A `nonblocking` caller goes on without it once usnetd is slow, and so
/// spends at most [`BRIEFLY`] in all on a daemon that hangs.
pub(crate) fn wait(pending: Pending, nonblocking: bool) -> io::Result<()> {
    let Some(answer) = pending else { return Ok(()) };
    answer.wait_until(nonblocking.then(|| answer.owed_since() + BRIEFLY))?;
    answer.outcome().unwrap_or(Ok(()))
}
