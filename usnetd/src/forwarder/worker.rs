//! The thread that forwards. It waits for nothing but frames, and no client can make it wait.

use std::convert::Infallible;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use usnet_devices::backend::Links;
use usnet_devices::os::{Alarm, Poller};

use super::{Capture, Plane};
use crate::switch::{Seconds, Switch};

const JOBS: u64 = u64::MAX;
/// The rest of a token says which plane it belongs to.
const SOURCE_BITS: u32 = 32;
const SWEEP_INTERVAL: Seconds = 10;
const STALL_RETRY: Duration = Duration::from_millis(1);

type Job = Box<dyn FnOnce(&mut [Plane], Seconds) + Send>;

/// The control thread's handle on the forwarding thread.
pub(super) struct Worker {
    jobs: mpsc::SyncSender<Job>,
    alarm: Alarm,
}

impl Worker {
    /// Starts forwarding. If that ever stops, the process exits.
    pub(super) fn start(
        interfaces: Vec<(Switch, Links)>,
        capture: Option<&Capture>,
    ) -> io::Result<Self> {
        let poller = Arc::new(Poller::new()?);
        let alarm = Alarm::new(&poller, JOBS)?;
        let plane = |(index, (switch, links)): (u64, (Switch, Links))| {
            Plane::new(
                switch,
                links.nic,
                links.host,
                Arc::clone(&poller),
                index << SOURCE_BITS,
            )
        };
        let mut planes: Vec<_> = (0..).zip(interfaces).map(plane).collect::<Result<_, _>>()?;
        planes
            .iter_mut()
            .for_each(|plane: &mut Plane| plane.capture = capture.cloned());
        let (jobs, inbox) = mpsc::sync_channel(1);
        std::thread::Builder::new()
            .name("usnetd-worker".into())
            .spawn(move || {
                let outcome =
                    panic::catch_unwind(AssertUnwindSafe(|| run(&mut planes, &poller, &inbox)));
                if let Ok(Err(error)) = outcome {
                    tracing::error!("forwarding failed: {error}");
                }
                std::process::exit(1);
            })?;
        Ok(Self { jobs, alarm })
    }

    /// Runs `job` on one interface's plane between two rounds, and waits for its result.
    pub(super) fn call<T: Send + 'static>(
        &self,
        interface: usize,
        job: impl FnOnce(&mut Plane, Seconds) -> T + Send + 'static,
    ) -> T {
        let (reply, result) = mpsc::sync_channel(1);
        let _ = self.jobs.send(Box::new(move |planes, now| {
            let _ = reply.send(job(&mut planes[interface], now));
        }));
        self.alarm.ring();
        result.recv().expect("the process ends with the worker")
    }
}

fn run(
    planes: &mut [Plane],
    poller: &Poller,
    jobs: &mpsc::Receiver<Job>,
) -> io::Result<Infallible> {
    let start = Instant::now();
    let (mut timeout, mut next_sweep) = (Some(Duration::ZERO), SWEEP_INTERVAL);
    loop {
        let tokens = poller.wait(timeout)?;
        let now = start.elapsed().as_secs() as Seconds;
        for token in tokens {
            if token != JOBS {
                planes[(token >> SOURCE_BITS) as usize].wake(token);
            } else if let Ok(job) = jobs.try_recv() {
                job(planes, now);
            }
        }
        if now >= next_sweep {
            next_sweep = now + SWEEP_INTERVAL;
            planes.iter_mut().for_each(|plane| plane.switch.expire(now));
        }
        timeout = None;
        for plane in planes.iter_mut() {
            let wanted = if plane.round(now)? {
                Duration::ZERO
            } else if plane.is_stalled() {
                STALL_RETRY
            } else if plane.switch.flows().len() > 0 {
                Duration::from_secs((next_sweep - now).into())
            } else {
                continue;
            };
            timeout = Some(timeout.map_or(wanted, |timeout: Duration| timeout.min(wanted)));
        }
    }
}
