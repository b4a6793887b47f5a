//! Opens a configured device as an interface of the stack.

use std::any::Any;
use std::io::{self, ErrorKind};
use std::net::IpAddr;

use nix::net::if_::if_indextoname;
use usnet_devices::direct;
use usnet_devices::host::Tables;
use usnet_devices::queue::Queues;
use usnet_packet::host::Interface;
use usnet_stack::ip::Addressing;

use crate::config::{Device, DeviceKind, InterfaceName, random_mac};

/// The index of an interface with its own addresses is this plus its position in the configuration.
/// An interface with the host's addresses has the kernel's index, since the kernel's routes refer
/// to that.
pub(super) const FIRST_OWN_INDEX: u32 = 2_000_000_000;

pub(super) struct OpenInterface {
    pub(super) interface: Interface,
    pub(super) addressing: Addressing,
    pub(super) queues: Queues,
    /// How the switch spreads flows over them.
    pub(super) rss: Option<usnet_packet::Rss>,
    /// Whether they lead to a switch that knows our ports and connections.
    pub(super) takes_signals: bool,
    /// The kernel's index of the interface below, if we must filter it out of our shadow sockets
    /// ourselves.
    pub(super) unfiltered_parent: Option<u32>,
    /// Undoes the device's setup when it is dropped.
    pub(super) guard: Option<Box<dyn Any + Send>>,
}

fn has_own_addresses(device: &Device) -> bool {
    matches!(device.addressing, Addressing::Static(_) | Addressing::Dhcp)
}

/// The interface as the stack sees it, for the device at `position` on top of `parent`.
pub(super) fn stack_interface(device: &Device, position: usize, parent: Interface) -> Interface {
    Interface {
        index: match has_own_addresses(device) {
            true => FIRST_OWN_INDEX + position as u32,
            false => parent.index,
        },
        mac: device.mac.unwrap_or(parent.mac),
        ..parent
    }
}

fn resolve(name: &InterfaceName) -> io::Result<String> {
    match name {
        InterfaceName::Named(name) => Ok(name.clone()),
        InterfaceName::Default => {
            let name = if_indextoname(Tables::open()?.default_interface()?)?;
            Ok(name.to_string_lossy().into())
        }
    }
}

/// Gives each of the kernel's addresses on a new TAP the prefix length of our own address.
fn with_our_prefixes(kernel: &[IpAddr], ours: &Addressing) -> Vec<(IpAddr, u8)> {
    let Addressing::Static(ours) = ours else {
        return Vec::new();
    };
    let with_prefix = |&address: &IpAddr| {
        let same_version = |(own, _): &&(IpAddr, u8)| own.is_ipv4() == address.is_ipv4();
        Some((address, ours.addresses.iter().find(same_version)?.1))
    };
    kernel.iter().filter_map(with_prefix).collect()
}

/// Returns `None` for a `usnetd` device. `queues` are those from `StackBuilder::queues`.
pub(super) fn open(
    position: usize,
    device: &Device,
    queues: &mut impl Iterator<Item = Queues>,
) -> io::Result<Option<OpenInterface>> {
    let mut opened = match &device.kind {
        DeviceKind::Usnetd { .. } => return Ok(None),
        DeviceKind::Netmap(port, parent) => {
            direct::Device::netmap(&resolve(port)?, parent.as_deref())?
        }
        DeviceKind::NewMacvtap(parent) => {
            direct::Device::create_macvtap(&resolve(parent)?, device.mac)?
        }
        DeviceKind::Queues => direct::Device::from_queues(queues.next().unwrap_or_default())?,
        DeviceKind::Macvtap(name) => direct::Device::open_macvtap(name)?,
        DeviceKind::Virtio(address) => direct::Device::virtio(address, device.mac, random_mac())?,
        DeviceKind::Tap(name) => direct::Device::open_tap(name)?,
        DeviceKind::NewTap(kernel) => {
            direct::Device::create_tap(&with_our_prefixes(kernel, &device.addressing))?
        }
    };
    if opened.parent.is_none() && !has_own_addresses(device) {
        let message = "the device has no parent to copy addresses from; give an address";
        return Err(io::Error::new(ErrorKind::InvalidInput, message));
    }
    if let (DeviceKind::Netmap(..), Some(parent), Some(mac)) =
        (&device.kind, &opened.parent, device.mac)
    {
        opened.cleanup = direct::accept_mac(parent.index, mac)
            .inspect_err(|error| tracing::warn!("{} may filter our address: {error}", parent.name))
            .ok();
    }
    let unfiltered_parent = opened.parent.as_ref().map(|parent| parent.index);
    let mut parent = opened.parent.unwrap_or_else(|| Interface {
        name: format!("device {position}"),
        mac: random_mac(),
        ..Interface::default()
    });
    (parent.mac, parent.mtu) = (opened.mac.unwrap_or(parent.mac), opened.mtu);
    Ok(Some(OpenInterface {
        interface: stack_interface(device, position, parent),
        addressing: device.addressing.clone(),
        queues: opened.queues,
        rss: None,
        takes_signals: false,
        unfiltered_parent,
        guard: opened.cleanup,
    }))
}
