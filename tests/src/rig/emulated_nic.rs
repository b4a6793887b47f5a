//! The virtio NICs that `scripts/test-guest` gives the guest.

use std::fs;
use std::process::{Command, Stdio};

use usnet_devices::pci::Slot;

use super::{Host, Process, in_guest, wait_for};

/// Their PCI addresses. These two are connected to each other, and to nothing else.
pub const EMULATED_NICS: [&str; 2] = ["0000:01:00.0", "0000:02:00.0"];

impl Host {
    /// A new host whose `wire` is the NIC at this PCI address, however an earlier test has left it. It is up.
    pub fn with_emulated_nic(address: &str) -> Self {
        assert!(in_guest(), "this would be a real machine's NIC");
        // Unbinding waits for a killed owner, and removes the interface from whichever namespace has it.
        let _ = fs::write(
            format!("/sys/bus/pci/devices/{address}/driver/unbind"),
            address,
        );
        Slot::find(address).unwrap().give_back().unwrap();
        let name = wait_for("the NIC", || {
            let mut children = fs::read_dir(format!("/sys/bus/pci/devices/{address}"))
                .unwrap()
                .flatten();
            children.find_map(|child| {
                Some(
                    fs::read_dir(child.path().join("net"))
                        .ok()?
                        .next()?
                        .ok()?
                        .file_name(),
                )
            })
        });
        let (host, mut ip) = (Self::default(), Command::new("ip"));
        ip.args(["link", "set"]).arg(name).args([
            "netns",
            &host.path(),
            "name",
            "wire",
            "mtu",
            "1500",
            "up",
        ]);
        Process::spawn(&mut ip, Stdio::null()).success();
        host.wait_until_up("wire");
        host
    }
}
