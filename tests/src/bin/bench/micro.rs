//! The switch and the ring in memory, with 64-byte frames.

use std::hint::black_box;
use std::time::{Duration, Instant};

use usnet_devices::channel::ring;
use usnet_packet::{Batch, Capabilities, Pool};
use usnet_tests::in_memory::{BURST, InMemory, Traffic};

use crate::Parameters;
use crate::statistics::summary;

pub(crate) fn run(parameters: &Parameters) {
    let row = |name: &str, unit, target, measure: &dyn Fn() -> f64| {
        if parameters.wants(name) {
            let figures = (0..parameters.runs).map(|_| measure()).collect();
            println!("| {name} | {unit} | {} | {target} |", summary(figures));
        }
    };
    let time = parameters.time / 2;
    for (name, traffic, target) in [
        ("8 flows of a service", Traffic::Claimed(8), "30"),
        ("8 flows of the kernel", Traffic::Tracked(8), "14.88"),
        ("100,000 flows of a service", Traffic::Claimed(100_000), "7"),
        (
            "100,000 flows of the kernel",
            Traffic::Tracked(100_000),
            "7",
        ),
    ] {
        let measure = || forward(vec![InMemory::new(traffic)], time);
        row(&format!("in memory, {name}"), "Mpps", target, &measure);
    }
    let gain = |steers| {
        let [one, two] = [1, 2]
            .map(|count| forward(InMemory::workers(count, Traffic::Claimed(64), steers), time));
        two / one
    };
    row(
        "in memory, two workers, none handed over",
        "times one",
        "1.7",
        &|| gain(true),
    );
    row(
        "in memory, two workers, half handed over",
        "times one",
        "1.7",
        &|| gain(false),
    );
    for (side, name) in ["in memory, enqueue", "in memory, dequeue"]
        .into_iter()
        .enumerate()
    {
        row(name, "cycles", "under 30", &|| ring(time)[side] / cycle());
    }
    for (side, name) in ["in memory, virtio receives", "in memory, virtio sends"]
        .into_iter()
        .enumerate()
    {
        row(name, "cycles", "at most 50", &|| {
            crate::virtio::time_per_frame(time)[side] / cycle()
        });
    }
}

/// Measures Mpps from ring to ring, on a thread for each worker. Filling and emptying the rings is
/// not timed.
fn forward(workers: Vec<InMemory>, time: Duration) -> f64 {
    let (start, is_alone) = (Instant::now(), workers.len() == 1);
    let work = move |mut worker: InMemory| {
        let (mut frames, mut busy) = (0, Duration::ZERO);
        while start.elapsed() < time {
            worker.offer();
            let before = Instant::now();
            worker.forward();
            busy += before.elapsed();
            let arrived = worker.collect();
            assert!(arrived == BURST || !is_alone);
            frames += arrived;
        }
        frames as f64 / busy.as_secs_f64() / 1e6
    };
    let threads = Vec::from_iter(
        workers
            .into_iter()
            .map(|it| std::thread::spawn(move || work(it))),
    );
    threads
        .into_iter()
        .map(|thread| thread.join().unwrap())
        .sum()
}

/// The seconds to enqueue and to dequeue one frame in batches of 32, including the copy and a share
/// of the flush. 16 batches are timed together, because reading the clock costs more than a frame.
fn ring(time: Duration) -> [f64; 2] {
    const BATCHES: usize = 16;
    let (link, pool) = (Capabilities::plain(1500), &mut Pool::default());
    let (mut near, layout, descriptors) = ring::create(1, link).unwrap();
    let mut far = ring::open(layout, descriptors, link).unwrap();
    let mut batches = [(); BATCHES].map(|()| Batch::default());
    for batch in &mut batches {
        batch.limit_to(32);
        (0..32).for_each(|_| batch.push(pool.take(64)));
    }
    let (start, mut frames, mut busy) = (Instant::now(), 0, [Duration::ZERO; 2]);
    while start.elapsed() < time {
        let first = Instant::now();
        for batch in &mut batches {
            near.transmit[0].enqueue_many(&mut batch.drain(), 32, pool);
            near.transmit[0].flush(pool);
        }
        let second = Instant::now();
        for batch in &mut batches {
            far.receive[0].dequeue(batch, pool).unwrap();
        }
        busy = [busy[0] + (second - first), busy[1] + second.elapsed()];
        assert!(batches.iter().all(Batch::is_full));
        frames += 32 * BATCHES;
    }
    busy.map(|busy| busy.as_secs_f64() / frames as f64)
}

/// The length of a CPU cycle in seconds, from a chain of dependent single-cycle instructions.
fn cycle() -> f64 {
    const STEPS: u32 = 50_000_000;
    let (start, step) = (Instant::now(), black_box(7_u64));
    black_box((0..STEPS).fold(1_u64, |value, _| value.rotate_left(5).wrapping_add(step)));
    start.elapsed().as_secs_f64() / f64::from(2 * STEPS)
}
