//! `Lossy` causes the faults that it is asked for, and `Checker` notices them.

use usnet_packet::{Batch, Offload, Pool};
use usnet_testkit::queues::{Checker, Faults, Lossy, Operation};

use crate::subjects::plain_loopback;

/// Sends the numbers up to 200, and returns those that arrive.
fn send_through(faults: Faults, seed: u64) -> (Vec<u8>, Checker) {
    let (subject, checker) = (plain_loopback(), Checker::default());
    let lossy = Box::new(Lossy::new(subject.transmit, faults, seed));
    let (mut transmit, mut receive) = checker.check(lossy, subject.receive);
    let (mut pool, mut batch, mut arrived) = (Pool::default(), Batch::default(), Vec::new());
    for number in 0..200 {
        transmit
            .enqueue(pool.copy(&[number], Offload::Unverified), &mut pool)
            .unwrap();
    }
    transmit.flush(&mut pool);
    while !receive.prepare_to_sleep() {
        receive.dequeue(&mut batch, &mut pool).unwrap();
        for frame in batch.drain() {
            arrived.push(frame[0]);
            pool.recycle(frame);
        }
    }
    assert_eq!(pool.outstanding(), 0);
    (arrived, checker)
}

pub(crate) fn each_fault_happens_and_is_noticed() {
    let none = Faults::default();
    let (arrived, checker) = send_through(Faults { loss: 0.2, ..none }, 1);
    assert!((140..180).contains(&arrived.len()) && arrived.is_sorted());
    assert_eq!(checker.queued(), 200 - arrived.len());

    let (arrived, checker) = send_through(
        Faults {
            duplication: 0.2,
            ..none
        },
        1,
    );
    assert!((220..260).contains(&arrived.len()));
    assert_eq!(checker.violations().len(), arrived.len() - 200);
    assert!(checker.violations()[0].contains("did not own"));

    let (arrived, checker) = send_through(
        Faults {
            reordering: 0.2,
            ..none
        },
        1,
    );
    assert!(arrived.len() == 200 && !arrived.is_sorted());
    assert!(checker.violations()[0].contains("ahead of"));
}

pub(crate) fn the_same_seed_gives_the_same_log() {
    let log = |seed| {
        send_through(
            Faults {
                loss: 0.1,
                duplication: 0.1,
                reordering: 0.1,
            },
            seed,
        )
        .1
        .log()
    };
    assert!(log(1) == log(1) && log(1) != log(2));
    assert!(matches!(
        log(1)[199..202],
        [
            Operation::Enqueue(_),
            Operation::Flush,
            Operation::Dequeue(_)
        ]
    ));
}
