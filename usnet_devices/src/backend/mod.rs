//! Takes over a NIC, and yields the queues of its NIC link and its host link.
//!
//! The interface keeps its addresses and routes, and the kernel goes on using it: tc hooks turn
//! the kernel's frames to a TAP, and make what is written there arrive as if from the NIC.
//!
//! The work is split between two processes. A privileged one calls [`Reservation::new`] and
//! [`Reservation::prepare`], and passes the [`Handover`] on. The other calls [`Handover::open`].
//! Only then does [`Takeover::engage`] divert the traffic, so that no frame is lost at the start.

mod hooks;
mod packet;
mod programs;
mod tap;
mod vnet;
mod xdp;

use std::fmt;
use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::control::Interface;
use crate::os::link::Link;
use crate::os::netlink::Netlink;
use crate::os::{self, Context};
use crate::queue::Queues;
use hooks::Hooks;

/// A way to reach a NIC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// `AF_PACKET`, on any Ethernet interface.
    Packet,
    /// `AF_XDP`, where the driver supports XDP.
    Xdp {
        /// Whether the NIC must write straight into our memory.
        zero_copy: bool,
    },
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Packet => "packet",
            Self::Xdp { .. } => "xdp",
        })
    }
}

/// Tries again for up to a second while the error is `ResourceBusy`, as it is for a moment after
/// an earlier owner has died.
pub fn while_busy<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let deadline = Instant::now() + Duration::from_secs(1);
    loop {
        match attempt() {
            Err(error)
                if error.kind() == io::ErrorKind::ResourceBusy && Instant::now() < deadline =>
            {
                std::thread::sleep(Duration::from_millis(5));
            }
            result => return result,
        }
    }
}

/// The sole right to take over one NIC, which has not been touched yet.
///
/// The right is the NIC's TAP: its name follows from the NIC's index, only a privileged process in
/// the same network namespace can make it, and it goes away with its last owner.
pub struct Reservation {
    nic: Link,
    interface: Interface,
    tap: Link,
    device: OwnedFd,
}

impl Reservation {
    /// Reserves the interface called `name`.
    pub fn new(name: &str) -> io::Result<Self> {
        let mut netlink = Netlink::open()?;
        let nic = Link::by_name(&mut netlink, name)?;
        let mac = nic
            .mac
            .ok_or_else(|| io::Error::other("it is not an Ethernet interface"))?;
        let interface = Interface {
            name: nic.name.clone(),
            index: nic.index,
            mac,
            mtu: nic.mtu,
        };
        let tap_name = format!("usnet{}", nic.index);
        let device = match while_busy(|| os::tap::create(&tap_name)) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                let message = format!("another usnetd holds it (the device {tap_name} exists)");
                return Err(io::Error::new(error.kind(), message));
            }
            result => result.context("creating a TAP")?,
        };
        let tap = Link::by_name(&mut netlink, &tap_name)?;
        Ok(Self {
            nic,
            interface,
            tap,
            device,
        })
    }

    /// The reserved interface.
    pub fn interface(&self) -> &Interface {
        &self.interface
    }

    /// The kind of software device that it is, such as `veth`; `None` for a NIC with a driver.
    pub fn virtual_kind(&self) -> Option<&str> {
        self.nic.kind.as_deref()
    }

    /// Sets everything up, and diverts nothing yet. After an error the NIC is as it was.
    pub fn prepare(&self, backend: Backend) -> io::Result<(Takeover, Handover, Vec<OwnedFd>)> {
        let hooks = Hooks::install(&self.nic, &self.tap)?;
        let (redirect, xdp, mut descriptors) = match backend {
            Backend::Packet => {
                let socket =
                    packet::prepare(self.nic.index, self.nic.mtu).context("opening AF_PACKET")?;
                (None, None, vec![socket])
            }
            Backend::Xdp { zero_copy } => {
                let (redirect, settings, sockets) = xdp::Redirect::attach(&self.nic, zero_copy)?;
                (Some(redirect), Some(settings), sockets)
            }
        };
        descriptors.push(self.device.try_clone()?);
        let takeover = Takeover {
            redirect,
            hooks,
            _reserved: self.device.try_clone()?,
        };
        Ok((
            takeover,
            Handover {
                interface: self.interface.clone(),
                xdp,
            },
            descriptors,
        ))
    }
}

/// The privileged side's hold on a NIC. Dropping it hands the NIC back as it was.
pub struct Takeover {
    // Dropped in this order: veth ties its GRO setting to having an XDP program, and the next
    // owner must not start before we are done.
    redirect: Option<xdp::Redirect>,
    hooks: Hooks,
    _reserved: OwnedFd,
}

impl Takeover {
    /// Diverts all traffic to the queues, which must be open by now.
    pub fn engage(&mut self) -> io::Result<()> {
        self.hooks.engage()?;
        self.redirect.as_mut().map_or(Ok(()), xdp::Redirect::engage)
    }
}

/// What the forwarding side needs, beside the descriptors, to open the queues.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Handover {
    interface: Interface,
    xdp: Option<xdp::Settings>,
}

/// The two links that a backend yields.
#[non_exhaustive]
pub struct Links {
    /// To and from the wire.
    pub nic: Queues,
    /// To and from the kernel.
    pub host: Queues,
}

impl Handover {
    /// The interface that is being taken over.
    pub fn interface(&self) -> &Interface {
        &self.interface
    }

    /// The backend that was prepared.
    pub fn backend(&self) -> Backend {
        self.xdp.map_or(Backend::Packet, |settings| Backend::Xdp {
            zero_copy: settings.zero_copy,
        })
    }

    /// Opens the queues. Using them takes no privileges; opening `xdp`'s takes `CAP_IPC_LOCK`, or
    /// leave to lock 16 MiB for each queue.
    pub fn open(&self, mut descriptors: Vec<OwnedFd>) -> io::Result<Links> {
        let Interface { index, mtu, .. } = self.interface;
        let missing = || io::Error::new(io::ErrorKind::InvalidInput, "a descriptor is missing");
        let host = tap::open(descriptors.pop().ok_or_else(missing)?, mtu)?;
        let nic = match self.xdp {
            None => packet::open(descriptors.pop().ok_or_else(missing)?, mtu)?,
            Some(settings) => xdp::open(descriptors, index, mtu, settings)?,
        };
        Ok(Links { nic, host })
    }
}
