//! Whether the stack has a daemon, and how long it waits for one that is gone or does not answer.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::attachment::Attachment;
use super::endpoint::Endpoint;
use super::leases::Notice;
use super::ticket::Ticket;

/// How long sockets wait for a lost daemon before they fail.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(60);
/// The bounds on the interval between attempts to reconnect, which grows with the outage.
const RECONNECT_FAST: Duration = Duration::from_millis(5);
const RECONNECT_SLOW: Duration = Duration::from_millis(50);
/// The interval after [`RECONNECT_TIMEOUT`], and between checks for timeouts.
pub(super) const IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// How long a call waits for a daemon that is there, but does not answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) enum Status {
    /// There has never been a daemon, or it has been gone for too long. Calls fail if none is found.
    Detached,
    /// The same, while a call waits for this ticket.
    Attaching(Arc<Ticket>),
    /// There is a daemon, or the devices need none.
    Attached,
    /// The daemon was lost at this time, and the sockets wait for it.
    Reconnecting(Instant),
}

pub(super) struct SessionState {
    pub(super) attachment: Attachment,
    pub(super) status: Status,
    /// When the first event loop will next call [`Session::maintain`](super::Session::maintain).
    pub(super) maintain_at: Option<Instant>,
}

impl SessionState {
    /// A stack without sockets does not look for a daemon by itself.
    pub(super) fn wants_daemon(&self) -> bool {
        !matches!(self.status, Status::Detached)
            || self.attachment.is_connected()
            || !self.attachment.leases.by_key.is_empty()
    }

    /// Since when the daemon has owed us an answer.
    pub(super) fn owed_since(&self) -> Option<Instant> {
        match &self.status {
            Status::Attaching(ticket) => Some(ticket.owed_since),
            &Status::Reconnecting(since) => Some(since),
            _ => self
                .attachment
                .endpoints
                .iter()
                .filter_map(|it| it.updates.owed_since())
                .min(),
        }
    }

    pub(super) fn check_attach_timeout(&self) -> io::Result<()> {
        match &self.status {
            Status::Attaching(ticket)
                if ticket.owed_since.elapsed() >= ANSWER_TIMEOUT
                    && !self.attachment.is_complete() =>
            {
                Err(no_answer())
            }
            _ => Ok(()),
        }
    }

    /// Fails the new leases if the daemon has not answered for too long. The connection is kept, since
    /// closing it would reset our peers once the daemon runs again.
    pub(super) fn overdue(&self) -> Vec<Notice> {
        let is_attached = matches!(self.status, Status::Attached);
        if !is_attached
            || self
                .owed_since()
                .is_none_or(|since| since.elapsed() < ANSWER_TIMEOUT)
        {
            return Vec::new();
        }
        let (new, error) = (
            self.attachment
                .leases
                .by_key
                .values()
                .filter(|it| !it.was_granted),
            Arc::new(no_answer()),
        );
        new.map(|lease| lease.notice(Err(Arc::clone(&error))))
            .collect()
    }

    /// Follows an attempt to [advance](Attachment::advance). Returns the ticket of an attachment that is
    /// now complete, or the error with which the sockets must fail.
    pub(super) fn update_status(
        &mut self,
        outcome: io::Result<()>,
    ) -> io::Result<Option<Arc<Ticket>>> {
        let attachment = &mut self.attachment;
        let cause = || {
            outcome
                .as_ref()
                .err()
                .map_or("it has gone".into(), ToString::to_string)
        };
        match &self.status {
            Status::Attached
                if attachment.is_complete()
                    || attachment.endpoints.iter().any(Endpoint::is_serving) => {}
            Status::Attached => {
                tracing::warn!(
                    "waiting up to {RECONNECT_TIMEOUT:?} for usnetd: {}",
                    cause()
                );
                self.status = Status::Reconnecting(Instant::now());
            }
            _ if attachment.is_complete() => {
                attachment.leases.mark_all_changed();
                if let Status::Attaching(ticket) =
                    std::mem::replace(&mut self.status, Status::Attached)
                {
                    return Ok(Some(ticket));
                }
            }
            Status::Attaching(_) => outcome?,
            Status::Reconnecting(since) if since.elapsed() >= RECONNECT_TIMEOUT => {
                let why = format!("gave up after {RECONNECT_TIMEOUT:?}: {}", cause());
                tracing::error!("{why}");
                return Err(io::Error::new(ErrorKind::NetworkDown, why));
            }
            Status::Reconnecting(_) | Status::Detached => {}
        }
        Ok(None)
    }

    /// When [`Session::maintain`](super::Session::maintain) has work even if no reply comes.
    pub(super) fn deadline(&self) -> Option<Instant> {
        let (now, is_connected) = (Instant::now(), self.attachment.is_connected());
        let own = match (&self.status, self.owed_since()) {
            (Status::Detached, _) => self.wants_daemon().then_some(now + IDLE_INTERVAL),
            (Status::Attached, _) if !is_connected && !self.attachment.is_complete() => {
                Some(now + RECONNECT_SLOW)
            }
            (_, Some(since)) if !is_connected => {
                Some(now + ((now - since) / 8).clamp(RECONNECT_FAST, RECONNECT_SLOW))
            }
            (_, since) => since.map(|_| now + IDLE_INTERVAL),
        };
        own.into_iter().chain(self.attachment.deadline()).min()
    }
}

fn no_answer() -> io::Error {
    io::Error::new(
        ErrorKind::TimedOut,
        format!("usnetd has given no answer in {ANSWER_TIMEOUT:?}"),
    )
}
