//! One conformance suite for every implementation of the queue interface.

#![forbid(unsafe_code)]

mod conformance;
mod layers;
mod subjects;

use usnet_tests::harness::Suite;
use usnet_tests::in_memory::{BURST, InMemory};

use conformance::{FOR_ALL, FOR_IN_MEMORY, steady_traffic_allocates_nothing};

fn main() {
    let mut suite = Suite::default();
    for (subject, make) in subjects::IN_MEMORY {
        for &(name, test) in FOR_ALL.iter().chain(FOR_IN_MEMORY) {
            suite.add(format!("{subject}::{name}"), move || {
                conformance::run(make(), test)
            });
        }
        suite.add(
            format!("{subject}::steady_traffic_allocates_nothing"),
            move || steady_traffic_allocates_nothing(make()),
        );
    }
    for (subject, make) in subjects::DEVICES {
        for &(name, test) in FOR_ALL {
            suite.add_privileged(format!("{subject}::{name}"), move || {
                conformance::run(make(), test)
            });
        }
        suite.add_privileged(
            format!("{subject}::steady_traffic_allocates_nothing"),
            move || steady_traffic_allocates_nothing(make()),
        );
    }
    suite.add(
        "layers::each_fault_happens_and_is_noticed",
        layers::each_fault_happens_and_is_noticed,
    );
    suite.add(
        "layers::the_same_seed_gives_the_same_log",
        layers::the_same_seed_gives_the_same_log,
    );
    suite.add(
        "switch::forwarding_allocates_nothing",
        forwarding_allocates_nothing,
    );
    suite.run()
}

fn forwarding_allocates_nothing() {
    let mut switch = InMemory::default();
    let mut burst = || {
        switch.offer();
        let allocations = allocation_counter::measure(|| switch.forward()).count_total;
        assert_eq!(switch.collect(), BURST);
        allocations
    };
    assert!(burst() > 0, "the first burst fills the pool");
    assert_eq!((0..200).map(|_| burst()).sum::<u64>(), 0);
}
