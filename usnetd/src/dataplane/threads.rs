//! The threads that forward. They wait for nothing but frames, and no client can make them wait.

use std::convert::Infallible;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use usnet_devices::queue::{BusyPoll, Queues};
use usnet_sys::{Context, Notifier, Poller};

use super::{Mail, Pace, Plane, Share};
use crate::ipc::ForwarderConfig;
use crate::switch::{InterfaceId, Link, Seconds, Switch};

const JOBS: u64 = u64::MAX;
const MAIL: u64 = u64::MAX - 1;
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
const STALL_RETRY: Duration = Duration::from_millis(1);

type Job = Box<dyn FnOnce(&mut Plane, Seconds) + Send>;

/// The control thread's handle on the forwarding threads. What it changes in one worker's switch it
/// changes in all, so that they stay alike but for their flows and counts.
pub(super) struct Workers(Vec<(mpsc::SyncSender<Job>, Notifier)>);

impl Workers {
    /// Starts forwarding. If that ever stops, the process exits. `on_asking` makes each an alarm.
    pub(super) fn start(
        policy: &ForwarderConfig,
        on_asking: impl Fn() -> io::Result<Notifier>,
    ) -> io::Result<Self> {
        let pollers = (0..policy.settings.workers).map(|_| Poller::new().map(Arc::new));
        let pollers = pollers.collect::<io::Result<Vec<_>>>()?;
        let alarms = pollers.iter().map(|poller| Notifier::new(poller, MAIL));
        let mails = Mail::between(alarms.collect::<Result<_, _>>()?);
        let lull = BusyPoll::new(if policy.busy_poll {
            Duration::MAX
        } else {
            BusyPoll::LONGEST
        });
        let (start, mut handles) = (Instant::now(), Vec::new());
        for (number, (poller, mail)) in pollers.into_iter().zip(mails).enumerate() {
            let switch = Switch::for_worker(policy.settings, number);
            let mut plane = Plane::new(switch, Arc::clone(&poller), mail, lull, Some(on_asking()?));
            let (jobs, inbox) = mpsc::sync_channel(1);
            handles.push((jobs, Notifier::new(&poller, JOBS)?));
            let work = move || {
                let run = AssertUnwindSafe(|| run(&mut plane, &poller, &inbox, start));
                if let Ok(Err(error)) = panic::catch_unwind(run) {
                    tracing::error!("forwarding failed: {error}");
                }
                std::process::exit(1);
            };
            std::thread::Builder::new()
                .name("usnetd-worker".into())
                .spawn(work)?;
        }
        let workers = Self(handles);
        for (number, &processor) in (0..workers.count()).zip(policy.processors.iter().cycle()) {
            let pinned = workers.one(number, move |_, _| {
                let mut set = CpuSet::new();
                set.set(processor)
                    .and_then(|()| sched_setaffinity(Pid::from_raw(0), &set))
            });
            pinned.context(format_args!("pinning a worker to processor {processor}"))?;
        }
        Ok(workers)
    }

    pub(super) fn count(&self) -> usize {
        self.0.len()
    }

    fn begin<T: Send + 'static>(
        &self,
        number: usize,
        job: impl FnOnce(&mut Plane, Seconds) -> T + Send + 'static,
    ) -> impl FnOnce() -> T {
        let ((jobs, alarm), (reply, result)) = (&self.0[number], mpsc::sync_channel(1));
        let _ = jobs.send(Box::new(move |plane, now| {
            let _ = reply.send(job(plane, now));
        }));
        alarm.notify();
        move || result.recv().expect("the process ends with any worker")
    }

    /// Runs `job` between two rounds of one worker, and waits for its result.
    pub(super) fn one<T: Send + 'static>(
        &self,
        number: usize,
        job: impl FnOnce(&mut Plane, Seconds) -> T + Send + 'static,
    ) -> T {
        self.begin(number, job)()
    }

    /// The same on each worker, with their results in order.
    pub(super) fn each<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Plane, Seconds) -> T + Clone + Send + 'static,
    ) -> Vec<T> {
        let begun = Vec::from_iter((0..self.count()).map(|number| self.begin(number, job.clone())));
        begun.into_iter().map(|result| result()).collect()
    }

    /// The same for a change whose result is the same on all.
    pub(super) fn all<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Plane, Seconds) -> T + Clone + Send + 'static,
    ) -> T {
        self.each(job).swap_remove(0)
    }

    /// Gives a link further queues, of which the first goes to the worker that `first` comes to.
    pub(super) fn add(
        &self,
        interface: InterfaceId,
        link: Link,
        queues: Queues,
        first: usize,
    ) -> io::Result<()> {
        let shares = Share::deal(queues, first, self.count())
            .into_iter()
            .enumerate();
        let add =
            |(number, share)| self.one(number, move |plane, _| plane.add(interface, link, share));
        Vec::from_iter(shares.map(add)).into_iter().collect()
    }
}

fn run(
    plane: &mut Plane,
    poller: &Poller,
    jobs: &mpsc::Receiver<Job>,
    start: Instant,
) -> io::Result<Infallible> {
    let (mut timeout, mut swept, mut expiring) = (Some(Duration::ZERO), 0, false);
    let (mut job, mut next_job) = (None::<Job>, Duration::ZERO);
    loop {
        let tokens = poller.wait(timeout)?;
        let time = start.elapsed();
        let now = time.as_secs() as Seconds;
        for token in tokens {
            expiring = true;
            match token {
                JOBS => job = job.or_else(|| jobs.try_recv().ok()),
                MAIL => {}
                source => plane.wake(source),
            }
        }
        // Jobs get a quarter of the time at most, however long clients contrive to make them.
        if let Some(job) = job.take_if(|_| time >= next_job) {
            job(plane, now);
            next_job = time + 4 * (start.elapsed() - time);
        }
        let pace = plane.round(time);
        if std::mem::replace(&mut swept, now) != now {
            expiring = plane.switch().sweep(now) || pace != Pace::Asleep;
        }
        if pace == Pace::Polling {
            std::thread::yield_now();
        }
        let wanted = [
            (pace != Pace::Asleep).then_some(Duration::ZERO),
            job.as_ref().map(|_| next_job - time),
            plane.deadline().map(|at| at.saturating_sub(time)),
            plane.is_stalled().then_some(STALL_RETRY),
            expiring.then_some(SWEEP_INTERVAL),
        ];
        timeout = wanted.into_iter().flatten().min();
    }
}
