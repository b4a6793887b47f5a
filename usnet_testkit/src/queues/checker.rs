//! A layer over both ends of a queue that holds it to the rule of one owner for every buffer.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hasher};
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use parking_lot::Mutex;
use usnet_devices::queue::{Flushed, Full, Receive, Transmit};
use usnet_packet::Frame;
use usnet_packet::Pool;
use usnet_packet::{Batch, Capabilities};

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

/// Knows which frames a queue owns, and notes whenever it alters, repeats, skips or invents one.
#[derive(Clone, Debug, Default)]
pub struct Checker(Arc<Mutex<Book>>);

#[derive(Debug, Default)]
struct Book {
    queued: VecDeque<u64>,
    log: VecDeque<Operation>,
    violations: Vec<String>,
}

impl Book {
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
    /// Puts the layer over the two ends of one queue.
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

    /// Every breach of the rule so far, in words.
    pub fn violations(&self) -> Vec<String> {
        self.0.lock().violations.clone()
    }
}

fn name(frame: &Frame) -> u64 {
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
        let given = name(&frame);
        // Held across the call, so that the other end cannot see the frame before the book does.
        let mut book = self.1.0.lock();
        let result = self.0.enqueue(frame, pool);
        match &result {
            Ok(()) => {
                book.queued.push_back(given);
                book.record(Operation::Enqueue(given));
            }
            Err(Full(returned)) => {
                if name(returned) != given {
                    book.violate(format!("refused {given:x} and gave back {returned:?}"));
                }
                book.record(Operation::Refuse(given));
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
        let mut book = self.1.0.lock();
        for frame in &batch[before..] {
            let delivered = name(frame);
            book.record(Operation::Dequeue(delivered));
            match book.queued.iter().position(|&queued| queued == delivered) {
                Some(skipped) => {
                    book.queued.remove(skipped);
                    if skipped > 0 {
                        book.violate(format!("delivered {delivered:x} ahead of {skipped} others"));
                    }
                }
                None => book.violate(format!("delivered {frame:?}, which it did not own")),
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
