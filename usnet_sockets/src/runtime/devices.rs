//! Turns a configured device into a link of the stack.

use std::io::{self, ErrorKind};

use usnet_devices::direct;
use usnet_devices::host::Tables;
use usnet_devices::queue::Queues;
use usnet_packet::host::Interface;

use crate::config::{Device, DeviceKind, InterfaceName};
use crate::stack::Addressing;

/// A link with addresses of its own is known by this plus its place in the configuration. One with
/// the host's is known by the kernel's index, which the kernel's routes name.
pub(super) const FIRST_OWN_INDEX: u32 = 2_000_000_000;

/// A link that is ready for the stack.
pub(super) struct Opened {
    pub(super) interface: Interface,
    pub(super) addressing: Addressing,
    pub(super) queues: Queues,
    /// The kernel's index of the interface under it, on which a twin must not serve.
    pub(super) parent: Option<u32>,
    /// What must live as long as the link.
    pub(super) made: Option<Box<dyn std::any::Any + Send>>,
}

impl Device {
    pub(super) fn has_own_addresses(&self) -> bool {
        matches!(self.addressing, Addressing::Static(_) | Addressing::Dhcp)
    }

    /// The interface as the stack knows it, given the one under it.
    pub(super) fn interface(&self, place: usize, under: Interface) -> Interface {
        let index = if self.has_own_addresses() {
            FIRST_OWN_INDEX + place as u32
        } else {
            under.index
        };
        Interface {
            index,
            mac: self.mac.unwrap_or(under.mac),
            ..under
        }
    }
}

fn resolve(name: &InterfaceName) -> io::Result<String> {
    match name {
        InterfaceName::Named(name) => Ok(name.clone()),
        InterfaceName::Default => Ok(nix::net::if_::if_indextoname(
            Tables::open()?.default_interface()?,
        )?
        .to_string_lossy()
        .into()),
    }
}

/// Opens a device that needs no daemon. `None` for one that does. `given` has the program's own.
pub(super) fn open(
    place: usize,
    wanted: &Device,
    given: &mut impl Iterator<Item = Queues>,
) -> io::Result<Option<Opened>> {
    let device = match &wanted.kind {
        DeviceKind::Usnetd { .. } => return Ok(None),
        DeviceKind::Netmap { port, parent } => {
            direct::Device::netmap(&resolve(port)?, parent.as_deref())?
        }
        DeviceKind::NewMacvtap { parent } => {
            direct::Device::create_macvtap(&resolve(parent)?, wanted.mac)?
        }
        DeviceKind::Queues => direct::Device::from_queues(given.next().unwrap_or_default())?,
        DeviceKind::Macvtap(name) => direct::Device::open_macvtap(name)?,
        DeviceKind::Tap(name) => direct::Device::open_tap(name)?,
        DeviceKind::NewTap(kernel) => {
            let own = if let Addressing::Static(subnets) = &wanted.addressing {
                &subnets.addresses[..]
            } else {
                &[]
            };
            let in_our_subnet = |&address: &std::net::IpAddr| {
                own.iter()
                    .find(|(own, _)| own.is_ipv4() == address.is_ipv4())
                    .map(|&(_, len)| (address, len))
            };
            direct::Device::create_tap(
                &kernel.iter().filter_map(in_our_subnet).collect::<Vec<_>>(),
            )?
        }
    };
    let direct::Device {
        queues,
        parent,
        mac,
        mtu,
        cleanup: mut made,
    } = device;
    if parent.is_none() && !wanted.has_own_addresses() {
        return Err(io::Error::new(
            ErrorKind::InvalidInput,
            "the device has no parent to copy addresses from; give an address",
        ));
    }
    if let (DeviceKind::Netmap { .. }, Some(parent), Some(mac)) =
        (&wanted.kind, &parent, wanted.mac)
    {
        made = direct::accept_mac(parent.index, mac)
            .inspect_err(|error| tracing::warn!("{} may filter our address: {error}", parent.name))
            .ok();
    }
    let under = parent.clone().unwrap_or_else(|| Interface {
        name: format!("device {place}"),
        index: 0,
        mac: crate::config::random_mac(),
        mtu,
    });
    let interface = wanted.interface(
        place,
        Interface {
            mac: mac.unwrap_or(under.mac),
            mtu,
            ..under
        },
    );
    Ok(Some(Opened {
        interface,
        addressing: wanted.addressing.clone(),
        queues,
        parent: parent.map(|parent| parent.index),
        made,
    }))
}
