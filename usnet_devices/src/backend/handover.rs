//! The forwarding side of a backend: opening the queues that the privileged side prepared.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use serde::{Deserialize, Serialize};
use usnet_packet::host::Interface;

use super::{Backend, packet, tap, xdp};
use crate::backend::netmap::{Memory, Registration};
use crate::queue::Queues;

/// What the forwarding side needs, beside the descriptors, to open the queues.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Handover {
    pub(crate) interface: Interface,
    pub(crate) backend: Backend,
    pub(crate) details: Details,
}

/// The last descriptor is the host link's, and those before it the NIC link's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Details {
    Packet,
    Xdp(xdp::Settings),
    Macvtap,
    Netmap {
        nic: Registration,
        host: Registration,
    },
}

/// What a backend yields.
#[non_exhaustive]
pub struct Links {
    /// To and from the wire.
    pub nic: Queues,
    /// To and from the kernel.
    pub host: Queues,
    /// On netmap, the memory in which pipes are opened.
    pub memory: Option<Memory>,
    /// The greatest MTU that the queues can carry, if there is one.
    pub max_mtu: Option<usize>,
}

impl Handover {
    /// The interface as endpoints are to know it. Its index is the one that the kernel's routes use.
    pub fn interface(&self) -> &Interface {
        &self.interface
    }

    /// The backend that was prepared.
    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// Opens the queues, which takes no privileges.
    pub fn open(&self, mut descriptors: Vec<OwnedFd>) -> io::Result<Links> {
        let mtu = self.interface.mtu;
        let mut last = || {
            descriptors.pop().ok_or_else(|| {
                io::Error::new(io::ErrorKind::InvalidInput, "a descriptor is missing")
            })
        };
        let host = last()?;
        let (nic, max_mtu) = match &self.details {
            Details::Packet => {
                let each = descriptors
                    .into_iter()
                    .map(|socket| packet::open(socket, mtu));
                (each.collect::<io::Result<_>>()?, None)
            }
            Details::Macvtap => (tap::open(last()?, mtu)?, None),
            Details::Xdp(settings) => settings.open(descriptors)?,
            Details::Netmap {
                nic: nic_port,
                host: host_port,
            } => {
                let nic = last()?;
                let memory = Memory::map(
                    nic_port,
                    nic.as_fd(),
                    self.backend == Backend::Netmap { zero_copy: true },
                )?;
                let (nic, host) = (
                    memory.open(nic_port, nic, mtu)?,
                    memory.open(host_port, host, mtu)?,
                );
                return Ok(Links {
                    nic,
                    host,
                    memory: Some(memory),
                    // netmap itself refuses a new MTU.
                    max_mtu: None,
                });
            }
        };
        Ok(Links {
            nic,
            host: tap::open(host, mtu)?,
            memory: None,
            max_mtu,
        })
    }
}
