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
    Netmap {
        port: InterfaceName,
        parent: Option<String>,
    },
    NewMacvtap {
        parent: InterfaceName,
    },
    /// An existing macvtap.
    Macvtap(String),
    /// A TAP to create, with the addresses for the kernel's side.
    NewTap(Vec<IpAddr>),
    /// An existing TAP.
    Tap(String),
    /// Queues from `StackBuilder::queues`.
    Queues,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum InterfaceName {
    /// The interface of the default route.
    Default,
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
        if let Addressing::Static(subnets) = &self.addressing {
            self.validate_addresses(subnets)?;
        }
        let message = match (&self.kind, self.mac, &self.addressing) {
            (DeviceKind::Usnetd { .. }, None, Addressing::Dhcp) => {
                "DHCP through usnetd would get the host's lease; add mac=random"
            }
            (
                DeviceKind::Usnetd { .. } | DeviceKind::NewMacvtap { .. },
                Some(_),
                Addressing::Copied,
            ) => {
                "two Ethernet addresses would answer for the host's IP address; give an address, or use DHCP"
            }
            (
                DeviceKind::Usnetd {
                    interface: None, ..
                },
                _,
                Addressing::Static(_) | Addressing::Dhcp,
            ) => "an address of one's own needs an interface's name",
            (DeviceKind::Macvtap(_), Some(_), _) => {
                "a macvtap that exists has its own Ethernet address"
            }
            (DeviceKind::NewTap(_) | DeviceKind::Tap(_), _, Addressing::Copied) => {
                "a TAP has no parent to copy addresses from; give an address"
            }
            (DeviceKind::Queues, _, Addressing::Copied) => {
                "queues have no addresses to copy; give an address"
            }
            (DeviceKind::NewTap(kernel), _, Addressing::Dhcp) if !kernel.is_empty() => {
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
            let can_reach =
                |&(own, _): &(IpAddr, u8)| own.is_ipv4() == other.is_ipv4() && own != other;
            if !is_peer(other) || !subnets.addresses.iter().any(can_reach) {
                return Err(format!(
                    "{other} cannot be a neighbour of the addresses that are given"
                ));
            }
        }
        Ok(())
    }
}
