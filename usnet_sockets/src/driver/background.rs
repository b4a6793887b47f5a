//! The background thread: takes frames, runs timers, and gets the daemon back when it is lost.

use std::convert::Infallible;
use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use usnet_devices::Pool;
use usnet_devices::os::network::Changes;
use usnet_devices::queue::{Batch, Receive};

use super::{Driver, Token, narrowed};
use crate::stack::Path;

/// How long sockets wait for a lost daemon before they fail, and how often it is looked for.
const PATIENCE: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_millis(50);
/// The most batches in a row before timers and descriptors get a turn.
const MAX_BATCHES: usize = 8;

/// Each channel's receive queues, with the index of its interface.
pub(super) type Receivers = Vec<(u32, Box<dyn Receive>)>;

pub(super) struct Background<'a> {
    driver: &'a Driver,
    changes: Changes,
    receivers: Receivers,
    batch: Batch,
    pool: Pool,
    /// When to see to the attachment next.
    maintain_at: Option<Instant>,
    lost_at: Option<Instant>,
    to_release: Vec<Path>,
}

impl<'a> Background<'a> {
    pub(super) fn new(driver: &'a Driver, changes: Changes) -> Self {
        Self {
            driver,
            changes,
            receivers: Vec::new(),
            batch: Batch::default(),
            pool: Pool::default(),
            maintain_at: None,
            lost_at: None,
            to_release: Vec::new(),
        }
    }

    pub(super) fn run(mut self) -> io::Result<Infallible> {
        let Driver { stack, poller, .. } = self.driver;
        poller.watch(self.changes.as_fd(), Token::TABLES)?;
        loop {
            (0..MAX_BATCHES).find(|_| !self.take_frames());
            if self.maintain_at.is_some_and(|due| due <= Instant::now()) {
                self.maintain_at = self.maintain().then(|| Instant::now() + RETRY);
            }

            let now = self.driver.now();
            let timers = stack
                .handle_timers(now)
                .map(|due| (due.max(now) - now).into());
            let upkeep = self
                .maintain_at
                .map(|due| due.saturating_duration_since(Instant::now()));
            let idle = self
                .receivers
                .iter_mut()
                .all(|(_, queue)| queue.prepare_to_sleep());
            let tokens = poller.wait(if idle {
                timers.into_iter().chain(upkeep).min()
            } else {
                Some(Duration::ZERO)
            })?;
            stack.driver_is_awake();
            for token in tokens {
                self.handle(token)?;
            }
        }
    }

    /// Takes one batch from each queue, and says whether there were any frames.
    fn take_frames(&mut self) -> bool {
        let mut any = false;
        for (interface, queue) in &mut self.receivers {
            if let Err(error) = queue.dequeue(&mut self.batch, &mut self.pool) {
                tracing::error!("the channel from usnetd is broken: {error}");
                self.driver.attachment.lock().endpoints.clear();
                self.maintain_at = Some(Instant::now());
            }
            if !self.batch.is_empty() {
                any = true;
                self.driver.stack.handle_frames(
                    self.driver.now(),
                    *interface,
                    &mut self.batch,
                    &mut self.pool,
                );
            }
        }
        any
    }

    fn handle(&mut self, token: u64) -> io::Result<()> {
        match token {
            Token::FRAMES => {}
            Token::ALARM => {
                if let Some(receivers) = self.driver.new_receivers.lock().take() {
                    self.receivers
                        .iter()
                        .for_each(|(_, queue)| self.driver.poller.forget(queue.readiness()));
                    self.receivers = receivers;
                    for (_, queue) in &self.receivers {
                        self.driver.poller.watch(queue.readiness(), Token::FRAMES)?;
                    }
                }
                self.to_release
                    .append(&mut self.driver.stack.take_ended_survivors());
                if !self.to_release.is_empty() {
                    self.maintain_at.get_or_insert_with(Instant::now);
                }
            }
            Token::HANGUP => self.maintain_at = Some(Instant::now()),
            Token::TABLES => {
                if self.changes.take()
                    && let Err(error) = self.driver.read_tables()
                {
                    tracing::warn!("keeping the old routes: {error}");
                }
            }
            twin => {
                let listener = self.driver.twins.lock().get(&twin).cloned();
                listener.inspect(|listener| listener.announce_twin());
            }
        }
        Ok(())
    }

    /// Releases claims and attaches again, as needed. Returns whether to come back.
    fn maintain(&mut self) -> bool {
        // Frames must not wait for another thread's talk with the daemon.
        let Some(mut attachment) = self.driver.attachment.try_lock() else {
            return true;
        };
        for path in self.to_release.drain(..) {
            attachment.release(&[narrowed(&path)]);
        }
        let Err(error) = self.driver.ensure_attached(&mut attachment) else {
            self.lost_at = None;
            return false;
        };
        let lost_at = *self.lost_at.get_or_insert_with(|| {
            tracing::warn!("waiting up to {PATIENCE:?} for usnetd: {error}");
            Instant::now()
        });
        if lost_at.elapsed() < PATIENCE {
            return true;
        }
        self.lost_at = None;
        let error = io::Error::new(
            io::ErrorKind::NetworkDown,
            format!("gave up after {PATIENCE:?}: {error}"),
        );
        tracing::error!("{error}");
        attachment.fail_listeners(&error);
        self.driver
            .stack
            .fail_connections(self.driver.now(), Errno::ENETDOWN);
        false
    }
}
