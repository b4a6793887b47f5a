//! Finds out, without changing anything, whether the driver can take a device. Each error has its remedy.

use std::io;

use usnet_sys::{Context, ethtool};

use super::controller::max_memory;
use super::features::Features;
use crate::pci::{self, Slot};

pub(crate) const PRIVILEGES: &str = "run it as root, or give usnetd's unit the drop-in virtio.conf";
const NOT_VIRTIO: &str = "it is not a virtio-net PCI device; use the backend packet";

/// The PCI device behind the kernel's interface `name`.
pub(crate) fn pci_slot(name: &str) -> io::Result<Slot> {
    let slot = ethtool::bus_address(name).and_then(|address| Slot::find(&address));
    slot.map_err(|_| io::Error::new(io::ErrorKind::Unsupported, NOT_VIRTIO))
}

/// Checks the device, and its place in the machine.
pub fn check_device(slot: &Slot) -> io::Result<()> {
    // §4.1.2: the second id is that of a transitional device.
    if slot.read("vendor") != "0x1af4" || !["0x1041", "0x1000"].contains(&&*slot.read("device")) {
        return Err(io::Error::new(io::ErrorKind::Unsupported, NOT_VIRTIO));
    }
    slot.check_isolation()?;
    // The kernel's driver lists the features that it has accepted, starting with bit 0.
    if let Some(child) = slot.list("").iter().find(|name| name.starts_with("virtio")) {
        let bits = slot.read(&format!("{child}/features"));
        Features::negotiate(
            bits.bytes()
                .take(64)
                .rev()
                .fold(0, |all, bit| all << 1 | u64::from(bit == b'1')),
        )?;
    }
    Ok(())
}

/// As [`check_device`], and also checks the kernel and this process, for so many pairs of queues.
pub(crate) fn check_host(slot: &Slot, pairs: usize) -> io::Result<()> {
    check_device(slot)?;
    pci::check_available()?;
    slot.check_access().context(PRIVILEGES)?;
    pci::check_locked_memory(max_memory(pairs))
}
