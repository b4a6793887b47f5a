//! Turns segment merging off in the devices below an interface, such as the members of a bond. They
//! get each frame first, so their GRO would parse TCP before the switch does.

use std::io;

use serde::{Deserialize, Serialize};
use usnet_sys::ethtool::{self, MERGING};
use usnet_sys::netlink::Netlink;

use crate::host::netdev::Netdev;

/// The most devices that the undo record has room for.
pub(super) const MAX_DEVICES: usize = 10;

/// A device's index, above one bit for each feature in [`MERGING`] that was on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Merging(u64);

impl Merging {
    /// The devices below `nic` that merge segments, with their names.
    pub(super) fn find(netlink: &mut Netlink, nic: &Netdev) -> io::Result<Vec<(Self, String)>> {
        let merging = |device: Netdev| {
            let features = ethtool::are_on(&device.name, MERGING).ok()?;
            let bits = (features.iter().rev()).fold(0, |bits, &on| bits << 1 | u64::from(on));
            let this = Self(u64::from(device.index) << MERGING.len() | bits);
            // A TAP gets its frames from a program on this host, and merges none.
            (bits != 0 && device.kind.as_deref() != Some("tun")).then_some((this, device.name))
        };
        Ok(Vec::from_iter(
            nic.lower(netlink)?.into_iter().filter_map(merging),
        ))
    }

    pub(super) fn index(self) -> u32 {
        (self.0 >> MERGING.len()) as u32
    }

    /// Turns the features back on, if the device still exists.
    pub(super) fn restore(self, netlink: &mut Netlink) -> io::Result<()> {
        let were_on = (0..).zip(MERGING).filter(|(bit, _)| self.0 >> bit & 1 != 0);
        let features = Vec::from_iter(were_on.map(|(_, name)| name));
        let device = Netdev::find(netlink, self.index())?;
        device.map_or(Ok(()), |it| ethtool::set(&it.name, &features, true))
    }
}
