//! A model of a virtio-net PCI device, written from the specification and apart from the driver. It behaves, and
//! panics if the driver does not, until a test makes it lie.

mod device;
mod fuzz;
mod registers;
mod virtqueue;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use usnet_devices::backend::virtio::Controller;
use usnet_devices::queue::Queues;
use usnet_sys::Poller;

pub use device::{HEADER_LEN, MAC, Offer, State};
pub use fuzz::fuzz_virtio;
pub use registers::BAR;
use registers::Registers;

/// A device. Its clones are the same one.
#[derive(Clone)]
pub struct Model(pub Arc<Mutex<State>>);

impl Model {
    /// A device that no driver has touched.
    pub fn new(offer: Offer) -> Self {
        Self(Arc::new(Mutex::new(State::new(offer))))
    }

    /// Starts the driver on it, and opens the queues.
    pub fn drive(&self, pairs: u16) -> io::Result<(Controller, Queues)> {
        let (controller, queues, descriptors) =
            Controller::start(Box::new(Registers(Arc::clone(&self.0))), pairs)?;
        Ok((controller, queues.open(descriptors, 1500)?))
    }

    /// Makes the first pair receive all that it sends, until the driver resets the device. The thread that does it
    /// sleeps whenever it can, so it stalls if the driver forgets a doorbell.
    pub fn loop_back(&self) {
        let (device, poller) = (self.clone(), Poller::new().unwrap());
        (0..2).for_each(|queue| {
            poller
                .watch(device.0.lock().queues[queue].doorbell(), 0)
                .unwrap()
        });
        let mut waiting = None;
        std::thread::spawn(move || {
            while let Some(mut state) = Some(device.0.lock()).filter(|it| it.status != 0) {
                waiting = waiting.take().or_else(|| state.transmitted(0));
                let blocked_queue = match &waiting {
                    Some(packet) if state.receive(0, packet) => {
                        waiting = None;
                        continue;
                    }
                    Some(_) => 0,
                    None => 1,
                };
                if state.request_doorbell(blocked_queue) {
                    drop(state);
                    while poller
                        .wait(Some(Duration::from_secs(1)))
                        .unwrap()
                        .next()
                        .is_none()
                        && device.0.lock().status != 0
                    {}
                }
            }
        });
    }
}
