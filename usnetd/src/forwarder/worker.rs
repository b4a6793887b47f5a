//! The thread that forwards. It waits for nothing but frames, and no client can make it wait.

use std::convert::Infallible;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use usnet_devices::os::{Alarm, Poller};

use super::Plane;
use crate::switch::{Seconds, Switch};

const JOBS: u64 = u64::MAX;
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
const STALL_RETRY: Duration = Duration::from_millis(1);

type Job = Box<dyn FnOnce(&mut Plane, Seconds) + Send>;

/// The control thread's handle on the forwarding thread.
pub(super) struct Worker {
    jobs: mpsc::SyncSender<Job>,
    alarm: Alarm,
}

impl Worker {
    /// Starts forwarding. If that ever stops, the process exits.
    pub(super) fn start(switch: Switch, on_asking: Alarm) -> io::Result<Self> {
        let poller = Arc::new(Poller::new()?);
        let alarm = Alarm::new(&poller, JOBS)?;
        let mut plane = Plane::new(switch, Arc::clone(&poller), Some(on_asking));
        let (jobs, inbox) = mpsc::sync_channel(1);
        std::thread::Builder::new()
            .name("usnetd-worker".into())
            .spawn(move || {
                let outcome =
                    panic::catch_unwind(AssertUnwindSafe(|| run(&mut plane, &poller, &inbox)));
                if let Ok(Err(error)) = outcome {
                    tracing::error!("forwarding failed: {error}");
                }
                std::process::exit(1);
            })?;
        Ok(Self { jobs, alarm })
    }

    /// Runs `job` between two rounds, and waits for its result.
    pub(super) fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Plane, Seconds) -> T + Send + 'static,
    ) -> T {
        let (reply, result) = mpsc::sync_channel(1);
        let _ = self.jobs.send(Box::new(move |plane, now| {
            let _ = reply.send(job(plane, now));
        }));
        self.alarm.ring();
        result.recv().expect("the process ends with the worker")
    }
}

fn run(plane: &mut Plane, poller: &Poller, jobs: &mpsc::Receiver<Job>) -> io::Result<Infallible> {
    let start = Instant::now();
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
                source => plane.wake(source),
            }
        }
        // Jobs get a quarter of the time at most, however long clients contrive to make them.
        if let Some(job) = job.take_if(|_| time >= next_job) {
            job(plane, now);
            next_job = time + 4 * (start.elapsed() - time);
        }
        let busy = plane.round(now);
        if std::mem::replace(&mut swept, now) != now {
            expiring = plane.switch().sweep(now);
        }
        let wanted = [
            busy.then_some(Duration::ZERO),
            job.as_ref().map(|_| next_job - time),
            plane.is_stalled().then_some(STALL_RETRY),
            expiring.then_some(SWEEP_INTERVAL),
        ];
        timeout = wanted.into_iter().flatten().min();
    }
}
