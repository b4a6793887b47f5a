//! The two ends of a queue, and the set of queues that make a link.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::vec::Drain;

use usnet_packet::{Batch, Capabilities, Frame, Offload, Pool};

use super::{Doorbell, Wakeup};

/// The queue had no room, so the caller still owns this frame.
#[derive(Debug)]
pub struct Full(pub Frame);

/// The outcome of [`Transmit::flush`].
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Flushed {
    /// Frames that were enqueued since the last flush and that the device then refused.
    pub lost: u64,
    /// Whether some frames are still unsent, so that the caller must flush again.
    pub unfinished: bool,
    /// Wakes the receiver when it is dropped, so the caller can release its locks first.
    pub wakeup: Wakeup,
}

impl Flushed {
    /// Reports the count in `lost`, and resets it to zero.
    pub(crate) fn new(lost: &mut u64, unfinished: bool) -> Self {
        Self {
            lost: std::mem::take(lost),
            unfinished,
            wakeup: Wakeup(None),
        }
    }

    pub(crate) fn waking(is_sleeping: bool, doorbell: &Arc<Doorbell>) -> Self {
        Self {
            wakeup: Wakeup(is_sleeping.then(|| Arc::clone(doorbell))),
            ..Self::default()
        }
    }
}

/// The sending end of a queue.
pub trait Transmit: Send {
    /// The frames that this queue accepts. [`fit`](crate::offload::fit) converts any others.
    fn capabilities(&self) -> Capabilities;

    /// Queues a frame. The other end may not see it before the next flush.
    fn enqueue(&mut self, frame: Frame, pool: &mut Pool) -> Result<(), Full>;

    /// Queues the next `count` of `frames`. Returns how many fitted, and recycles the others.
    fn enqueue_many(&mut self, frames: &mut Drain<Frame>, count: usize, pool: &mut Pool) -> usize {
        let mut accepted = 0;
        for frame in frames.take(count) {
            match self.enqueue(frame, pool) {
                Ok(()) => accepted += 1,
                Err(Full(frame)) => pool.recycle(frame),
            }
        }
        accepted
    }

    /// Queues the frame that these parts make together, which saves a copy on a queue that copies
    /// anyway. Returns `false` if the queue is full, or takes only whole frames.
    fn enqueue_parts(&mut self, _parts: &[&[u8]], _: Offload) -> bool {
        false
    }

    /// Sends all enqueued frames now, without waiting for a full batch.
    fn flush(&mut self, pool: &mut Pool) -> Flushed;
}

/// The receiving end of a queue.
pub trait Receive: Send {
    /// Adds waiting frames to `batch`, in order. An error means that the queue is broken for good.
    fn dequeue(&mut self, batch: &mut Batch, pool: &mut Pool) -> io::Result<()>;

    /// Asks to be woken for the next frame. Returns `false` if a frame may already be waiting; the
    /// caller must then not sleep.
    fn prepare_to_sleep(&mut self) -> bool;

    /// The descriptor to wait on. Watch it edge-triggered (`EPOLLET`): it may stay readable.
    fn readiness(&self) -> BorrowedFd<'_>;

    /// How many frames the device has lost on their way to this queue since the last call.
    fn take_lost(&mut self) -> u64 {
        0
    }
}

/// All the queues of one link, in one process.
#[derive(Default)]
pub struct Queues {
    /// Frames arrive on any of these.
    pub receive: Vec<Box<dyn Receive>>,
    /// Frames leave on any of these. Send each flow on one queue, to keep it in order.
    pub transmit: Vec<Box<dyn Transmit>>,
}

impl Queues {
    /// A link with one queue each way.
    pub fn pair(receive: impl Receive + 'static, transmit: impl Transmit + 'static) -> Self {
        Self {
            receive: vec![Box::new(receive)],
            transmit: vec![Box::new(transmit)],
        }
    }
}

impl FromIterator<Queues> for Queues {
    fn from_iter<I: IntoIterator<Item = Queues>>(parts: I) -> Self {
        parts.into_iter().fold(Self::default(), |mut all, part| {
            all.receive.extend(part.receive);
            all.transmit.extend(part.transmit);
            all
        })
    }
}
