//! The background thread: takes frames, runs timers, and gets the daemon back when it is lost.

use std::convert::Infallible;
use std::io;
use std::os::fd::AsFd;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::unistd::Pid;
use usnet_devices::Pool;
use usnet_devices::os::Context;
use usnet_devices::os::network::Changes;
use usnet_devices::queue::{Batch, Receive};

use super::{Driver, Token, narrowed};
use crate::config::Config;
use crate::stack::Path;

/// How long sockets wait for a lost daemon before they fail, and how often it is looked for.
const PATIENCE: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_millis(50);
/// The most batches in a row before timers and descriptors get a turn.
const MAX_BATCHES: usize = 8;

/// Each channel's receive queues, with the index of its interface.
pub(super) type Receivers = Vec<(u32, Box<dyn Receive>)>;

struct Background<'a> {
    driver: &'a Driver,
    changes: Changes,
    /// Those of the devices that need no daemon, and those of its channels.
    direct: Receivers,
    channels: Receivers,
    batch: Batch,
    pool: Pool,
    /// When to see to the attachment next.
    maintain_at: Option<Instant>,
    lost_at: Option<Instant>,
    to_release: Vec<Path>,
}

/// Starts the thread. If it ever stops, all sockets fail.
pub(super) fn spawn(
    driver: Arc<Driver>,
    changes: Changes,
    direct: Receivers,
    config: &Config,
) -> io::Result<()> {
    let spin = config.spin;
    let work = move || {
        let background = Background {
            driver: &driver,
            changes,
            direct,
            channels: Vec::new(),
            batch: Batch::default(),
            pool: Pool::default(),
            maintain_at: None,
            lost_at: None,
            to_release: Vec::new(),
        };
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| background.run(spin)));
        let Err(error) = outcome
            .unwrap_or_else(|_| Err(io::Error::other("it panicked")))
            .context("usnet_sockets' background thread has stopped");
        tracing::error!("{error}");
        driver.attachment.lock().fail_listeners(&error);
        driver.stack.fail_connections(driver.now(), Errno::ENETDOWN);
    };

    // The thread inherits its processors and its signal mask, so no signal ever goes to it.
    let (this, mut pinned) = (Pid::from_raw(0), CpuSet::new());
    let processors = config.processor.map(|processor| {
        let before = sched_getaffinity(this)?;
        pinned
            .set(processor)
            .and_then(|()| sched_setaffinity(this, &pinned))
            .map(|()| before)
    });
    let processors = processors
        .transpose()
        .context("BG_THREAD_PIN_CPU_ID: no such processor for this process")?;
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let spawned = std::thread::Builder::new().name("usnet".into()).spawn(work);
    mask.thread_set_mask()?;
    processors.map_or(Ok(()), |before| sched_setaffinity(this, &before))?;
    spawned.map(drop)
}

impl Background<'_> {
    fn run(mut self, spin: bool) -> io::Result<Infallible> {
        let Driver { stack, poller, .. } = self.driver;
        poller.watch(self.changes.as_fd(), Token::TABLES)?;
        self.direct
            .iter()
            .try_for_each(|(_, queue)| poller.watch(queue.readiness(), Token::FRAMES))?;
        loop {
            for _ in 0..MAX_BATCHES {
                if !self.take_frames()? {
                    break;
                }
            }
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
            let idle = !spin
                && self
                    .direct
                    .iter_mut()
                    .chain(&mut self.channels)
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
    fn take_frames(&mut self) -> io::Result<bool> {
        let mut any = false;
        let mut take = |(interface, queue): &mut (u32, Box<dyn Receive>)| {
            let result = queue.dequeue(&mut self.batch, &mut self.pool);
            if !self.batch.is_empty() {
                any = true;
                self.driver.stack.handle_frames(
                    self.driver.now(),
                    *interface,
                    &mut self.batch,
                    &mut self.pool,
                );
            }
            result
        };
        self.direct
            .iter_mut()
            .try_for_each(&mut take)
            .context("its device is gone")?;
        let failure = |channel: &mut (u32, _)| take(channel).err().map(|error| (channel.0, error));
        if let Some((link, error)) = self.channels.iter_mut().find_map(failure) {
            tracing::warn!("a channel from usnetd is broken: {error}");
            self.replace_channel(link, Vec::new())?;
            // Unless it was an earlier endpoint's.
            let attachment = self.driver.attachment.lock();
            let replaced = self
                .driver
                .new_receivers
                .lock()
                .iter()
                .any(|new| new.0 == link);
            let mut endpoints = attachment.endpoints.iter();
            let endpoint = endpoints.find(|endpoint| endpoint.link == link && !replaced);
            endpoint.inspect(|endpoint| endpoint.client.hang_up());
        }
        Ok(any)
    }

    fn replace_channel(&mut self, link: u32, queues: Receivers) -> io::Result<()> {
        let poller = &self.driver.poller;
        for (_, queue) in self.channels.extract_if(.., |(of, _)| *of == link) {
            poller.forget(queue.readiness());
        }
        for queue in queues {
            poller.watch(queue.1.readiness(), Token::FRAMES)?;
            self.channels.push(queue);
        }
        Ok(())
    }

    fn handle(&mut self, token: u64) -> io::Result<()> {
        match token {
            Token::FRAMES => {}
            Token::ALARM => {
                let news = std::mem::take(&mut *self.driver.new_receivers.lock());
                for (link, queues) in news {
                    self.replace_channel(link, queues)?;
                }
                self.to_release
                    .append(&mut self.driver.stack.take_ended_survivors());
                if self.driver.lost_daemon.swap(false, Ordering::SeqCst)
                    || !self.to_release.is_empty()
                {
                    self.maintain_at.get_or_insert_with(Instant::now);
                }
            }
            Token::DAEMON => self.maintain_at = Some(Instant::now()),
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
            return attachment.retry_at.is_some();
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
