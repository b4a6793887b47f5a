//! A NIC that our own driver runs. It keeps the device and its [stand-in](super::stand_in) in step.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use usnet_sys::netlink::Netlink;
use usnet_sys::tap;

use crate::backend::virtio::{Controller, Filter};
use crate::host::dump;
use crate::host::netdev::Netdev;

pub(super) struct DrivenNic {
    pub(super) controller: Controller,
    pub(super) stand_in: OwnedFd,
}

impl DrivenNic {
    /// Gives the stand-in the device's link state, and the device the addresses that the stand-in accepts.
    pub(super) fn synchronise(&mut self, netlink: &mut Netlink, index: u32) -> io::Result<()> {
        let (nic, has_link) = (
            Netdev::by_index(netlink, index)?,
            self.controller.has_link()?,
        );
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
