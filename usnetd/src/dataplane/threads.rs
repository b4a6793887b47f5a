//! The worker threads: their event loop, and the handle through which the control thread runs jobs
//! on them.

use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{io, mem, thread, vec};

use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use usnet_control::Filter;
use usnet_devices::queue::{BusyPoll, Queues};
use usnet_sys::{Context, Notifier};

use super::worker::{Activity, Worker, WorkerQueues};
use crate::ipc::ForwarderConfig;
use crate::switch::{EndpointId, InterfaceId, Link, Seconds, Switch};

const JOB_TOKEN: u64 = u64::MAX;
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// How many times a drain is resumed after it has stopped for congested hand-off queues.
const MAX_DRAIN_ROUNDS: usize = 8;

/// A closure that runs on a worker, and gets the worker's clock.
pub trait Job<T>: FnOnce(&mut Worker, Seconds) -> T + Send + 'static {}
impl<T, F: FnOnce(&mut Worker, Seconds) -> T + Send + 'static> Job<T> for F {}

type BoxedJob = Box<dyn Job<()>>;

/// The control thread's handle on the workers.
///
/// A job runs between two iterations of a worker's event loop, and the caller waits for its result.
/// Every change to a switch must be made on all workers, so that they differ only in flows and counters.
#[derive(Clone)]
pub struct Workers(Rc<[(mpsc::SyncSender<BoxedJob>, Notifier)]>);

impl Workers {
    /// Starts the threads. If one of them fails, the process exits, and the supervisor replaces it.
    pub(crate) fn start(config: &ForwarderConfig, bind_notifier: Notifier) -> io::Result<Self> {
        let busy_poll = BusyPoll::new(match config.busy_poll {
            true => Duration::MAX,
            false => BusyPoll::default_window(),
        });
        let settings = config.settings;
        let switches =
            (0..settings.workers).map(|number| Switch::for_worker(settings, number, &config.rss));
        let (start, mut handles) = (Instant::now(), Vec::new());
        for mut worker in Worker::new_group(switches, busy_poll, Some(Arc::new(bind_notifier)))? {
            let (sender, jobs) = mpsc::sync_channel(1);
            handles.push((sender, Notifier::new(&worker.rx.poller, JOB_TOKEN)?));
            let thread = thread::Builder::new().name("usnetd-worker".into());
            thread.spawn(move || {
                let run = AssertUnwindSafe(|| event_loop(&mut worker, &jobs, start));
                if let Ok(Err(error)) = panic::catch_unwind(run) {
                    tracing::error!("forwarding failed: {error}");
                }
                std::process::exit(1);
            })?;
        }
        let workers = Self(handles.into());
        for (number, &cpu) in (0..workers.count()).zip(config.processors.iter().cycle()) {
            let pinned = workers.one(number, move |_, _| {
                let mut set = CpuSet::new();
                set.set(cpu)?;
                sched_setaffinity(Pid::from_raw(0), &set)
            });
            pinned.context(format_args!("pinning a worker to processor {cpu}"))?;
        }
        Ok(workers)
    }

    pub(crate) fn count(&self) -> usize {
        self.0.len()
    }

    /// Sends a job, and returns a function that waits for its result.
    fn submit<T: Send + 'static>(&self, number: usize, job: impl Job<T>) -> impl FnOnce() -> T {
        let ((jobs, notifier), (reply, result)) = (&self.0[number], mpsc::sync_channel(1));
        let _ = jobs.send(Box::new(move |worker: &mut Worker, now| {
            let _ = reply.send(job(worker, now));
        }));
        notifier.notify();
        move || result.recv().expect("the process exits with any worker")
    }

    pub(crate) fn one<T: Send + 'static>(&self, number: usize, job: impl Job<T>) -> T {
        self.submit(number, job)()
    }

    /// Runs `job` on all workers in parallel, and returns the result of each.
    pub(crate) fn each<T: Send + 'static>(&self, job: impl Job<T> + Clone) -> vec::IntoIter<T> {
        let waits = Vec::from_iter((0..self.count()).map(|it| self.submit(it, job.clone())));
        Vec::from_iter(waits.into_iter().map(|wait| wait())).into_iter()
    }

    /// Runs a job whose result is the same on all workers, and returns that result.
    pub fn all<T: Send + 'static>(&self, job: impl Job<T> + Clone) -> T {
        self.each(job).next().expect("there is a worker")
    }

    /// Distributes a link's new queues, starting with worker `first` modulo the number of workers.
    pub(crate) fn add_queues(
        &self,
        interface: InterfaceId,
        link: Link,
        queues: Queues,
        first: usize,
    ) -> io::Result<()> {
        let parts = WorkerQueues::distribute(queues, first, self.count());
        // Every worker gets its part even after an error, so that they agree on the link's queues.
        let mut result = Ok(());
        for (number, part) in parts.into_iter().enumerate() {
            let add = move |worker: &mut Worker, _| worker.add_queues(interface, link, part);
            result = result.and(self.one(number, add));
        }
        result
    }

    pub(crate) fn start_capture(&self, id: u64, filter: Filter, socket: OwnedFd) {
        let socket = Arc::new(socket);
        self.all(move |worker, _| worker.capture().start(id, filter, socket));
    }

    /// Forwards what an endpoint has sent so far. Call this before the endpoint loses a claim, or its
    /// last frames would be dropped as spoofed.
    pub(crate) fn drain(&self, id: EndpointId) {
        for _ in 0..MAX_DRAIN_ROUNDS {
            let mut finished = self.each(move |worker, now| worker.drain(id, now));
            // A frame can be handed off twice: to be classified, and then to be transmitted.
            if self.count() > 1 {
                self.all(Worker::catch_up);
                self.all(Worker::catch_up);
            }
            if finished.all(|is_finished| is_finished) {
                break;
            }
        }
    }
}

fn event_loop(
    worker: &mut Worker,
    jobs: &mpsc::Receiver<BoxedJob>,
    start: Instant,
) -> io::Result<Infallible> {
    let mut timeout = Some(Duration::ZERO);
    let (mut last_sweep, mut needs_sweep) = (0, false);
    let (mut job, mut next_job_at) = (None::<BoxedJob>, Duration::ZERO);
    loop {
        let tokens = worker.rx.poller.wait(timeout)?;
        let time = start.elapsed();
        let now = time.as_secs() as Seconds;
        for token in tokens {
            needs_sweep = true;
            match token {
                JOB_TOKEN => job = job.or_else(|| jobs.try_recv().ok()),
                _ => worker.wake(token),
            }
        }
        // Jobs get at most a quarter of the worker's time, so clients cannot use them to stall it.
        if let Some(job) = job.take_if(|_| time >= next_job_at) {
            job(worker, now);
            next_job_at = time + 4 * (start.elapsed() - time);
        }
        let activity = worker.poll(time);
        if mem::replace(&mut last_sweep, now) != now {
            needs_sweep = worker.switch().sweep(now) || activity != Activity::Idle;
        }
        if activity == Activity::Polling {
            thread::yield_now();
        }
        let timeouts = [
            (activity != Activity::Idle).then_some(Duration::ZERO),
            job.as_ref().map(|_| next_job_at - time),
            worker.timeout(time),
            needs_sweep.then_some(SWEEP_INTERVAL),
        ];
        timeout = timeouts.into_iter().flatten().min();
    }
}
