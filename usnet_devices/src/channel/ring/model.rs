//! The ring's ordering and wake-ups, under every interleaving that loom can find.

use std::sync::atomic::Ordering;

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU32, fence};
use loom::sync::{Arc, Condvar, Mutex};
use usnet_packet::{Batch, Frame, Offload, Pool};

use super::protocol::{Consumer, HEADER_LEN, Producer, RingMemory, Word};

/// Room for two records of one cell each, so the third must wait for the first to be read.
const CELLS: usize = 4;
const CELL: usize = HEADER_LEN as usize;

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    None,
    RelaxedIndices,
    NoFence,
}

#[derive(Default)]
struct ModelMemory {
    words: [AtomicU32; 3],
    /// Never dereferenced: loom fails the run if accesses to one of these are not ordered.
    races: [UnsafeCell<()>; CELLS],
    /// The ring's data. loom does not see this lock, so it adds no ordering to the model.
    bytes: std::sync::Mutex<Vec<u8>>,
}

#[derive(Clone)]
struct Model(std::rc::Rc<ModelMemory>, Flaw);

impl Model {
    fn new(flaw: Flaw) -> Self {
        let shared = ModelMemory::default();
        shared.bytes.lock().unwrap().resize(CELLS * CELL, 0);
        Self(shared.into(), flaw)
    }

    fn order(&self, order: Ordering) -> Ordering {
        if self.1 == Flaw::RelaxedIndices {
            Ordering::Relaxed
        } else {
            order
        }
    }
}

impl RingMemory for Model {
    fn capacity(&self) -> u32 {
        (CELLS * CELL) as u32
    }

    fn load(&self, word: Word, order: Ordering) -> u32 {
        self.0.words[word as usize].load(self.order(order))
    }

    fn store(&self, word: Word, value: u32, order: Ordering) {
        self.0.words[word as usize].store(value, self.order(order));
    }

    fn swap(&self, word: Word, value: u32, order: Ordering) -> u32 {
        self.0.words[word as usize].swap(value, order)
    }

    fn fence(&self) {
        if self.1 != Flaw::NoFence {
            fence(Ordering::SeqCst);
        }
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) {
        self.0.races[offset / CELL].with(|_| ());
        bytes.copy_from_slice(&self.0.bytes.lock().unwrap()[offset..][..bytes.len()]);
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.0.races[offset / CELL].with_mut(|_| ());
        self.0.bytes.lock().unwrap()[offset..][..bytes.len()].copy_from_slice(bytes);
    }
}

fn next(consumer: &mut Consumer<Model>, pool: &mut Pool) -> Option<Frame> {
    let mut batch = Batch::default();
    batch.limit_to(1);
    consumer.pop(&mut batch, pool).unwrap();
    batch.drain().next()
}

/// The producer sends up to three frames while the consumer reads concurrently.
fn frames_arrive_whole_and_in_order(flaw: Flaw) {
    loom::model(move || {
        let memory = Model::new(flaw);
        let (mut producer, mut consumer) = (Producer::new(memory.clone()), Consumer::new(memory));
        let sender = loom::thread::spawn(move || {
            let mut pool = Pool::default();
            let mut sent = 0;
            while sent < 3 && producer.push(&pool.copy(&[sent; 9], Offload::Verified)) {
                producer.publish();
                sent += 1;
            }
            sent
        });
        let (mut pool, mut received) = (Pool::default(), 0);
        let mut read_all = || {
            while let Some(frame) = next(&mut consumer, &mut pool) {
                assert_eq!(
                    (&*frame, frame.offload),
                    (&[received; 9][..], Offload::Verified)
                );
                consumer.release();
                received += 1;
            }
        };
        read_all();
        let sent = sender.join().unwrap();
        read_all();
        assert_eq!(received, sent);
    });
}

#[test]
fn no_record_is_read_early_or_overwritten_early() {
    frames_arrive_whole_and_in_order(Flaw::None);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn the_model_notices_indices_without_ordering() {
    frames_arrive_whole_and_in_order(Flaw::RelaxedIndices);
}

/// A consumer that decides to sleep while a frame is being published must be woken.
fn sleeper_is_woken(flaw: Flaw) {
    loom::model(move || {
        let memory = Model::new(flaw);
        let (mut producer, mut consumer) = (Producer::new(memory.clone()), Consumer::new(memory));
        let sender = loom::thread::spawn(move || {
            assert!(producer.push(&Pool::default().copy(&[1], Offload::Unverified)));
            producer.publish()
        });
        let sleeps = consumer.prepare_to_sleep();
        let wakes = sender.join().unwrap();
        assert!(wakes || !sleeps, "lost wake-up");
    });
}

#[test]
fn a_frame_published_during_the_decision_to_sleep_wakes_the_consumer() {
    sleeper_is_woken(Flaw::None);
}

#[test]
#[should_panic(expected = "lost wake-up")]
fn the_model_notices_a_missing_fence() {
    sleeper_is_woken(Flaw::NoFence);
}

/// Loom fails the run as a deadlock if the consumer ever sleeps with nobody left to wake it.
#[test]
fn a_consumer_that_sleeps_between_frames_gets_them_all() {
    loom::model(|| {
        let memory = Model::new(Flaw::None);
        let (mut producer, mut consumer) = (Producer::new(memory.clone()), Consumer::new(memory));
        let doorbell = Arc::new((Mutex::new(false), Condvar::new()));
        let bell = Arc::clone(&doorbell);
        let sender = loom::thread::spawn(move || {
            for byte in 0..2 {
                assert!(producer.push(&Pool::default().copy(&[byte], Offload::Unverified)));
                if producer.publish() {
                    *bell.0.lock().unwrap() = true;
                    bell.1.notify_one();
                }
            }
        });
        let (mut pool, mut received) = (Pool::default(), Vec::new());
        while received.len() < 2 {
            consumer.stay_awake();
            if let Some(frame) = next(&mut consumer, &mut pool) {
                received.push(frame[0]);
            } else if consumer.prepare_to_sleep() {
                let mut rung = doorbell.0.lock().unwrap();
                while !std::mem::take(&mut *rung) {
                    rung = doorbell.1.wait(rung).unwrap();
                }
            }
        }
        assert_eq!(received, [0, 1]);
        sender.join().unwrap();
    });
}
