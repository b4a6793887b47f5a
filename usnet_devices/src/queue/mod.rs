//! The batched interface that every backend and channel stands behind.
//!
//! A frame is always in exactly one place: with the sender, in the queue, with the receiver, or
//! back in a [`Pool`]. [`Transmit::enqueue`] takes it by value and gives it back only inside
//! [`Full`], so the compiler keeps the sender to that rule.
//!
//! No call blocks. A receiver that finds nothing calls [`Receive::prepare_to_sleep`] and then waits
//! on [`Receive::readiness`]; a sender pays for a wake-up only when it has done so.

mod busy_poll;
mod doorbell;
mod loopback;

use std::io;
use std::os::fd::BorrowedFd;
use std::vec::Drain;

use usnet_packet::{Frame, Pool};

#[doc(hidden)]
pub use busy_poll::BusyPoll;
pub(crate) use doorbell::Doorbell;
pub use doorbell::Wakeup;
pub use loopback::loopback;
pub use usnet_packet::{Batch, Capabilities};

/// The queue had no room, so the caller still owns this frame.
#[derive(Debug)]
pub struct Full(pub Frame);

/// The outcome of [`Transmit::flush`].
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Flushed {
    /// Frames that were enqueued since the last flush and that the device then refused.
    pub lost: u64,
    /// Whether frames are left that only another flush will move.
    pub unfinished: bool,
    /// Wakes the receiver when dropped, so that a caller can let go of its locks first.
    pub wakeup: Wakeup,
}

/// The sending end of a queue.
pub trait Transmit: Send {
    /// What the frames must look like.
    fn capabilities(&self) -> Capabilities;

    /// Gives up a frame. The other end need not see it before the next flush.
    fn enqueue(&mut self, frame: Frame, pool: &mut Pool) -> Result<(), Full>;

    /// Gives up the next `count` of `frames`. Returns how many found room, and recycles the others.
    fn enqueue_many(
        &mut self,
        frames: &mut Drain<'_, Frame>,
        count: usize,
        pool: &mut Pool,
    ) -> usize {
        let mut entered = 0;
        for frame in frames.take(count) {
            match self.enqueue(frame, pool) {
                Ok(()) => entered += 1,
                Err(Full(frame)) => pool.recycle(frame),
            }
        }
        entered
    }

    /// Sends all that was enqueued, however little that is.
    fn flush(&mut self, pool: &mut Pool) -> Flushed;
}

/// The receiving end of a queue.
pub trait Receive: Send {
    /// Adds waiting frames to `batch`, in order. An error means that the queue is broken for good.
    fn dequeue(&mut self, batch: &mut Batch, pool: &mut Pool) -> io::Result<()>;

    /// Asks to be woken for the next frame. Returns `false`, and the caller must not sleep, if one
    /// may be waiting already.
    fn prepare_to_sleep(&mut self) -> bool;

    /// The descriptor to wait on, edge-triggered, as [`Poller`](usnet_sys::Poller) does.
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
    /// Frames leave on any of these; those of one flow should keep to one.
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
