//! The relay process. It confines itself, and runs [`usnet_stack`'s relay](Relay) on one thread between
//! the endpoints that the forwarder gives it.

mod daemon;
mod endpoints;
mod inspection;
pub(crate) mod messages;

use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use nix::sys::signal::{SigEvent, SigevNotify, Signal};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;
use usnet_devices::memory::MappedMemory;
use usnet_stack::memory::MemoryPool;
use usnet_stack::options::Congestion;
use usnet_stack::tcp::Relay;
use usnet_sys::{Poller, Seqpacket};

use crate::host::{child, confinement};
use daemon::{DaemonLink, Duty};
use endpoints::{Endpoints, FRAMES, RelayQueue};
use inspection::Inspections;
use messages::{Identity, Start};

/// While frames keep coming, the other sockets are looked at this often.
const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// How often the counters are reported, and the daemon's absence is timed.
const TICK: Duration = Duration::from_secs(1);
/// At a stop, this many connections are reset each millisecond, so that the rings have room for the RSTs.
const RESETS_PER_MS: usize = 256;

/// Has the kernel kill this process if it hangs. No supervisor could do that, since a relay outlives its own.
struct Watchdog(Timer);

impl Watchdog {
    fn new() -> io::Result<Self> {
        let (signal, si_value) = (Signal::SIGKILL, 0);
        let event = SigEvent::new(SigevNotify::SigevSignal { signal, si_value });
        Ok(Self(Timer::new(ClockId::CLOCK_MONOTONIC, event)?))
    }

    fn restart(&mut self) -> io::Result<()> {
        let expiration = Expiration::OneShot(child::TIMEOUT.into());
        Ok(self.0.set(expiration, TimerSetTimeFlags::empty())?)
    }
}

/// Runs the relay until it has no more work.
pub fn run() -> io::Result<()> {
    let supervisor = child::init(c"usnetd-relay")?;
    match Process::start(&supervisor) {
        Ok(process) => supervisor
            .send(&Ok::<_, ()>(()))
            .and_then(|()| process.run()),
        // The supervisor reports the error to the operator.
        Err(error) => supervisor.send(&Err::<(), _>(error.to_string())),
    }
}

struct Process {
    poller: Poller,
    relay: Relay<RelayQueue>,
    daemon: DaemonLink,
    endpoints: Endpoints,
    inspections: Inspections,
    started: Instant,
}

impl Process {
    fn start(supervisor: &Seqpacket) -> io::Result<Self> {
        let (Start { account, memory }, mut fds) = supervisor.receive()?;
        let listener = fds.pop().ok_or(ErrorKind::InvalidData)?;
        let [algorithm, ecn] = usnet_devices::host::congestion_sysctls();
        account.assume()?;
        confinement::enter()?;
        let identity = Identity {
            process: std::process::id() as i32,
            user: nix::unistd::getuid().as_raw(),
            stack: RandomState::new().hash_one(()),
        };
        let poller = Poller::new()?;
        Ok(Self {
            daemon: DaemonLink::new(listener.into(), identity, &poller)?,
            relay: Relay::new(
                MemoryPool::new(memory, MappedMemory::default()),
                Congestion::from_sysctls(&algorithm, &ecn),
            ),
            endpoints: Endpoints::default(),
            inspections: Inspections::default(),
            started: Instant::now(),
            poller,
        })
    }

    fn now(&self) -> usnet_stack::Instant {
        usnet_stack::Instant::from_micros(self.started.elapsed().as_micros() as i64)
    }

    fn run(mut self) -> io::Result<()> {
        let (mut next_poll, mut next_tick) = (self.now(), self.now());
        let mut watchdog = Watchdog::new()?;
        loop {
            let now = self.now();
            let had_frames = self.endpoints.receive(now, &mut self.relay)?;
            let inspect_at = self.inspections.answer(now, &mut self.relay);
            let run_at = self.relay.run(now, &mut ());
            if now >= next_tick {
                next_tick = now + TICK.into();
                self.endpoints.report(&self.relay);
                watchdog.restart()?;
            }
            match self.daemon.duty() {
                Duty::Finish if self.relay.is_idle() => return Ok(()),
                Duty::Stop => break,
                Duty::Serve | Duty::Finish => {}
            }
            let is_busy = had_frames || !self.endpoints.prepare_to_sleep();
            if is_busy && now < next_poll {
                continue;
            }
            let wake_at = [inspect_at, run_at, is_busy.then_some(now)]
                .into_iter()
                .flatten();
            let timeout = wake_at.fold(next_tick, Ord::min).max(now) - now;
            next_poll = now + POLL_INTERVAL.into();
            if self
                .poller
                .wait(Some(timeout.into()))?
                .any(|token| token != FRAMES)
            {
                self.handle_messages()?;
            }
        }
        while !self.relay.is_idle() {
            self.relay.kill_some(self.now(), RESETS_PER_MS);
            self.relay.run(self.now(), &mut ());
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    /// Reads all sockets. They are few, and rarely have anything.
    fn handle_messages(&mut self) -> io::Result<()> {
        let (now, poller, relay) = (self.now(), &self.poller, &mut self.relay);
        for socket in self.endpoints.read_control(poller, relay) {
            self.inspections.add(now, socket);
        }
        while let Some(attachment) = self.daemon.read(poller)? {
            self.endpoints.attach(attachment, poller, relay)?;
        }
        Ok(())
    }
}
