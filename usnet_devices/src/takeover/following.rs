//! Keeps a takeover up with the changes that the operator makes to its NIC.

use std::io::{self, ErrorKind};
use std::mem;
use std::os::fd::OwnedFd;

use netlink_packet_route::link::LinkAttribute;
use usnet_packet::Vlan;
use usnet_packet::host::Interface;

use super::{Hold, HookOrder, Takeover, XdpQueues, hooks};
use crate::host::link::Link;

/// Whether a takeover still works.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// It does.
    Good,
    /// Someone has deleted its TAP or taken that down, and it needs [repair](Takeover::repair).
    TapIsBroken,
    /// The NIC is gone.
    Gone,
}

impl Takeover {
    /// Reads the NIC's state again, and passes it on to what stands in for the NIC.
    pub fn refresh(&mut self) -> io::Result<Health> {
        let now = match Link::by_index(&mut self.lease.netlink, self.nic.index) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Health::Gone),
            _ if !self.has_working_tap() => return Ok(Health::TapIsBroken),
            link => link?,
        };
        let before = mem::replace(&mut self.nic, now);
        if let (Some(Hold::Macvtap(macvtap, _)), Some(mac)) = (&mut self.hold, self.nic.mac)
            && (before.mtu, before.mac) != (self.nic.mtu, self.nic.mac)
        {
            let (netlink, tap) = (&mut self.lease.netlink, &self.lease.tap);
            macvtap.set_mtu(self.nic.mtu)?;
            tap.set(netlink, LinkAttribute::Mtu(self.nic.mtu as u32))?;
            if before.mac != self.nic.mac {
                tap.set(netlink, LinkAttribute::Address(mac.into()))?;
            }
        }
        Ok(Health::Good)
    }

    fn has_working_tap(&mut self) -> bool {
        let tap = Link::by_index(&mut self.lease.netlink, self.lease.tap.index);
        tap.is_ok_and(|tap| tap.is_up || !matches!(self.hold, Some(Hold::Hooks(..))))
    }

    /// Ends the backend, whose queues must be closed, and replaces a TAP that was deleted. The wire
    /// is kept from the kernel meanwhile.
    pub fn repair(&mut self) -> io::Result<()> {
        self.lease.replace_lost_tap()?;
        self.tear_down()
    }

    /// Where the hooks stand. No notification tells of a new tcx program, so this must be polled.
    /// If they are not first, [`Self::engage`] again.
    pub fn hook_order(&mut self) -> io::Result<HookOrder> {
        hooks::standing(&mut self.lease)
    }

    /// The interface as endpoints are to know it. Its index is the one that the kernel's routes use.
    pub fn interface(&self) -> io::Result<Interface> {
        let index = match self.hold {
            Some(Hold::Macvtap(..)) => self.lease.tap.index,
            _ => self.nic.index,
        };
        Ok(Interface {
            index,
            ..self.nic.interface()?
        })
    }

    fn vlan_devices(&mut self) -> io::Result<Vec<(Vlan, Interface)>> {
        let links = Link::all(&mut self.lease.netlink)?.into_iter();
        let on_nic = links.filter(|link| link.parent == Some(self.nic.index));
        Ok(on_nic
            .filter_map(|link| link.vlan.zip(link.interface().ok()))
            .collect())
    }

    pub(super) fn refuse_vlans(&mut self) -> io::Result<()> {
        self.vlan_devices()?.first().map_or(Ok(()), |(_, device)| {
            let why = format!(
                "{} is a VLAN on it, which only xdp and packet can switch",
                device.name
            );
            Err(io::Error::new(ErrorKind::Unsupported, why))
        })
    }

    /// The VLAN devices on the NIC. The error is `Unsupported` if the backend drops their frames.
    pub fn vlans(&mut self) -> io::Result<Vec<(Vlan, Interface)>> {
        match self.hold {
            Some(Hold::Hooks(..)) => self.vlan_devices(),
            _ => self.refuse_vlans().map(|()| Vec::new()),
        }
    }

    /// Prepares the queues that the NIC has gained. Once they are open, [`Self::engage`] again.
    pub fn add_queues(&mut self) -> io::Result<Option<(XdpQueues, Vec<OwnedFd>)>> {
        match &mut self.hold {
            Some(Hold::Hooks(Some(redirect))) => redirect.extend(&self.nic),
            _ => Ok(None),
        }
    }
}
