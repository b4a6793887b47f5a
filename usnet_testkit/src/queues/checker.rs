//! Wraps both ends of a queue, and checks that it delivers exactly the frames that it was given.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hasher};
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use parking_lot::Mutex;
use usnet_devices::queue::{Flushed, Full, Receive, Transmit};
use usnet_packet::{Batch, Capabilities, Frame, Pool};

/// The most operations and violations that are remembered.
const LOG_LEN: usize = 4096;

/// One call on a checked queue. A frame is named by a hash of its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// The queue took a frame.
    Enqueue(u64),
    /// The queue was full and gave a frame back.
    Refuse(u64),
    /// The queue was flushed.
    Flush,
    /// The queue delivered a frame.
    Dequeue(u64),
}

/// Tracks the frames in a queue, and records a violation whenever the queue alters, repeats, skips
/// or invents one.
#[derive(Clone, Debug, Default)]
pub struct Checker(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    queued: VecDeque<u64>,
    log: VecDeque<Operation>,
    violations: Vec<String>,
}

impl State {
    fn record(&mut self, operation: Operation) {
        if self.log.len() == LOG_LEN {
            self.log.pop_front();
        }
        self.log.push_back(operation);
    }

    fn violate(&mut self, what: String) {
        if self.violations.len() < LOG_LEN {
            self.violations.push(what);
        }
    }
}

impl Checker {
    /// Wraps the two ends of one queue.
    pub fn check(
        &self,
        transmit: Box<dyn Transmit>,
        receive: Box<dyn Receive>,
    ) -> (Box<dyn Transmit>, Box<dyn Receive>) {
        (
            Box::new(Checked(transmit, self.clone())),
            Box::new(Checked(receive, self.clone())),
        )
    }

    /// How many frames the queue has taken and not delivered.
    pub fn queued(&self) -> usize {
        self.0.lock().queued.len()
    }

    /// The latest operations, oldest first.
    pub fn log(&self) -> Vec<Operation> {
        self.0.lock().log.iter().copied().collect()
    }

    /// A description of each violation so far.
    pub fn violations(&self) -> Vec<String> {
        self.0.lock().violations.clone()
    }
}

fn hash(frame: &Frame) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(frame);
    hasher.finish()
}

struct Checked<Q>(Q, Checker);

impl Transmit for Checked<Box<dyn Transmit>> {
    fn capabilities(&self) -> Capabilities {
        self.0.capabilities()
    }

    fn enqueue(&mut self, frame: Frame, pool: &mut Pool) -> Result<(), Full> {
        let given = hash(&frame);
        // Hold the lock across the call, so that the other end cannot get the frame before it is
        // recorded.
        let mut state = self.1.0.lock();
        let result = self.0.enqueue(frame, pool);
        match &result {
            Ok(()) => {
                state.queued.push_back(given);
                state.record(Operation::Enqueue(given));
            }
            Err(Full(returned)) => {
                if hash(returned) != given {
                    state.violate(format!("refused {given:x} and gave back {returned:?}"));
                }
                state.record(Operation::Refuse(given));
            }
        }
        result
    }

    fn flush(&mut self, pool: &mut Pool) -> Flushed {
        self.1.0.lock().record(Operation::Flush);
        self.0.flush(pool)
    }
}

impl Receive for Checked<Box<dyn Receive>> {
    fn dequeue(&mut self, batch: &mut Batch, pool: &mut Pool) -> io::Result<()> {
        let before = batch.len();
        let result = self.0.dequeue(batch, pool);
        let mut state = self.1.0.lock();
        for frame in &batch[before..] {
            let delivered = hash(frame);
            state.record(Operation::Dequeue(delivered));
            match state.queued.iter().position(|&queued| queued == delivered) {
                Some(skipped) => {
                    state.queued.remove(skipped);
                    if skipped > 0 {
                        state.violate(format!("delivered {delivered:x} ahead of {skipped} others"));
                    }
                }
                None => state.violate(format!("delivered {frame:?}, which it did not own")),
            }
        }
        result
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.0.prepare_to_sleep()
    }

    fn readiness(&self) -> BorrowedFd<'_> {
        self.0.readiness()
    }

    fn take_lost(&mut self) -> u64 {
        self.0.take_lost()
    }
}
