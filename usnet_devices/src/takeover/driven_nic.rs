//! A NIC that our own driver runs. It keeps the device and its [stand-in](super::stand_in) in step.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use netlink_packet_route::link::LinkAttribute;
use usnet_sys::netlink::Netlink;
use usnet_sys::tap;

use crate::backend::virtio::{Controller, Filter};
use crate::host::dump;
use crate::host::netdev::Netdev;

pub(super) struct DrivenNic {
    pub(super) controller: Controller,
    pub(super) stand_in: OwnedFd,
    pub(super) max_mtu: usize,
}

impl DrivenNic {
    /// Gives the stand-in the device's link state, and the device the addresses that the stand-in accepts.
    pub(super) fn synchronise(&mut self, netlink: &mut Netlink, index: u32) -> io::Result<()> {
        let (nic, has_link) = (
            Netdev::by_index(netlink, index)?,
            self.controller.has_link()?,
        );
        // The kernel's driver would have refused it, but a TAP takes any.
        if nic.mtu > self.max_mtu {
            tracing::warn!(
                "{}: the device allows an MTU of only {}; lowering it",
                nic.name,
                self.max_mtu
            );
            nic.set(netlink, LinkAttribute::Mtu(self.max_mtu as u32))?;
        }
        if nic.has_carrier != has_link {
            tap::set_carrier(self.stand_in.as_fd(), has_link)?;
        }
        self.controller.set_filter(&Filter {
            mac: nic.interface()?.mac,
            others: dump::unicast_filter(netlink, index)?,
            is_promiscuous: nic.is_promiscuous,
        })
    }
}
