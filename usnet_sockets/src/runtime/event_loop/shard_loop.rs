//! The work that goes on beside the program's calls: takes a shard's frames and runs its timers. The
//! first shard's pump also gets the daemon back when it is lost.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use usnet_devices::host::Monitor;
use usnet_devices::queue::Receive;
use usnet_packet::Batch;
use usnet_packet::Pool;
use usnet_sys::{Context, Poller};

use super::trickle::{self, Trickle};
use super::{Driver, Token};
use crate::config::Config;

/// The most batches in a row before timers and descriptors get a turn.
const MAX_BATCHES: usize = 8;
/// The timer is not set again for a deadline that is earlier by less than this.
const SLACK: Duration = Duration::from_micros(50);

/// Each channel's receive queues, with the index of its interface.
pub(super) type Receivers = Vec<(u32, Box<dyn Receive>)>;

pub(super) struct Pump {
    shard: usize,
    changes: Option<Monitor>,
    /// Those of the devices that need no daemon, and those of its channels.
    direct: Receivers,
    channels: Receivers,
    batch: Batch,
    pool: Pool,
    /// When to see to the attachment next.
    maintain_at: Option<Instant>,
    /// Whether the thread always polls instead of sleeping.
    spin: bool,
    /// Without a thread: what makes the poller readable when a turn is due, and when it will.
    timer: Option<TimerFd>,
    timer_at: Option<Instant>,
}

impl Pump {
    pub(super) fn new(
        shard: usize,
        poller: &Poller,
        changes: Option<Monitor>,
        direct: Receivers,
        config: &Config,
    ) -> io::Result<Self> {
        changes
            .iter()
            .try_for_each(|changes| poller.watch(changes.as_fd(), Token::TABLES))?;
        direct
            .iter()
            .try_for_each(|(_, queue)| poller.watch(queue.readiness(), Token::FRAMES))?;
        let timer = (!config.thread)
            .then(|| TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC));
        let timer = timer.transpose()?;
        timer
            .iter()
            .try_for_each(|timer| poller.watch(timer.as_fd(), Token::FRAMES))?;
        Ok(Self {
            shard,
            changes,
            direct,
            channels: Vec::new(),
            batch: Batch::default(),
            pool: Pool::default(),
            maintain_at: None,
            spin: config.busy_poll,
            timer,
            timer_at: None,
        })
    }

    /// Works until the stack is stopped.
    pub(super) fn run(mut self, driver: &Driver) -> io::Result<()> {
        let (mut trickle, start) = (Trickle::new(), Instant::now());
        while !driver.is_stopped.load(Ordering::SeqCst) {
            let polls = trickle.goes_on(self.take_frames(driver)?, start.elapsed());
            let timeout = self.finish(driver, self.spin || polls);
            if polls {
                std::thread::yield_now();
            }
            self.wait(driver, timeout)?;
        }
        Ok(())
    }

    /// Does what there is to do now, and leaves the poller to become readable when there is more.
    pub(super) fn turn(&mut self, driver: &Driver) -> io::Result<()> {
        let is_crowded = self.wait(driver, Some(Duration::ZERO))? == Poller::MAX_TOKENS;
        self.take_frames(driver)?;
        let (timeout, now) = (self.finish(driver, false), Instant::now());
        if is_crowded || timeout == Some(Duration::ZERO) {
            driver.lanes[self.shard].alarm.notify();
        } else if let Some((timer, timeout)) = self.timer.as_ref().zip(timeout)
            && self
                .timer_at
                .is_none_or(|set| set <= now || now + timeout + SLACK < set)
        {
            timer.set(
                Expiration::OneShot(timeout.into()),
                TimerSetTimeFlags::empty(),
            )?;
            self.timer_at = Some(now + timeout);
        }
        Ok(())
    }

    /// Does the rest of a turn, after the frames. Returns how long it may sleep.
    fn finish(&mut self, driver: &Driver, spin: bool) -> Option<Duration> {
        if self.maintain_at.is_some_and(|due| due <= Instant::now()) {
            self.maintain_at = driver.maintain().map(|pause| Instant::now() + pause);
        }

        let now = driver.now();
        let timers = driver
            .stack
            .handle_timers(self.shard, now)
            .map(|due| (due.max(now) - now).into());
        let upkeep = self
            .maintain_at
            .map(|due| due.saturating_duration_since(Instant::now()));
        let mut queues = self.direct.iter_mut().chain(&mut self.channels);
        let may_sleep = !spin && queues.all(|(_, queue)| queue.prepare_to_sleep());
        match may_sleep {
            true => timers.into_iter().chain(upkeep).min(),
            false => Some(Duration::ZERO),
        }
    }

    /// Returns how many tokens there were.
    fn wait(&mut self, driver: &Driver, timeout: Option<Duration>) -> io::Result<usize> {
        let mut tokens = driver.lanes[self.shard].poller.wait(timeout)?;
        driver.stack.driver_is_awake(self.shard);
        tokens.try_fold(0, |count, token| {
            self.handle(driver, token).map(|()| count + 1)
        })
    }

    /// Takes a turn's frames, and returns their [weight](trickle::weight).
    fn take_frames(&mut self, driver: &Driver) -> io::Result<usize> {
        let mut weight = 0;
        for _ in 0..MAX_BATCHES {
            match self.take_batches(driver)? {
                0 => break,
                more => weight += more,
            }
        }
        Ok(weight)
    }

    /// The same for one batch from each queue.
    fn take_batches(&mut self, driver: &Driver) -> io::Result<usize> {
        let mut weight = 0;
        let mut take = |(interface, queue): &mut (u32, Box<dyn Receive>)| {
            let result = queue.dequeue(&mut self.batch, &mut self.pool);
            if !self.batch.is_empty() {
                weight += trickle::weight(&self.batch);
                driver.stack.handle_frames(
                    driver.now(),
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
            self.replace_channel(driver, link, Vec::new())?;
            // Unless it was an earlier endpoint's.
            let attachment = driver.attachment.lock();
            let replaced = driver.lanes[self.shard]
                .new_receivers
                .lock()
                .iter()
                .any(|new| new.0 == link);
            let mut endpoints = attachment.endpoints.iter();
            let endpoint = endpoints.find(|endpoint| endpoint.link == link && !replaced);
            endpoint.inspect(|endpoint| endpoint.client.hang_up());
        }
        Ok(weight)
    }

    fn replace_channel(&mut self, driver: &Driver, link: u32, queues: Receivers) -> io::Result<()> {
        let poller = &driver.lanes[self.shard].poller;
        for (_, queue) in self.channels.extract_if(.., |(of, _)| *of == link) {
            poller.unwatch(queue.readiness());
        }
        for queue in queues {
            poller.watch(queue.1.readiness(), Token::FRAMES)?;
            self.channels.push(queue);
        }
        Ok(())
    }

    fn handle(&mut self, driver: &Driver, token: u64) -> io::Result<()> {
        match token {
            Token::FRAMES => {}
            Token::ALARM => {
                driver.lanes[self.shard]
                    .has_answered
                    .store(true, Ordering::SeqCst);
                let news = std::mem::take(&mut *driver.lanes[self.shard].new_receivers.lock());
                for (link, queues) in news {
                    self.replace_channel(driver, link, queues)?;
                }
                if self.shard == 0
                    && (driver.needs_upkeep.swap(false, Ordering::SeqCst)
                        || driver.stack.has_ended_claimants())
                {
                    self.maintain_at = Some(Instant::now());
                }
            }
            Token::DAEMON => self.maintain_at = Some(Instant::now()),
            Token::TABLES => {
                if self.changes.as_mut().is_some_and(|changes| changes.take())
                    && let Err(error) = driver.read_tables()
                {
                    tracing::warn!("keeping the old routes: {error}");
                }
            }
            twin => driver.hear_twin(twin),
        }
        Ok(())
    }
}
