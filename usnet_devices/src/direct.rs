//! Devices that one stack uses by itself, without the switch.

use std::any::Any;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};

use netlink_packet_route::link::LinkFlags;
use usnet_packet::Mac;
use usnet_packet::host::Interface;
use usnet_sys::netlink::{Netlink, qdisc};
use usnet_sys::socket::packet;
use usnet_sys::{Context, ethtool, retry_while_busy};

use crate::backend::macvtap::{self, Macvtap};
use crate::backend::netmap::{self, PortKind, Registration};
use crate::backend::tap;
use crate::backend::virtio::{self, Controller, Filter};
use crate::host::netdev::Netdev;
use crate::pci::Slot;
use crate::queue::Queues;

/// An open device.
pub struct Device {
    /// The device's queues.
    pub queues: Queues,
    /// The underlying interface, whose addresses a stack can copy.
    pub parent: Option<Interface>,
    /// The Ethernet address that the stack must use, if the device dictates one.
    pub mac: Option<Mac>,
    /// The longest IP packet.
    pub mtu: usize,
    /// A device that we created is removed when this is dropped or the process ends.
    pub cleanup: Option<Box<dyn Any + Send>>,
}

fn netdev(name: &str) -> io::Result<Netdev> {
    Netdev::by_name(&mut Netlink::route()?, name).context(name)
}

fn of_kind(name: &str, kind: &str) -> io::Result<Netdev> {
    let netdev = netdev(name)?;
    if netdev.kind.as_deref() != Some(kind) {
        let why = format!("{name} is not a {kind} device");
        return Err(io::Error::new(ErrorKind::InvalidInput, why));
    }
    Ok(netdev)
}

/// Makes a NIC accept frames for another Ethernet address, until the result is dropped.
pub fn accept_mac(interface: u32, mac: Mac) -> io::Result<Box<dyn Any + Send>> {
    let socket = packet::open()?;
    packet::add_mac(socket.as_fd(), interface, mac)?;
    Ok(Box::new(socket))
}

/// Returns a PCI device to the kernel when it is dropped.
struct Borrowed(Slot);

impl Drop for Borrowed {
    fn drop(&mut self) {
        if let Err(error) = self.0.give_back() {
            tracing::warn!("{} stays with vfio-pci: {error}", self.0.address);
        }
    }
}

/// Fails if the kernel may be using this device: nothing would restore its addresses and routes.
fn check_unused(slot: &Slot) -> io::Result<()> {
    let is_its = |it: &Netdev| ethtool::bus_address(&it.name).is_ok_and(|it| it == slot.address);
    let why = match Netdev::all(&mut Netlink::route()?)?
        .into_iter()
        .find(is_its)
    {
        Some(Netdev {
            name, is_up: true, ..
        }) => {
            format!(
                "the host uses it as {name}; share it through usnetd, or run `ip link set {name} down`"
            )
        }
        None if slot.has_kernel_driver() => {
            "its interface is in another network namespace; run the program there".into()
        }
        _ => return Ok(()),
    };
    Err(io::Error::other(why))
}

impl Device {
    fn new(queues: Queues, mtu: usize, parent: Option<Interface>) -> Self {
        Self {
            queues,
            parent,
            mac: None,
            mtu,
            cleanup: None,
        }
    }

    /// Wraps queues that the program itself provides.
    pub fn from_queues(queues: Queues) -> io::Result<Self> {
        let Some(mtu) = queues.transmit.first().map(|it| it.capabilities().mtu) else {
            let why = "the device has no transmit queue";
            return Err(io::Error::new(ErrorKind::InvalidInput, why));
        };
        Ok(Self::new(queues, mtu, None))
    }

    /// Opens a netmap port. Its parent is the interface in its name, unless another is given.
    pub fn netmap(name: &str, parent: Option<&str>) -> io::Result<Self> {
        netmap::check_available()?;
        let (base, kind) = netmap::parse_name(name, |name| netdev(name).is_ok())?;
        let nic = netdev(base).ok();
        if let (Some(nic), PortKind::All | PortKind::Queue(_)) = (&nic, kind) {
            if !nic.is_up {
                return Err(io::Error::other(format!("{base} is down")));
            }
            // Refuse to change the qdisc or GRO: nothing would restore them if we were killed.
            let root = qdisc::root(&mut Netlink::route()?, nic.index)?;
            let root_kind = root.split(' ').next().unwrap_or_default();
            if !["", "pfifo", "mq", "netmapemu"].contains(&root_kind) {
                return Err(io::Error::other(format!(
                    "netmap would replace the qdisc {root} of {base}; remove it, or use usnetd"
                )));
            }
            if ethtool::are_on(base, ethtool::MERGING)?.contains(&true) {
                return Err(io::Error::other(format!(
                    "netmap cannot take merged frames; run `ethtool -K {base} gro off lro off rx-gro-hw off`"
                )));
            }
        }
        let parent = parent.map(netdev).transpose()?.or(nic);
        let parent = parent.map(|netdev| netdev.interface()).transpose()?;
        let mtu = parent.as_ref().map_or(1500, |parent| parent.mtu);
        let (port, device) = retry_while_busy(|| Registration::open(base, kind, 0, false))?;
        Ok(Self::new(netmap::open(&port, device, mtu)?, mtu, parent))
    }

    /// Creates a macvtap on `parent`. With `mac` it is in bridge mode. Without, it is in passthru
    /// mode and takes all frames away from the kernel.
    pub fn create_macvtap(parent: &str, mac: Option<Mac>) -> io::Result<Self> {
        let netdev = netdev(parent)?;
        let parent = netdev.interface()?;
        let (macvtap, device) = Macvtap::create(&netdev, mac).context("creating a macvtap")?;
        let (mac, mtu) = (Some(mac.unwrap_or(parent.mac)), parent.mtu);
        Ok(Self {
            mac,
            cleanup: Some(Box::new(macvtap)),
            ..Self::tap(device, mtu, Some(parent))?
        })
    }

    /// Opens a macvtap that exists.
    pub fn open_macvtap(name: &str) -> io::Result<Self> {
        let netdev = of_kind(name, "macvtap")?;
        let interface = |index| Netdev::by_index(&mut Netlink::route()?, index)?.interface();
        let parent = netdev.parent.map(interface).transpose()?;
        let device = Self::tap(macvtap::open(&netdev)?, netdev.mtu, parent)?;
        let mac = netdev.mac;
        Ok(Self { mac, ..device })
    }

    /// Drives the virtio-net device at this PCI address. If the kernel has it, it gets it back afterwards.
    pub fn virtio(address: &str, mac: Option<Mac>, fallback_mac: Mac) -> io::Result<Self> {
        let slot = Slot::find(address)?;
        virtio::check_host(&slot, 1)
            .and_then(|()| check_unused(&slot))
            .context(address)?;
        let borrowed = (!slot.is_taken()).then(|| Borrowed(slot.clone()));
        let (mut controller, queues, descriptors) = (slot
            .take()
            .and_then(|()| Controller::start(slot.open()?, 1)))
        .context(address)?;
        let (mac, mtu) = (
            mac.or(controller.mac()?).unwrap_or(fallback_mac),
            controller.mtu()?.min(queues.max_mtu),
        );
        controller.set_filter(&Filter {
            mac,
            others: Vec::new(),
            is_promiscuous: false,
        })?;
        let device = Self::new(queues.open(descriptors, mtu)?, mtu, None);
        Ok(Self {
            mac: Some(mac),
            cleanup: Some(Box::new((controller, borrowed))),
            ..device
        })
    }

    /// Creates a TAP, and gives the kernel's side of it these addresses and prefix lengths.
    pub fn create_tap(kernel: &[(IpAddr, u8)]) -> io::Result<Self> {
        let (device, name) = usnet_sys::tap::open("ustap%d", 0).context("creating a TAP")?;
        let (netdev, mut netlink) = (netdev(&name)?, Netlink::route()?);
        netdev.bring_up(&mut netlink, LinkFlags::empty())?;
        for &(address, prefix_len) in kernel {
            netdev
                .add_address(&mut netlink, address, prefix_len)
                .context(format_args!("giving the kernel {address}"))?;
        }
        Self::tap(device, netdev.mtu, None)
    }

    /// Attaches to a TAP that exists.
    pub fn open_tap(name: &str) -> io::Result<Self> {
        let netdev = of_kind(name, "tun")?;
        let (device, _) = retry_while_busy(|| usnet_sys::tap::open(name, 0)).context(name)?;
        Self::tap(device, netdev.mtu, None)
    }

    fn tap(device: OwnedFd, mtu: usize, parent: Option<Interface>) -> io::Result<Self> {
        Ok(Self::new(tap::open(device, mtu)?, mtu, parent))
    }
}
