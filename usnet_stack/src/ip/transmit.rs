//! An interface's transmit queue, and the backlog of frames for when that queue is full.

use std::collections::VecDeque;

use usnet_packet::{Capabilities, Frame, Offload, Pool, offload};

use super::frames::SplitFrame;

/// The most frames in a backlog. Connections stop sending while it is not empty, so it holds only
/// the rest of a segmented packet, and replies such as ACKs.
const MAX_BACKLOG: usize = 2048;

/// Where an interface's frames go. No method may block.
pub trait TransmitQueue {
    /// Collects the wake-ups that a flush owes, for the user to send once it holds no lock.
    type Wakeups;

    /// The offloads that the queue supports.
    fn capabilities(&self) -> Capabilities;

    /// Whether the queue leads to a switch that exchanges [signals](usnet_packet::signal) with us.
    fn takes_signals(&self) -> bool;

    /// Takes a frame, or returns it if the queue is full.
    fn enqueue(&mut self, frame: Frame, pool: &mut Pool) -> Result<(), Frame>;

    /// Takes the frame that these parts make together. Returns `false` if the queue is full, or takes
    /// only whole frames.
    fn enqueue_parts(&mut self, parts: [&[u8]; 3], offload: Offload) -> bool;

    /// Sends what was enqueued. Returns `false` if that needs another flush.
    fn flush(&mut self, pool: &mut Pool, wakeups: &mut Self::Wakeups) -> bool;
}

pub(crate) struct Transmitter<Q> {
    /// `None` while the interface is detached. Frames are dropped then.
    pub(crate) queue: Option<Q>,
    pub(super) backlog: VecDeque<Frame>,
    needs_flush: bool,
}

impl<Q: TransmitQueue> Transmitter<Q> {
    pub(crate) fn new() -> Self {
        Self {
            queue: None,
            backlog: VecDeque::new(),
            needs_flush: false,
        }
    }

    /// Enqueues a frame, after doing in software the offloads that the queue lacks.
    pub(crate) fn send<'a>(
        &mut self,
        frame: impl Into<SplitFrame<'a>>,
        mtu: usize,
        pool: &mut Pool,
    ) {
        let frame = frame.into();
        let Some(queue) = &mut self.queue else {
            return frame.recycle(pool);
        };
        self.needs_flush = true;
        let mut capabilities = queue.capabilities();
        if capabilities.tcp_segmentation
            && self.backlog.is_empty()
            && let Some((parts, offload)) = frame.parts()
            && queue.enqueue_parts(parts, offload)
        {
            return frame.recycle(pool);
        }
        capabilities.mtu = mtu;
        // A frame that cannot be made to fit is dropped, as a router would drop it.
        let _ = offload::fit(frame.join(), capabilities, pool, |frame, pool| {
            let outcome = match self.backlog.is_empty() {
                true => queue.enqueue(frame, pool),
                false => Err(frame),
            };
            match outcome {
                Ok(()) => {}
                Err(frame) if self.backlog.len() < MAX_BACKLOG => self.backlog.push_back(frame),
                Err(frame) => pool.recycle(frame),
            }
        });
    }

    /// Only a queue for large segments takes a signal that is longer than the MTU. Half of the backlog
    /// is left for the RSTs that are sent instead.
    pub(super) fn has_room_for_signal(&self, len: usize, mtu: usize) -> bool {
        let fits = |queue: &Q| len <= mtu || queue.capabilities().tcp_segmentation;
        self.queue.as_ref().is_some_and(fits) && self.backlog.len() < MAX_BACKLOG / 2
    }

    /// Moves the backlog to the queue, and returns whether all of it has fitted.
    pub(crate) fn drain_backlog(&mut self, pool: &mut Pool) -> bool {
        while let Some(frame) = self.backlog.pop_front() {
            let Some(queue) = &mut self.queue else {
                pool.recycle(frame);
                continue;
            };
            // A full queue may need a flush to make room.
            self.needs_flush = true;
            if let Err(frame) = queue.enqueue(frame, pool) {
                self.backlog.push_front(frame);
                return false;
            }
        }
        true
    }

    /// Returns whether all frames have left.
    pub(crate) fn flush(&mut self, pool: &mut Pool, wakeups: &mut Q::Wakeups) -> bool {
        let is_drained = self.drain_backlog(pool);
        if std::mem::take(&mut self.needs_flush)
            && let Some(queue) = &mut self.queue
        {
            self.needs_flush = !queue.flush(pool, wakeups);
        }
        is_drained && !self.needs_flush
    }
}
