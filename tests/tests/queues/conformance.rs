//! The tests that every queue must pass. Each runs under a [`Checker`].

use std::time::{Duration, Instant};

use usnet_devices::queue::{Full, Receive, Transmit};
use usnet_packet::{Batch, Frame, Pool, TcpFlags, offload};
use usnet_sys::Poller;
use usnet_testkit::frames::{Sample, parse_ip};
use usnet_testkit::queues::Checker;
use usnet_tests::pattern::pattern;
use usnet_tests::rig::TIMEOUT;

use crate::subjects::Subject;

pub(crate) type Test = fn(&mut Ends);

macro_rules! named {
    ($($test:ident),*) => {
        &[$((stringify!($test), $test)),*]
    };
}

pub(crate) const FOR_ALL: &[(&str, Test)] = named![
    a_lone_frame_wakes_a_sleeping_receiver,
    frames_of_every_size_arrive_whole_and_in_order_lap_after_lap,
    a_backlog_comes_in_bounded_batches_after_one_wakeup,
    a_large_segment_arrives_with_all_its_payload,
    a_second_thread_receives_all_without_a_lost_wakeup
];

pub(crate) const FOR_BOUNDED: &[(&str, Test)] =
    named![a_full_queue_gives_the_frame_back_and_recovers];

pub(crate) const FOR_IN_MEMORY: &[(&str, Test)] = named![only_a_sleeping_receiver_is_woken];

/// Runs a test, and checks afterwards that no frame or buffer was lost or invented.
pub(crate) fn run(subject: Subject, test: Test) {
    let checker = Checker::default();
    let (transmit, receive) = checker.check(subject.transmit, subject.receive);
    let mut ends = Ends::new(transmit, receive);
    test(&mut ends);
    assert_eq!((checker.violations(), checker.queued()), (vec![], 0));
    assert_eq!(
        ends.sender.pool.outstanding() + ends.receiver.pool.outstanding(),
        0
    );
}

/// Runs without a [`Checker`], which allocates.
pub(crate) fn steady_traffic_allocates_nothing(subject: Subject) {
    let Ends {
        mut sender,
        mut receiver,
    } = Ends::new(subject.transmit, subject.receive);
    let frames = [numbered(1, 10), numbered(2, 1400)];
    let mut lap = || {
        for _ in 0..100 {
            frames
                .iter()
                .cycle()
                .take(64)
                .for_each(|frame| sender.enqueue(frame).unwrap());
            sender.flush();
            // A queue that hands over the buffers themselves must get them back.
            receiver.expect(64, |frame, pool| match sender.pool.outstanding() {
                1.. => sender.pool.recycle(frame),
                _ => pool.recycle(frame),
            });
        }
    };
    lap();
    // A pool may grow if more arrives at once than before, but never by more than a batch at each end.
    let allocations = allocation_counter::measure(lap).count_total;
    assert!(
        allocations <= 2 * Batch::MAX_FRAMES as u64,
        "{allocations} for 6400 frames"
    );
}

pub(crate) struct Ends {
    sender: Sender,
    receiver: Receiver,
}

struct Sender {
    queue: Box<dyn Transmit>,
    pool: Pool,
}

struct Receiver {
    queue: Box<dyn Receive>,
    poller: Poller,
    batch: Batch,
    pool: Pool,
}

impl Ends {
    fn new(transmit: Box<dyn Transmit>, queue: Box<dyn Receive>) -> Self {
        let poller = Poller::new().unwrap();
        poller.watch(queue.readiness(), 0).unwrap();
        Self {
            sender: Sender {
                queue: transmit,
                pool: Pool::default(),
            },
            receiver: Receiver {
                queue,
                poller,
                batch: Batch::default(),
                pool: Pool::default(),
            },
        }
    }
}

impl Sender {
    fn enqueue(&mut self, frame: &Frame) -> Result<(), Full> {
        let copy = self.pool.copy(frame, frame.offload);
        self.queue.enqueue(copy, &mut self.pool)
    }

    /// Returns whether a wake-up was owed.
    fn flush(&mut self) -> bool {
        let flushed = self.queue.flush(&mut self.pool);
        assert_eq!((flushed.lost, flushed.unfinished), (0, false));
        flushed.wakeup.is_owed()
    }
}

impl Receiver {
    /// Sleeps only as the interface allows, so a lost wake-up fails the test.
    fn sleep(&mut self) {
        let deadline = Instant::now() + TIMEOUT;
        while self.poller.wait(Some(TIMEOUT)).unwrap().next().is_none() {
            assert!(
                Instant::now() < deadline,
                "never woken; {} lost",
                self.queue.take_lost()
            );
        }
    }

    fn expect(&mut self, mut count: usize, mut take: impl FnMut(Frame, &mut Pool)) {
        while count > 0 {
            self.queue.dequeue(&mut self.batch, &mut self.pool).unwrap();
            assert!(self.batch.len() <= count.min(Batch::MAX_FRAMES));
            count -= self.batch.len();
            self.batch
                .drain()
                .for_each(|frame| take(frame, &mut self.pool));
            if count > 0 && self.queue.prepare_to_sleep() {
                self.sleep();
            }
        }
    }

    /// Receives `count` frames. The [`Checker`] compares them with what was sent.
    fn discard(&mut self, count: usize) {
        self.expect(count, |frame, pool| pool.recycle(frame));
    }

    fn fall_asleep(&mut self) {
        self.queue.dequeue(&mut self.batch, &mut self.pool).unwrap();
        assert!(self.batch.is_empty() && self.queue.prepare_to_sleep());
        self.poller
            .wait(Some(Duration::ZERO))
            .unwrap()
            .for_each(drop);
    }
}

fn segment(number: u32, len: usize) -> Sample {
    let sample = Sample::tcp("198.51.100.2:1", "198.51.100.1:2", TcpFlags::ACK);
    Sample {
        sequence: number,
        ..sample.payload(&pattern(len))
    }
}

fn numbered(number: u32, len: usize) -> Frame {
    segment(number, len).frame()
}

fn a_lone_frame_wakes_a_sleeping_receiver(Ends { sender, receiver }: &mut Ends) {
    for number in 0..400 {
        receiver.fall_asleep();
        sender.enqueue(&numbered(number, 6)).unwrap();
        sender.flush();
        receiver.sleep();
        receiver.discard(1);
    }
}

fn frames_of_every_size_arrive_whole_and_in_order_lap_after_lap(
    Ends { sender, receiver }: &mut Ends,
) {
    for burst in 0..150 {
        for number in burst * 100..(burst + 1) * 100 {
            sender
                .enqueue(&numbered(number, number as usize % 1461))
                .unwrap();
        }
        sender.flush();
        receiver.discard(100);
    }
}

fn a_backlog_comes_in_bounded_batches_after_one_wakeup(Ends { sender, receiver }: &mut Ends) {
    receiver.fall_asleep();
    (0..200).for_each(|number| sender.enqueue(&numbered(number, 6)).unwrap());
    sender.flush();
    receiver.discard(200);
    receiver.fall_asleep();
}

fn a_large_segment_arrives_with_all_its_payload(Ends { sender, receiver }: &mut Ends) {
    let sample = segment(0, 60_000);
    let (large, link) = (sample.segments(1448), sender.queue.capabilities());
    let (copy, mut pieces) = (sender.pool.copy(&large, large.offload), 0);
    let enqueue = |piece, pool: &mut Pool| {
        pieces += 1;
        sender.queue.enqueue(piece, pool).unwrap();
    };
    offload::fit(copy, link, &mut sender.pool, enqueue).unwrap();
    assert_eq!(pieces, if link.tcp_segmentation { 1 } else { 42 });
    sender.flush();

    let mut payload = Vec::new();
    receiver.expect(pieces, |frame, pool| {
        let ip = parse_ip(&frame);
        assert!(ip.has_valid_checksum(&frame));
        assert_eq!(frame.offload == large.offload, link.tcp_segmentation);
        payload.extend_from_slice(&frame[ip.segment()][20..]);
        pool.recycle(frame);
    });
    assert!(payload == sample.payload);
}

fn a_second_thread_receives_all_without_a_lost_wakeup(Ends { sender, receiver }: &mut Ends) {
    // The sender keeps within a window, since a device drops what it has no room for.
    let (credit, window) = std::sync::mpsc::sync_channel(32);
    std::thread::scope(|scope| {
        scope.spawn(move || {
            receiver.expect(20_000, |frame, pool| {
                window.recv().unwrap();
                pool.recycle(frame);
            });
        });
        for number in 0..20_000 {
            credit.send(()).unwrap();
            sender.enqueue(&numbered(number, 6)).unwrap();
            sender.flush();
        }
    });
}

fn a_full_queue_gives_the_frame_back_and_recovers(Ends { sender, receiver }: &mut Ends) {
    for _ in 0..2 {
        let refusal = |number| {
            sender
                .enqueue(&numbered(number, 1400))
                .err()
                .map(|Full(frame)| (number, frame))
        };
        let (taken, refused) = (0..10_000)
            .find_map(refusal)
            .expect("the queue has no bound");
        sender.pool.recycle(refused);
        assert!(taken >= 1024);
        sender.flush();
        receiver.discard(taken as usize);
        receiver.fall_asleep();
    }
}

fn only_a_sleeping_receiver_is_woken(Ends { sender, receiver }: &mut Ends) {
    let mut send = |number| {
        sender.enqueue(&numbered(number, 6)).unwrap();
        sender.flush()
    };
    assert!(!send(0));
    assert!(!receiver.queue.prepare_to_sleep());
    receiver.discard(1);
    assert!(!send(1));
    receiver.discard(1);
    receiver.fall_asleep();
    assert_eq!([send(2), send(3)], [true, false]);
    receiver.discard(2);
}
