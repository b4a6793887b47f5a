//! The driver for virtio-net, against the device model.

use usnet_devices::backend::virtio::features::*;
use usnet_devices::backend::virtio::{Controller, Filter};
use usnet_devices::pci::{Register, Space};
use usnet_devices::queue::{Full, Queues};
use usnet_packet::{Batch, Offload, Pool};
use usnet_testkit::virtio::{BAR, HEADER_LEN, MAC, Model, Offer, fuzz_virtio};

struct Driven {
    model: Model,
    controller: Controller,
    queues: Queues,
    pool: Pool,
}

fn without(features: u64) -> Offer {
    Offer {
        features: !features,
        ..Offer::default()
    }
}

impl Driven {
    fn new(offer: Offer) -> Self {
        let model = Model::new(offer);
        let (controller, queues) = model.drive(2).unwrap();
        Self {
            model,
            controller,
            queues,
            pool: Pool::default(),
        }
    }

    /// Has the device receive a frame of `len` times this byte.
    fn deliver(&self, pair: usize, byte: u8, len: usize) -> bool {
        self.model
            .0
            .lock()
            .receive(pair, &[vec![0; HEADER_LEN], vec![byte; len]].concat())
    }

    fn receive(&mut self, pair: usize) -> std::io::Result<Vec<Vec<u8>>> {
        let mut batch = Batch::default();
        self.queues.receive[pair].dequeue(&mut batch, &mut self.pool)?;
        Ok(batch.iter().map(|frame| frame.to_vec()).collect())
    }

    fn enqueue(&mut self, byte: u8, len: usize) -> Result<(), Full> {
        let frame = self.pool.copy(&vec![byte; len], Offload::Unverified);
        self.queues.transmit[0].enqueue(frame, &mut self.pool)
    }

    /// Returns whether the doorbell rings, and whether frames still wait.
    fn flush(&mut self) -> (bool, bool) {
        let flushed = self.queues.transmit[0].flush(&mut self.pool);
        (flushed.wakeup.is_owed(), flushed.unfinished)
    }
}

#[test]
fn a_feature_is_accepted_only_if_it_is_known_and_what_it_needs_is_offered() {
    let accepted = |offer| Driven::new(offer).model.0.lock().features;
    let all = accepted(Offer::default());
    assert_eq!(all, 0x3_20c7_99ab);
    for (missing, lost_too) in [
        (CSUM, HOST_TSO),
        (1 << 12, HOST_TSO),
        (MRG_RXBUF, GUEST_TSO | MTU),
        (CTRL_VQ, CTRL_RX | CTRL_MAC_ADDR | MQ),
    ] {
        assert_eq!(accepted(without(missing)), all & !missing & !lost_too);
    }
    let link = Driven::new(without(HOST_TSO)).queues.transmit[0].capabilities();
    assert_eq!((link.checksum, link.tcp_segmentation), (true, false));
}

#[test]
fn a_device_that_cannot_be_driven_safely_is_refused_before_it_gets_memory() {
    let lie = |space, offset, byte| vec![(Register(space, offset), byte)];
    for (offer, lies, reason) in [
        (without(ACCESS_PLATFORM), vec![], "bypass the IOMMU"),
        (without(VERSION_1), vec![], "legacy"),
        (
            Offer::default(),
            lie(Space::Config, 0x40, 0x40),
            "lacks the registers",
        ),
        (Offer::default(), lie(BAR, 20, 1), "its reset"),
        (Offer::default(), lie(BAR, 20, 0), "refuses the features"),
        (Offer::default(), lie(BAR, 24, 0), "no queue 0"),
        (Offer::default(), lie(BAR, 0x48, 0), "no queue"),
    ] {
        let model = Model::new(offer);
        model.0.lock().lies = lies;
        let error = model.drive(1).err().unwrap().to_string();
        assert!(
            error.contains(reason) && model.0.lock().memory.is_none(),
            "{error}"
        );
    }
}

#[test]
fn each_pair_of_queues_has_its_own_frames() {
    let mut driven = Driven::new(Offer {
        pairs: 4,
        ..Offer::default()
    });
    assert_eq!(
        (driven.queues.receive.len(), driven.queues.transmit.len()),
        (2, 2)
    );
    assert_eq!(driven.model.0.lock().commands[&[4, 0]], [2, 0]);
    assert!(driven.deliver(1, 7, 60));
    assert_eq!(
        [0, 1].map(|pair| driven.receive(pair).unwrap()),
        [vec![], vec![vec![7; 60]]]
    );
}

#[test]
fn the_link_the_mtu_and_the_filter_are_the_devices_and_a_drop_resets_it() {
    let Driven {
        model,
        mut controller,
        ..
    } = Driven::new(Offer::default());
    assert_eq!(
        (controller.mac().unwrap(), controller.mtu().unwrap()),
        (Some(MAC), 9000)
    );
    for has_link in [false, true] {
        model.0.lock().has_link = has_link;
        assert_eq!(controller.has_link().unwrap(), has_link);
    }
    let mut filter = Filter {
        mac: [2; 6],
        others: vec![[4; 6]],
        is_promiscuous: false,
    };
    controller.set_filter(&filter).unwrap();
    let table = [&[2, 0, 0, 0][..], &[2; 6], &[4; 6], &[0; 4]].concat();
    let expected = [
        ([0, 0], vec![0]),
        ([0, 1], vec![1]),
        ([1, 0], table),
        ([1, 1], vec![2; 6]),
    ];
    assert_eq!(model.0.lock().commands, expected.into());
    filter.others = vec![[4; 6]; 1000];
    controller.set_filter(&filter).unwrap();
    assert_eq!(model.0.lock().commands[&[0, 0]], [1]);

    assert!(!controller.has_failed());
    model.0.lock().status |= 64;
    assert!(controller.has_failed());
    drop(controller);
    assert_eq!(model.0.lock().status, 0);
}

#[test]
fn only_a_side_that_sleeps_is_notified_and_only_once() {
    for offer in [Offer::default(), without(EVENT_IDX)] {
        let mut driven = Driven::new(offer);
        // The indexes wrap meanwhile.
        for _ in 0..35_000 {
            assert!(driven.queues.receive[0].prepare_to_sleep());
            assert!(driven.model.0.lock().request_doorbell(1));
            for is_first in [true, false] {
                driven.deliver(0, 1, 60);
                driven.enqueue(1, 60).unwrap();
                assert_eq!(
                    (driven.receive(0).unwrap().len(), driven.flush().0),
                    (1, is_first)
                );
                let mut device = driven.model.0.lock();
                assert_eq!(
                    std::mem::take(&mut device.interrupts_sent),
                    usize::from(is_first)
                );
                assert!(device.transmitted(0).is_some());
            }
        }
    }
}

#[test]
fn a_frame_is_gathered_from_its_buffers_unless_it_is_too_long() {
    let mut driven = Driven::new(Offer::default());
    for len in [2099, 2100, 2101, 65_549, 70_000, 60] {
        assert!(driven.deliver(0, len as u8, len));
        let expected = Vec::from_iter((len < 70_000).then(|| vec![len as u8; len]));
        assert!(driven.receive(0).unwrap() == expected, "{len}");
    }
    assert_eq!(driven.queues.receive[0].take_lost(), 1);
}

#[test]
fn frames_wait_for_a_slow_device_up_to_a_bound_and_none_is_overwritten() {
    for (len, bound) in [(60, 256 + 1024), (60_000, 34 + 70)] {
        let mut driven = Driven::new(Offer::default());
        assert_eq!(
            (0_usize..).find(|&number| driven.enqueue(number as u8, len).is_err()),
            Some(bound)
        );
        assert!(driven.flush().1);
        // The device keeps the first buffer for a while, and returns the others early.
        let first = driven.model.0.lock().take(1).unwrap().0;
        for number in 1..bound {
            if number == 30 {
                driven.model.0.lock().mark_used(1, &[[first, 0]]);
            }
            driven.flush();
            let sent = driven.model.0.lock().transmitted(0).unwrap();
            assert!(sent[HEADER_LEN..] == vec![number as u8; len]);
        }
        assert!(!driven.flush().1 && driven.model.0.lock().transmitted(0).is_none());
    }
}

#[test]
fn a_batch_that_overflows_the_ring_keeps_its_order() {
    let mut driven = Driven::new(Offer {
        queue_size: 8,
        ..Offer::default()
    });
    let mut frames =
        Vec::from_iter((0..21).map(|number| driven.pool.copy(&[number; 60], Offload::Unverified)));
    let mut frames = frames.drain(..);
    for _ in 0..2 {
        assert_eq!(
            driven.queues.transmit[0].enqueue_many(&mut frames, 10, &mut driven.pool),
            10
        );
    }
    let sent = std::iter::from_fn(|| {
        driven.flush();
        Some(driven.model.0.lock().transmitted(0)?[HEADER_LEN])
    });
    assert!(sent.eq(0..20) && frames.len() == 1);
}

#[test]
fn each_lie_in_a_used_ring_breaks_the_queue_and_asks_for_a_reset() {
    // The last is a frame in no buffers, since the memory is zero.
    for used in [
        &[[256, 60]][..],
        &[[0, 11]],
        &[[0, 2113]],
        &[[0, 60]; 257],
        &[[0, 60]],
    ] {
        let mut driven = Driven::new(Offer::default());
        driven.model.0.lock().mark_used(0, used);
        assert!(
            driven.receive(0).is_err()
                && driven.receive(0).is_err()
                && driven.controller.has_failed()
        );
    }
    for used in [
        &[[256, 0]][..],
        &[[2, 0]],
        &[[0, 0]; 2],
        &[[0, 0], [1, 0], [2, 0]],
    ] {
        let mut driven = Driven::new(Offer::default());
        (0..2).for_each(|_| driven.enqueue(0, 60).unwrap());
        driven.flush();
        driven.model.0.lock().mark_used(1, used);
        driven.flush();
        assert!(
            driven.controller.has_failed() && driven.receive(0).is_err(),
            "{used:?}"
        );
    }
}

#[test]
fn a_hostile_device_never_panics_the_driver_or_costs_it_a_buffer() {
    let mut random = fastrand::Rng::with_seed(7);
    let mut script = || Vec::from_iter((0..600).map(|_| random.u8(..)));
    assert!((0..2000).map(|_| fuzz_virtio(&script())).sum::<usize>() > 1000);
}
