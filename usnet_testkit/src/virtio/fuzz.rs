//! The driver against a hostile device.

use usnet_devices::backend::virtio::Filter;
use usnet_devices::backend::virtio::features::{ACCESS_PLATFORM, VERSION_1};
use usnet_devices::pci::{Register, Space};
use usnet_devices::queue::Full;
use usnet_packet::{Batch, MAX_FRAME_LEN, Pool};

use super::{BAR, HEADER_LEN, MAC, Model, Offer};
use crate::choices::Choices;
use crate::frames::Sample;

/// Has the device lie in its registers, or else write anything to its rings, while frames pass. The driver
/// must not panic, hang or lose a buffer. Returns how many frames it has received.
pub fn fuzz_virtio(bytes: &[u8]) -> usize {
    let choices = &mut Choices(bytes);
    let withheld = (0..choices.pick(&[0, 1, 8])).fold(0, |all, _| all | 1 << (choices.byte() % 32));
    let model = Model::new(Offer {
        features: !withheld | VERSION_1 | ACCESS_PLATFORM,
        queue_size: choices.pick(&[2, 8, 64]),
        pairs: 1,
    });
    for _ in 0..choices.pick(&[0, 0, 1, 4]) {
        let register = Register(
            choices.pick(&[Space::Config, BAR]),
            choices.byte() as u64 % 0x84,
        );
        model.0.lock().lies.push((register, choices.byte() as u8));
    }
    let Ok((mut controller, mut queues)) = model.drive(2) else {
        return 0;
    };
    let _ = controller.set_filter(&Filter {
        mac: MAC,
        others: vec![[2; 6]; choices.byte()],
        is_promiscuous: false,
    });
    let _ = (controller.mac(), controller.mtu(), controller.has_link());
    if !model.0.lock().lies.is_empty() {
        return 0;
    }

    let (mut pool, mut batch, mut received, mut has_lied) =
        (Pool::default(), Batch::default(), 0, false);
    while !choices.0.is_empty() {
        let (mut device, action) = (model.0.lock(), choices.byte());
        match action {
            0..4 => {
                let element = [0, 0].map(|_| choices.size() as u32);
                device.mark_used(action % 2, &vec![element; choices.pick(&[1, 1, 2, 100])]);
                has_lied = true;
            }
            4..8 => {
                let at = device.queues[action % 2].used_ring()
                    + choices.pick(&[0, 2, 3, 4, 8, 0x300a])
                    + choices.pick(&[0, 0, 8]);
                device
                    .memory
                    .as_mut()
                    .unwrap()
                    .write(at, &[choices.byte() as u8]);
                has_lied = true;
            }
            // Once it has lied, the model has lost track of the rings itself.
            8..80 if !has_lied => {
                let payload = vec![0; choices.size().min(60_000)];
                let frame = Sample::tcp("198.51.100.2:1", "198.51.100.1:2", 0x10)
                    .payload(&payload)
                    .frame();
                let header =
                    [(); HEADER_LEN].map(|()| choices.pick(&[0, 0, 0, 0, 1, 2, 4, 16, 34, 255]));
                device.receive(
                    0,
                    &[&header, &*frame, &vec![0; choices.pick(&[0, 0, 0, 10_000])]].concat(),
                );
            }
            80..120 if !has_lied => drop(device.transmitted(0)),
            120..170 => {
                let frame = pool.take(choices.size().min(MAX_FRAME_LEN));
                queues.transmit[0]
                    .enqueue(frame, &mut pool)
                    .unwrap_or_else(|Full(frame)| pool.recycle(frame));
            }
            170..200 => drop(queues.transmit[0].flush(&mut pool)),
            _ => {
                let result = queues.receive[0].dequeue(&mut batch, &mut pool);
                received += batch.len();
                batch.drain().for_each(|frame| pool.recycle(frame));
                queues.receive[0].prepare_to_sleep();
                drop(device);
                assert!(result.is_ok() || (has_lied && controller.has_failed()));
            }
        }
    }
    assert!(has_lied || !controller.has_failed());
    // A queue that is broken gives up the frames that wait in it.
    model.0.lock().mark_used(1, &[[u32::MAX, 0]]);
    if !queues.transmit[0].flush(&mut pool).unfinished {
        assert_eq!(pool.outstanding(), 0);
    }
    received
}
