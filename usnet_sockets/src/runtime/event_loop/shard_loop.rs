//! One shard's event loop. The first also handles the daemon and the shadow sockets.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use usnet_devices::queue::{BusyPoll, Receive};
use usnet_packet::{Batch, Pool};
use usnet_sys::{Context, Poller};

use super::maintenance::Maintenance;
use super::poll_policy::{self, PollPolicy};
use crate::config::Config;
use crate::runtime::daemon::Session;
use crate::runtime::loop_handle::{LoopHandle, Receivers, token};
use crate::runtime::routing::Routing;
use crate::runtime::shadow::ShadowSockets;
use crate::runtime::stack::SharedStack;
use crate::runtime::udp_ports::UdpPorts;

/// The most batches in a row before timers and fds get a turn.
const MAX_BATCHES: usize = 8;
/// The timerfd is not set again for a deadline that is earlier by less than this.
const TIMER_SLACK: Duration = Duration::from_micros(50);

pub(super) struct EventLoop {
    shard: usize,
    stack: Arc<SharedStack>,
    handle: Arc<LoopHandle>,
    /// The queues of devices that need no daemon. If one fails, the stack stops.
    devices: Receivers,
    /// The queues of the channels from usnetd. If one fails, the session attaches again.
    channels: Receivers,
    batch: Batch,
    pool: Pool,
    shadows: Arc<ShadowSockets>,
    session: Arc<Session>,
    routes: Arc<Routing>,
    maintenance: Maintenance,
    /// When to run that next. Only the first loop ever does.
    maintain_at: Option<Instant>,
    /// Whether the thread always busy-polls instead of sleeping.
    always_polls: bool,
    /// Decided before the thread is pinned to a core.
    poll_window: Duration,
    /// Without a thread, this makes the epoll fd readable when a timer is due.
    timer: Option<TimerFd>,
    timer_expires: Option<Instant>,
}

impl EventLoop {
    pub(super) fn new(
        shard: usize,
        config: &Config,
        (session, routes): (&Arc<Session>, &Arc<Routing>),
        (shadows, udp_ports): (&Arc<ShadowSockets>, &Arc<UdpPorts>),
        devices: Receivers,
    ) -> io::Result<Self> {
        let new_timer = || TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC);
        let timer = (!config.thread).then(new_timer).transpose()?;
        let handle = Arc::clone(&session.ifaces.handles[shard]);
        let queues = devices.iter().map(|(_, queue)| queue.readiness());
        for fd in queues.chain(timer.as_ref().map(AsFd::as_fd)) {
            handle.poller.watch(fd, token::FRAMES)?;
        }
        if !config.thread {
            handle.poller.watch(routes.as_fd(), token::ROUTING)?;
        }
        Ok(Self {
            shard,
            stack: Arc::clone(&session.ifaces.stack),
            handle,
            devices,
            channels: Vec::new(),
            batch: Batch::default(),
            pool: Pool::default(),
            shadows: Arc::clone(shadows),
            session: Arc::clone(session),
            routes: Arc::clone(routes),
            maintenance: Maintenance::new(
                Arc::clone(session),
                Arc::clone(udp_ports),
                config.first_cpu.is_some(),
            ),
            maintain_at: None,
            always_polls: config.busy_poll,
            poll_window: BusyPoll::default_window(),
            timer,
            timer_expires: None,
        })
    }

    /// The body of a background thread.
    pub(super) fn run(mut self, is_stopped: &AtomicBool) -> io::Result<()> {
        self.handle.poller.unwatch(self.routes.as_fd());
        let (mut policy, start) = (PollPolicy::new(self.poll_window), Instant::now());
        while !is_stopped.load(Ordering::SeqCst) {
            let busy_polls = policy.should_poll(self.receive()?, start.elapsed());
            let timeout = self.run_timers(self.always_polls || busy_polls);
            if busy_polls {
                std::thread::yield_now();
            }
            self.wait(timeout)?;
        }
        Ok(())
    }

    /// Does what is due without blocking. The epoll fd becomes readable when there is more to do.
    pub(super) fn run_once(&mut self) -> io::Result<()> {
        let may_have_more = self.wait(Some(Duration::ZERO))? == Poller::MAX_TOKENS;
        self.receive()?;
        let (timeout, now) = (self.run_timers(false), Instant::now());
        if may_have_more || timeout == Some(Duration::ZERO) {
            self.handle.notifier.notify();
        } else if let Some((timer, timeout)) = self.timer.as_ref().zip(timeout)
            && (self.timer_expires).is_none_or(|at| at <= now || now + timeout + TIMER_SLACK < at)
        {
            let expiration = Expiration::OneShot(timeout.into());
            timer.set(expiration, TimerSetTimeFlags::empty())?;
            self.timer_expires = Some(now + timeout);
        }
        Ok(())
    }

    /// Runs the session's and the stack's timers, and returns how long the loop may sleep.
    fn run_timers(&mut self, busy_polls: bool) -> Option<Duration> {
        if self.maintain_at.is_some_and(|due| due <= Instant::now()) {
            self.maintain_at = self.maintenance.run();
        }
        let now = self.stack.now();
        let stack = self.stack.handle_timers(self.shard, now);
        let stack = stack.map(|due| (due.max(now) - now).into());
        let session = (self.maintain_at).map(|due| due.saturating_duration_since(Instant::now()));
        let mut queues = self.devices.iter_mut().chain(&mut self.channels);
        match !busy_polls && queues.all(|(_, queue)| queue.prepare_to_sleep()) {
            true => stack.into_iter().chain(session).min(),
            false => Some(Duration::ZERO),
        }
    }

    /// Waits for epoll events and handles them. Returns how many there were.
    fn wait(&mut self, timeout: Option<Duration>) -> io::Result<usize> {
        let mut tokens = self.handle.poller.wait(timeout)?;
        self.stack.shards[self.shard].mark_awake();
        tokens.try_fold(0, |count, token| self.dispatch(token).map(|()| count + 1))
    }

    fn dispatch(&mut self, token: u64) -> io::Result<()> {
        match token {
            token::FRAMES => {}
            token::WAKE => {
                self.handle.has_responded.store(true, Ordering::SeqCst);
                let new_receivers = std::mem::take(&mut *self.handle.new_receivers.lock());
                for (iface, queues) in new_receivers {
                    self.replace_channel(iface, queues)?;
                }
                if self.shard == 0 && self.session.take_maintenance_request() {
                    self.maintain_at = Some(Instant::now());
                }
            }
            token::DAEMON => self.maintain_at = Some(Instant::now()),
            token::ROUTING => self.routes.run_once(Some(Duration::ZERO))?,
            _ => self.shadows.handle_event(token),
        }
        Ok(())
    }

    /// Passes received frames to the stack, and returns their [weight](poll_policy::weight).
    fn receive(&mut self) -> io::Result<usize> {
        let mut weight = 0;
        for _ in 0..MAX_BATCHES {
            match self.receive_from_each_queue()? {
                0 => break,
                more => weight += more,
            }
        }
        Ok(weight)
    }

    fn receive_from_each_queue(&mut self) -> io::Result<usize> {
        let (mut weight, stack) = (0, &self.stack);
        let mut receive = |(iface, queue): &mut (u32, Box<dyn Receive>)| {
            let result = queue.dequeue(&mut self.batch, &mut self.pool);
            if !self.batch.is_empty() {
                weight += poll_policy::weight(&self.batch);
                stack.handle_frames(stack.now(), *iface, &mut self.batch, &mut self.pool);
            }
            result
        };
        let outcome = self.devices.iter_mut().try_for_each(&mut receive);
        outcome.context("a device is gone")?;
        let failure = |channel: &mut (u32, _)| Some((channel.0, receive(channel).err()?));
        if let Some((iface, error)) = self.channels.iter_mut().find_map(failure) {
            tracing::warn!("a channel from usnetd is broken: {error}");
            self.replace_channel(iface, Vec::new())?;
            self.session.handle_broken_channel(self.shard, iface);
        }
        Ok(weight)
    }

    fn replace_channel(&mut self, iface: u32, queues: Receivers) -> io::Result<()> {
        let poller = &self.handle.poller;
        for (_, queue) in self.channels.extract_if(.., |(of, _)| *of == iface) {
            poller.unwatch(queue.readiness());
        }
        for queue in queues {
            poller.watch(queue.1.readiness(), token::FRAMES)?;
            self.channels.push(queue);
        }
        Ok(())
    }
}
