//! A long path with a bottleneck, emulated between two interfaces. It needs no netem.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use usnet_devices::backend::Backend;
use usnet_devices::queue::{Queues, Receive, Transmit};
use usnet_packet::{Batch, Frame, Pool};
use usnet_tests::rig::Host;

use crate::background::Background;

/// The bottleneck, in bytes a second.
const RATE: f64 = 100e6 / 8.0;
const TICK: Duration = Duration::from_micros(50);

#[derive(Clone, Copy)]
pub(crate) struct Path {
    pub(crate) round_trip: Duration,
    /// A frame that would wait longer than this for the bottleneck is dropped.
    pub(crate) queue: Duration,
    /// The probability that a frame is lost, each way.
    pub(crate) loss: f64,
}

struct Direction {
    from: Box<dyn Receive>,
    to: Box<dyn Transmit>,
    /// When the bottleneck will have sent all that it has queued.
    free_at: Instant,
    travelling: VecDeque<(Instant, Frame)>,
}

impl Direction {
    fn new(from: &mut Queues, to: &mut Queues) -> Self {
        Self {
            from: from.receive.remove(0),
            to: to.transmit.remove(0),
            free_at: Instant::now(),
            travelling: VecDeque::new(),
        }
    }

    fn poll(&mut self, path: Path, batch: &mut Batch, pool: &mut Pool) {
        self.from.dequeue(batch, pool).unwrap();
        let now = Instant::now();
        for frame in batch.drain() {
            if self.free_at > now + path.queue || fastrand::f64() < path.loss {
                pool.recycle(frame);
                continue;
            }
            self.free_at =
                self.free_at.max(now) + Duration::from_secs_f64(frame.len() as f64 / RATE);
            self.travelling
                .push_back((self.free_at + path.round_trip / 2, frame));
        }
        while let Some((_, frame)) = self.travelling.pop_front_if(|it| it.0 <= now) {
            self.to.enqueue(frame, pool).unwrap();
        }
        self.to.flush(pool);
    }
}

impl Path {
    /// Puts the path between the bridge in `middle` and its port `right`.
    pub(crate) fn insert(self, middle: &Host) -> impl Sized + use<> {
        middle.run("ip link set right nomaster");
        middle.run("ip link add near master bridge type veth peer name far");
        middle.run("ip link set near up");
        middle.run("ip link set far up");
        let [(mut far, far_guard), (mut right, right_guard)] =
            ["far", "right"].map(|name| middle.take_over(name, Backend::Packet));
        let mut directions = [
            Direction::new(&mut far.nic, &mut right.nic),
            Direction::new(&mut right.nic, &mut far.nic),
        ];
        let (mut batch, mut pool) = (Batch::default(), Pool::default());
        let thread = Background::repeat(middle, move || {
            for direction in &mut directions {
                direction.poll(self, &mut batch, &mut pool);
            }
            std::thread::sleep(TICK);
        });
        (thread, far_guard, right_guard)
    }
}
