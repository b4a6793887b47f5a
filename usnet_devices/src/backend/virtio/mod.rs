//! A driver for virtio-net: virtio 1.2, over modern PCI, with split virtqueues. Section numbers refer to that
//! specification.
//!
//! A [`Controller`] has the device's registers, and sets the queues up. Whoever moves frames gets only the
//! queues' memory and some eventfds, and opens them with [`VirtioQueues::open`].
//!
//! The device is not trusted. Each index, id and length that it writes is copied once and then checked, and each
//! frame is copied out before anything parses it. Nothing that we wrote to its memory is read back.

mod controller;
pub mod features;
mod receive;
mod requirements;
mod ring;
mod transmit;
mod transport;

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};

use serde::{Deserialize, Serialize};

use crate::queue::Queues;
pub use controller::{Controller, Filter};
use features::Features;
use receive::VirtioReceiver;
pub use requirements::check_device;
pub(crate) use requirements::{PRIVILEGES, check_host, pci_slot};
use ring::{Ring, RingLayout};
use transmit::VirtioSender;

/// Describes the queues of a running device. Its descriptors are the memory, and then for each pair of queues
/// the interrupt and the two doorbells.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VirtioQueues {
    features: Features,
    /// The receive queue and the transmit queue of each pair.
    pairs: Vec<[RingLayout; 2]>,
    /// How much of the memory the device can reach.
    dma_len: usize,
    /// The largest MTU that the device and our buffers allow.
    pub(crate) max_mtu: usize,
}

impl VirtioQueues {
    /// Opens the queues, once for each [`Controller`]. It needs no privileges.
    pub fn open(&self, descriptors: Vec<OwnedFd>, mtu: usize) -> io::Result<Queues> {
        let mut descriptors = descriptors.into_iter();
        let missing = || io::Error::new(ErrorKind::InvalidInput, "a descriptor is missing");
        let mut next = || descriptors.next().ok_or_else(missing);
        let memory = next()?;
        let open_pair = |&[receive, transmit]: &[RingLayout; 2]| {
            let ring = |layout| Ring::open(memory.as_fd(), layout, self.features, self.dma_len);
            let receiver = VirtioReceiver::new(ring(receive)?, self.features, next()?, next()?);
            let sender =
                VirtioSender::new(ring(transmit)?, self.features.capabilities(mtu), next()?);
            Ok(Queues::pair(receiver, sender))
        };
        self.pairs.iter().map(open_pair).collect()
    }
}
