//! The driver for virtio-net against the device model, in memory. The model's own work is not timed.

use std::time::{Duration, Instant};

use usnet_packet::{Batch, Pool};
use usnet_testkit::virtio::{HEADER_LEN, Model, Offer};

/// So many batches are timed together, because reading the clock costs more than a frame.
const BATCHES: usize = 8;
const BATCH_LEN: usize = 32;

/// The seconds to receive and to send one 64-byte frame, including its copy and its share of the batch's work.
pub(crate) fn time_per_frame(time: Duration) -> [f64; 2] {
    let (model, pool) = (Model::new(Offer::default()), &mut Pool::default());
    let (_controller, mut queues) = model.drive(1).unwrap();
    let mut batches = [(); BATCHES].map(|()| Batch::default());
    batches
        .iter_mut()
        .for_each(|batch| batch.limit_to(BATCH_LEN));
    let (start, mut frames, mut busy, mut device) =
        (Instant::now(), 0, [Duration::ZERO; 2], model.0.lock());
    while start.elapsed() < time {
        assert!((0..BATCHES * BATCH_LEN).all(|_| device.receive(0, &[0; HEADER_LEN + 64])));
        let first = Instant::now();
        for batch in &mut batches {
            queues.receive[0].dequeue(batch, pool).unwrap();
        }
        let second = Instant::now();
        // This takes back the last round's buffers.
        queues.transmit[0].flush(pool);
        for batch in &mut batches {
            queues.transmit[0].enqueue_many(&mut batch.drain(), BATCH_LEN, pool);
            queues.transmit[0].flush(pool);
        }
        busy = [busy[0] + (second - first), busy[1] + second.elapsed()];
        assert_eq!(
            std::iter::from_fn(|| device.transmitted(0)).count(),
            BATCHES * BATCH_LEN
        );
        frames += BATCHES * BATCH_LEN;
    }
    drop(device);
    busy.map(|busy| busy.as_secs_f64() / frames as f64)
}
