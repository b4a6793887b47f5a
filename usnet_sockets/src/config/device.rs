//! One device that a stack is to use, and the rules for a valid one.

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;

use usnet_control::ChannelKind;
use usnet_packet::{Mac, is_peer};
use usnet_stack::ip::{Addressing, Subnets};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Device {
    pub(crate) kind: DeviceKind,
    /// `None` copies the MAC address of the parent interface.
    pub(crate) mac: Option<Mac>,
    pub(crate) addressing: Addressing,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum DeviceKind {
    /// Attached to usnetd, on `interface` or else on all its interfaces. `channels` is in order of
    /// preference.
    Usnetd {
        interface: Option<InterfaceName>,
        channels: Vec<ChannelKind>,
    },
    /// A netmap port, and the interface to copy addresses from.
    Netmap(InterfaceName, Option<String>),
    /// A macvtap to create on this parent.
    NewMacvtap(InterfaceName),
    /// An existing macvtap.
    Macvtap(String),
    /// A TAP to create, with the addresses for the kernel's side.
    NewTap(Vec<IpAddr>),
    /// An existing TAP.
    Tap(String),
    /// The virtio-net device at this PCI address.
    Virtio(String),
    /// Queues from `StackBuilder::queues`.
    Queues,
}

/// The serde names are those of the legacy JSON form.
#[derive(Clone, Debug, Default, PartialEq, serde::Deserialize)]
pub(crate) enum InterfaceName {
    /// The interface of the default route.
    #[default]
    #[serde(rename = "DiscoverFromRoute")]
    Default,
    #[serde(rename = "Interface")]
    Named(String),
}

/// A random, locally administered unicast MAC address.
pub(crate) fn random_mac() -> Mac {
    let [a, b, c, d, e, f, ..] = RandomState::new().hash_one(()).to_ne_bytes();
    [a & !1 | 2, b, c, d, e, f]
}

impl Device {
    /// Rejects addresses and combinations of options that cannot work.
    pub(super) fn validate(&self) -> Result<(), String> {
        use Addressing::{Copied, Dhcp, Static};
        use DeviceKind::{Macvtap, NewMacvtap, NewTap, Queues, Tap, Usnetd, Virtio};

        if let Static(subnets) = &self.addressing {
            self.validate_addresses(subnets)?;
        }
        let message = match (&self.kind, self.mac, &self.addressing) {
            (Usnetd { .. }, None, Dhcp) => {
                "DHCP through usnetd would get the host's lease; add mac=random"
            }
            (Usnetd { .. } | NewMacvtap(_), Some(_), Copied) => {
                "two Ethernet addresses would answer for the host's IP address; give an address, or use DHCP"
            }
            (Usnetd { interface, .. }, _, Static(_) | Dhcp) if interface.is_none() => {
                "a static or DHCP address needs an interface name, as in usnetd:eth0"
            }
            (Macvtap(_), Some(_), _) => "mac= cannot be set on an existing macvtap",
            (NewTap(_) | Tap(_), _, Copied) => {
                "a TAP has no parent to copy addresses from; give an address"
            }
            (Virtio(_), _, Copied) => {
                "the host has no addresses on this device; give an address, or address=dhcp"
            }
            (Queues, _, Copied) => "queues have no addresses to copy; give an address",
            (NewTap(kernel), _, Dhcp) if !kernel.is_empty() => {
                "with DHCP the kernel's subnet on a new TAP is unknown"
            }
            _ => return Ok(()),
        };
        Err(message.into())
    }

    fn validate_addresses(&self, subnets: &Subnets) -> Result<(), String> {
        for &(address, len) in &subnets.addresses {
            let max_len = if address.is_ipv4() { 32 } else { 128 };
            if !is_peer(address) || len > max_len {
                return Err(format!("no host can have the address {address}/{len}"));
            }
        }
        let kernel_addresses = match &self.kind {
            DeviceKind::NewTap(addresses) => &addresses[..],
            _ => &[],
        };
        for &other in subnets.gateways.iter().chain(kernel_addresses) {
            let reaches =
                |&(own, _): &(IpAddr, u8)| own.is_ipv4() == other.is_ipv4() && own != other;
            if !is_peer(other) || !subnets.addresses.iter().any(reaches) {
                let reason = "cannot be a neighbour of the addresses that are given";
                return Err(format!("{other} {reason}"));
            }
        }
        Ok(())
    }
}
