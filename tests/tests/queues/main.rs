//! One conformance suite for every implementation of the queue interface.

#![forbid(unsafe_code)]

mod conformance;
mod layers;
mod subjects;

use usnet_packet::{Batch, Offload, Pool};
use usnet_testkit::queues::simulated_pipes;
use usnet_tests::harness::Suite;
use usnet_tests::in_memory::{BURST, InMemory, Traffic};
use usnet_tests::rig::{has_netmap, in_guest};

use conformance::{FOR_ALL, FOR_BOUNDED, FOR_IN_MEMORY, Test, steady_traffic_allocates_nothing};
use subjects::Make;

fn main() {
    let mut suite = Suite::default();
    for subject in subjects::IN_MEMORY {
        tests(subject, &[FOR_BOUNDED, FOR_IN_MEMORY])
            .for_each(|(name, test)| suite.add(name, test));
    }
    for subject in subjects::BOUNDED {
        tests(subject, &[FOR_BOUNDED]).for_each(|(name, test)| suite.add(name, test));
    }
    for subject in subjects::MODELS {
        tests(subject, &[]).for_each(|(name, test)| suite.add(name, test));
    }
    let virtio = in_guest().then_some(("virtio", subjects::virtio as Make));
    let netmap = has_netmap().then_some(("netmap_pipe", subjects::netmap_pipe as Make));
    for subject in subjects::DEVICES.into_iter().chain(netmap).chain(virtio) {
        // veth cuts a large segment up for a peer with XDP. The sending end is the same as `packet`'s.
        let tests = tests(subject, &[]).filter(|it| !it.0.starts_with("xdp::a_large_segment"));
        tests.for_each(|(name, test)| suite.add_privileged(name, test));
    }
    suite.add(
        "netmap_layout::a_frame_passes_between_pipes_in_its_own_buffer",
        a_frame_passes_between_pipes_in_its_own_buffer,
    );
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
    let mut switch = InMemory::new(Traffic::Claimed(8));
    let mut burst = || {
        switch.offer();
        let allocations = allocation_counter::measure(|| switch.forward()).count_total;
        assert_eq!(switch.collect(), BURST);
        allocations
    };
    assert!(burst() > 0, "the first burst fills the pool");
    assert_eq!((0..200).map(|_| burst()).sum::<u64>(), 0);
}

/// The tests for every queue, and `extra` ones, for one subject.
fn tests(
    (subject, make): (&'static str, Make),
    extra: &[&[(&'static str, Test)]],
) -> impl Iterator<Item = (String, Box<dyn FnOnce() + Send>)> {
    let checked = [FOR_ALL, &extra.concat()]
        .concat()
        .into_iter()
        .map(move |(name, test)| {
            (
                name,
                Box::new(move || conformance::run(make(), test)) as Box<dyn FnOnce() + Send>,
            )
        });
    let counted = (
        "steady_traffic_allocates_nothing",
        Box::new(move || steady_traffic_allocates_nothing(make())) as _,
    );
    checked
        .chain([counted])
        .map(move |(name, test)| (format!("{subject}::{name}"), test))
}

/// Sends more frames than there are slots or spare buffers, so that each is reused.
fn a_frame_passes_between_pipes_in_its_own_buffer() {
    let mut pipes = simulated_pipes(2, true).unwrap();
    let (mut pool, mut batch) = (Pool::default(), Batch::default());
    for number in 0..5000_u32 {
        let mut frame = pool.copy(&number.to_be_bytes(), Offload::Unverified);
        let addresses = [0, 1].map(|pipe| {
            let [near, far] = &mut pipes[pipe];
            near.transmit[0]
                .enqueue(std::mem::replace(&mut frame, pool.take(0)), &mut pool)
                .unwrap();
            near.transmit[0].flush(&mut pool);
            far.receive[0].dequeue(&mut batch, &mut pool).unwrap();
            pool.recycle(std::mem::replace(&mut frame, batch.drain().next().unwrap()));
            frame.as_ptr()
        });
        assert_eq!(
            (addresses[0], &*frame),
            (addresses[1], &number.to_be_bytes()[..])
        );
        pool.recycle(frame);
    }
}
