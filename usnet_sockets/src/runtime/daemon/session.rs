//! Keeps the stack attached to usnetd, and decides what its sockets see while it is not.

use std::io::{self, ErrorKind};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use parking_lot::MutexGuard;

use super::Driver;
use super::attachment::{Attachment, Change};

/// How long sockets wait for a lost daemon before they fail.
const PATIENCE: Duration = Duration::from_secs(60);
/// How often it is looked for: in the first second, since a restart takes less than that; for the
/// rest of our patience; and after that.
const EAGER_RETRY: Duration = Duration::from_millis(5);
const RETRY: Duration = Duration::from_millis(50);
const LATE_RETRY: Duration = Duration::from_secs(1);
/// How long a `bind` or `connect` waits for the first DHCP lease.
const LEASE_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Standing {
    /// There has never been a daemon, so none is waited for.
    Alone,
    /// There is one, or the devices need none.
    Attached,
    /// Sockets have been waiting for it since then.
    Lost(Instant),
    /// They fail until it is back.
    Abandoned,
}

/// Makes each listener and UDP socket fail with `outage` or its port's refusal, and work if there is
/// neither. The lock is given up first, since a waker may own a socket and drop it.
fn tell_ports(mut attachment: MutexGuard<'_, Attachment>, outage: Option<&io::Error>) {
    let ports = attachment.take_news();
    drop(attachment);
    for (twin, refusal) in ports {
        twin.inbox.set_failure(outage.or(refusal.as_ref()));
    }
}

impl Driver {
    /// Before a port is taken: the kernel must not listen on it without a daemon. It waits for one
    /// that is lost.
    pub(super) fn get_ready(&self) -> io::Result<()> {
        let start = Instant::now();
        loop {
            self.check()?;
            let outcome = self.ensure_attached(&mut self.attachment.lock());
            match outcome {
                Err(error)
                    if error.kind() == ErrorKind::NotConnected && start.elapsed() < PATIENCE =>
                {
                    self.pause(EAGER_RETRY)
                }
                outcome => return outcome.and_then(|()| self.await_lease()),
            }
        }
    }

    /// Before a connection is made. That needs only the links, and can wait for a lost daemon as it
    /// would for a slow peer.
    pub(super) fn get_links(&self) -> io::Result<()> {
        match self.has_links.load(Ordering::SeqCst) {
            true => self.check().and_then(|()| self.await_lease()),
            false => self.get_ready(),
        }
    }

    fn check(&self) -> io::Result<()> {
        match self.failure.get() {
            Some(failure) => Err(io::Error::new(ErrorKind::NetworkDown, failure.clone())),
            None => Ok(()),
        }
    }

    fn await_lease(&self) -> io::Result<()> {
        let start = Instant::now();
        while self.stack.awaits_lease() {
            if start.elapsed() > LEASE_PATIENCE {
                let message = format!("{}: no DHCP lease in {LEASE_PATIENCE:?}", self.origin);
                return Err(io::Error::new(ErrorKind::TimedOut, message));
            }
            self.pause(Duration::from_millis(1));
        }
        Ok(())
    }

    /// Releases the claims that have ended and attaches again, as needed. Returns when to come back.
    pub(super) fn maintain(&self) -> Option<Duration> {
        // Frames must not wait for another thread's talk with the daemon.
        let Some(mut attachment) = self.attachment.try_lock() else {
            return Some(EAGER_RETRY);
        };
        for path in self.stack.take_ended_claimants() {
            attachment.release(&[super::narrowed(&path)], None);
        }
        let is_parting = self.release_parted(&mut attachment);
        let (outcome, mut outage) = (self.ensure_attached(&mut attachment), None);
        if let (Err(cause), Standing::Lost(since)) = (outcome, attachment.standing)
            && since.elapsed() >= PATIENCE
        {
            let why = format!("gave up after {PATIENCE:?}: {cause}");
            tracing::error!("{why}");
            attachment.standing = Standing::Abandoned;
            self.has_links.store(false, Ordering::SeqCst);
            outage = Some(io::Error::new(ErrorKind::NetworkDown, why));
        }
        let pause = match attachment.standing {
            Standing::Lost(since) if since.elapsed().as_secs() == 0 => Some(EAGER_RETRY),
            Standing::Lost(_) => Some(RETRY),
            Standing::Abandoned => Some(LATE_RETRY),
            _ => (is_parting || attachment.retry_at.is_some()).then_some(RETRY),
        };
        let is_attached = attachment.standing == Standing::Attached;
        match outage {
            Some(outage) => self.fail_sockets(attachment, &outage),
            None if is_attached && attachment.has_news => {
                tell_ports(attachment, self.check().err().as_ref())
            }
            None => drop(attachment),
        }
        if self.has_new_link.swap(false, Ordering::SeqCst) {
            self.stack.show_connections(self.now());
        }
        pause
    }

    pub(super) fn fail_sockets(&self, attachment: MutexGuard<'_, Attachment>, why: &io::Error) {
        tell_ports(attachment, Some(why));
        self.stack.fail_connections(self.now(), Errno::ENETDOWN);
    }

    /// Brings the attachment up to date, with one attempt to attach if there is no daemon.
    /// While a lost one is waited for, the error is `NotConnected`.
    pub(super) fn ensure_attached(&self, attachment: &mut Attachment) -> io::Result<()> {
        let (before, mut changes) = (attachment.standing, Vec::new());
        let outcome = attachment.refresh(&self.first().poller, &mut changes);
        attachment.standing = match (&outcome, before) {
            (Ok(()), _) => Standing::Attached,
            (Err(error), Standing::Attached) => {
                tracing::warn!("waiting up to {PATIENCE:?} for usnetd: {error}");
                Standing::Lost(Instant::now())
            }
            (Err(_), same) => same,
        };
        // Closing the connections also withdraws the poller's word of their end.
        let lost = before == Standing::Attached && outcome.is_err();
        let needs_upkeep = lost || (outcome.is_ok() && attachment.has_news);
        self.needs_upkeep.fetch_or(needs_upkeep, Ordering::SeqCst);
        if needs_upkeep || !changes.is_empty() {
            *self.refused_ports.lock() = attachment.refused_pool_ports();
            changes.into_iter().for_each(|change| self.apply(change));
            self.courses.lock().clear();
            self.ring_all();
        }
        self.has_links.fetch_or(outcome.is_ok(), Ordering::SeqCst);
        outcome.map_err(|error| match attachment.standing {
            Standing::Lost(_) => io::Error::new(ErrorKind::NotConnected, error),
            _ => error,
        })
    }

    fn apply(&self, change: Change) {
        let (link, receivers) = match change {
            Change::Altered(interface) => return self.stack.alter_link(interface),
            Change::Gone(link) => return self.stack.remove_link(link),
            Change::Cut(link) => {
                self.stack.disconnect_link(link);
                (link, Vec::new())
            }
            Change::Added(link) => {
                tracing::info!("attached to usnetd on {}", link.interface.name);
                let added = (link.interface.index, self.add_link(link));
                self.has_new_link.store(true, Ordering::SeqCst);
                self.needs_upkeep.store(true, Ordering::SeqCst);
                added
            }
        };
        let mut shares = Vec::from_iter(self.lanes.iter().map(|_| Vec::new()));
        for (pair, queue) in receivers.into_iter().enumerate() {
            shares[pair % self.lanes.len()].push(queue);
        }
        for (lane, share) in self.lanes.iter().zip(shares) {
            lane.new_receivers.lock().push((link, share));
        }
    }
}
