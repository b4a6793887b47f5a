//! The ways to reach a NIC, each behind the queue interface.
//!
//! This is the forwarder's side, which moves frames. [`takeover`](crate::takeover) is the
//! privileged side, which prepares the NIC and sends a [`Handover`].

pub(crate) mod macvtap;
pub mod netmap;
pub(crate) mod packet;
pub(crate) mod tap;
pub mod virtio;
mod vnet;
pub(crate) mod xdp;

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use serde::{Deserialize, Serialize};
use usnet_packet::host::Interface;

use crate::queue::Queues;
use netmap::{Memory, Registration};
pub use xdp::XdpQueues;

/// A way to reach a NIC.
#[derive(Clone, Copy, Debug, derive_more::Display, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Backend {
    /// `AF_PACKET`, on any Ethernet interface.
    #[display("packet")]
    Packet,
    /// `AF_XDP`, where the driver supports XDP.
    #[display("xdp")]
    Xdp {
        /// Whether the NIC must write directly into our memory (`XDP_ZEROCOPY`).
        zero_copy: bool,
    },
    /// netmap, where its module is loaded.
    #[display("netmap")]
    Netmap {
        /// Whether frames pass between netmap ports by swapping buffers instead of copying.
        zero_copy: bool,
    },
    /// A macvtap in passthru mode. The kernel's addresses and routes move to the TAP.
    #[display("macvtap")]
    Macvtap,
    /// Our own driver for virtio-net. A TAP stands in for the kernel's interface.
    #[display("virtio")]
    Virtio,
}

/// What the forwarder needs, besides the descriptors, to open a NIC's queues.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Handover {
    /// The interface as endpoints see it. Its index is the one that the kernel's routes use.
    pub interface: Interface,
    /// The backend that was prepared.
    pub backend: Backend,
    pub(crate) details: BackendDetails,
}

/// The backend-specific part of a [`Handover`]. Of the descriptors sent with it, the last is for
/// the host link and the others are for the NIC link, except that netmap's first is the TAP.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum BackendDetails {
    Packet,
    Xdp(XdpQueues),
    Virtio(virtio::VirtioQueues),
    Macvtap,
    Netmap {
        nic: Registration,
        host: Registration,
    },
}

/// The two links of a NIC that was taken over.
#[non_exhaustive]
pub struct Links {
    /// To and from the wire.
    pub nic: Queues,
    /// To and from the kernel.
    pub host: Queues,
    /// On netmap, the memory in which pipes are opened.
    pub memory: Option<Memory>,
    /// The largest MTU that the queues can carry, if there is a limit.
    pub max_mtu: Option<usize>,
}

impl Handover {
    /// Opens the queues. It needs no privileges.
    pub fn open(&self, mut descriptors: Vec<OwnedFd>) -> io::Result<Links> {
        let mtu = self.interface.mtu;
        let missing = || io::Error::new(io::ErrorKind::InvalidInput, "a descriptor is missing");
        let mut pop = || descriptors.pop().ok_or_else(missing);
        let host_device = pop()?;
        // netmap has no `max_mtu`, since it refuses a change of MTU by itself.
        let (mut memory, mut max_mtu) = (None, None);
        let (nic, host) = match &self.details {
            BackendDetails::Packet => {
                let each = descriptors.into_iter().map(|it| packet::open(it, mtu));
                let nic = each.collect::<io::Result<_>>()?;
                (nic, tap::open(host_device, mtu)?)
            }
            BackendDetails::Macvtap => (tap::open(pop()?, mtu)?, tap::open(host_device, mtu)?),
            BackendDetails::Xdp(sockets) => {
                let nic;
                (nic, max_mtu) = sockets.open(descriptors)?;
                (nic, tap::open(host_device, mtu)?)
            }
            BackendDetails::Virtio(queues) => {
                max_mtu = Some(queues.max_mtu);
                (queues.open(descriptors, mtu)?, tap::open(host_device, mtu)?)
            }
            BackendDetails::Netmap { nic, host } => {
                let nic_device = pop()?;
                let zero_copy = self.backend == Backend::Netmap { zero_copy: true };
                let region = memory.insert(Memory::map(nic, nic_device.as_fd(), zero_copy)?);
                let nic = region.open(nic, nic_device, mtu)?;
                let mut host = region.open(host, host_device, mtu)?;
                host.transmit = tap::beside(host.transmit, &pop()?, mtu)?;
                (nic, host)
            }
        };
        Ok(Links {
            nic,
            host,
            memory,
            max_mtu,
        })
    }
}
