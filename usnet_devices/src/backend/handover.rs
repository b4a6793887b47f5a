//! Opens, in the forwarder, the queues that the supervisor has prepared.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use serde::{Deserialize, Serialize};
use usnet_packet::host::Interface;

use super::netmap::{Memory, Registration};
use super::{Backend, XdpQueues, packet, tap};
use crate::queue::Queues;

/// What the forwarder needs, besides the descriptors, to open a NIC's queues.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Handover {
    interface: Interface,
    backend: Backend,
    details: Details,
}

/// What each backend adds. The last descriptor is the host link's; the others are the NIC link's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Details {
    Packet,
    Xdp(XdpQueues),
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
    pub(crate) fn new(interface: Interface, backend: Backend, details: Details) -> Self {
        Self {
            interface,
            backend,
            details,
        }
    }

    /// The interface as endpoints see it. Its index is the one that the kernel's routes use.
    pub fn interface(&self) -> &Interface {
        &self.interface
    }

    /// The backend that was prepared.
    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// Opens the queues. It needs no privileges.
    pub fn open(&self, mut descriptors: Vec<OwnedFd>) -> io::Result<Links> {
        let mtu = self.interface.mtu;
        let missing = || io::Error::new(io::ErrorKind::InvalidInput, "a descriptor is missing");
        let host = descriptors.pop().ok_or_else(missing)?;
        // netmap has no `max_mtu`, since it refuses a change of MTU by itself.
        let (mut memory, mut max_mtu) = (None, None);
        let (nic, host) = match &self.details {
            Details::Packet => {
                let each = descriptors.into_iter().map(|it| packet::open(it, mtu));
                (each.collect::<io::Result<_>>()?, tap::open(host, mtu)?)
            }
            Details::Macvtap => {
                let nic = descriptors.pop().ok_or_else(missing)?;
                (tap::open(nic, mtu)?, tap::open(host, mtu)?)
            }
            Details::Xdp(sockets) => {
                let nic;
                (nic, max_mtu) = sockets.open(descriptors)?;
                (nic, tap::open(host, mtu)?)
            }
            Details::Netmap {
                nic: nic_port,
                host: host_port,
            } => {
                let nic = descriptors.pop().ok_or_else(missing)?;
                let zero_copy = self.backend == Backend::Netmap { zero_copy: true };
                let region = memory.insert(Memory::map(nic_port, nic.as_fd(), zero_copy)?);
                (
                    region.open(nic_port, nic, mtu)?,
                    region.open(host_port, host, mtu)?,
                )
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
