//! Sends arbitrary frames from a test host, and receives raw ones.

use usnet_devices::backend::{Backend, Links};
use usnet_packet::{Batch, Mac, Offload, Pool};
use usnet_testkit::frames::HOST_MAC;

use super::{Host, TakeoverGuard, wait_until};

/// Raw access to a host's interface. The host's kernel is cut off from it while this exists.
pub struct Injector {
    links: Links,
    pool: Pool,
    _takeover: TakeoverGuard,
}

impl Injector {
    /// Takes the interface over.
    pub fn on(host: &Host, name: &str) -> Self {
        let (links, _takeover) = host.take_over(name, Backend::Packet);
        let pool = Pool::default();
        Self {
            links,
            pool,
            _takeover,
        }
    }

    /// Sends a frame. The samples' placeholder destination, `HOST_MAC`, is replaced by `mac`.
    pub fn send(&mut self, mac: Mac, frame: &[u8]) {
        let mut frame = self.pool.copy(frame, Offload::Unverified);
        if frame.starts_with(&HOST_MAC) {
            frame[..6].copy_from_slice(&mac);
        }
        let wire = &mut self.links.nic.transmit[0];
        wire.enqueue(frame, &mut self.pool).unwrap();
        assert_eq!(wire.flush(&mut self.pool).lost, 0);
    }

    /// Waits until a `wanted` frame arrives.
    #[track_caller]
    pub fn wait_for(&mut self, wanted: impl Fn(&[u8]) -> bool) {
        wait_until("the frame", || {
            let mut batch = Batch::default();
            self.links.nic.receive[0]
                .dequeue(&mut batch, &mut self.pool)
                .unwrap();
            batch.iter().any(|frame| wanted(frame))
        });
    }
}
