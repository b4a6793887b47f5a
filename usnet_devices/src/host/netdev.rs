//! Looks up and configures network interfaces.

use std::io;
use std::net::IpAddr;

use netlink_packet_core::NLM_F_CREATE;
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use netlink_packet_route::link::{
    AfSpecInet6, AfSpecUnspec, In6AddrGenMode, InfoData, InfoMacVlan, InfoVlan, LinkAttribute,
    LinkFlags, LinkInfo, LinkLayerType, LinkMessage, LinkXdp, MacVlanMode,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use usnet_packet::host::Interface;
use usnet_packet::{Mac, Vlan};
use usnet_sys::netlink::Netlink;

/// A network interface, as rtnetlink reports it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Netdev {
    pub(crate) index: u32,
    pub(crate) name: String,
    pub(crate) alias: String,
    /// `None` unless this is an Ethernet interface.
    pub(crate) mac: Option<Mac>,
    pub(crate) mtu: usize,
    pub(crate) is_up: bool,
    /// Whether the operator has asked for that.
    pub(crate) is_promiscuous: bool,
    /// A TAP has carrier while a process is attached to it.
    pub(crate) has_carrier: bool,
    /// The index of the bridge or bond that it is part of.
    pub(crate) master: Option<u32>,
    /// The kind of a software device, such as `veth`. A NIC with a driver of its own has none.
    pub(crate) kind: Option<String>,
    /// The index of the interface that it is stacked on, if that is in the same namespace.
    pub(crate) parent: Option<u32>,
    /// Whether it is an ipvlan. It then exchanges frames with the others on its parent, such as
    /// containers', and those frames pass none of the parent's hooks.
    pub(crate) has_siblings: bool,
    /// Whether it is a macvlan in bridge mode. Its frames for the others on its parent arrive on that
    /// parent, as if from the wire.
    pub(crate) is_bridging_macvlan: bool,
    /// The VLAN, if this is a VLAN device.
    pub(crate) vlan: Option<Vlan>,
    /// IPv6's MTU and hop limit, which router advertisements can change.
    pub(crate) ipv6: Option<(usize, u8)>,
    /// The id of the XDP program in its driver.
    pub(crate) xdp_program: Option<u32>,
}

fn not_found() -> io::Error {
    let why = "no such interface; `ip link` lists them";
    io::Error::new(io::ErrorKind::NotFound, why)
}

/// A message that names an interface and says nothing else.
pub(crate) fn message(index: u32) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.header.index = index;
    message
}

fn ipv6_settings(families: &[AfSpecUnspec]) -> Option<(usize, u8)> {
    let mut attributes = families.iter().flat_map(|family| match family {
        AfSpecUnspec::Inet6(attributes) => &attributes[..],
        _ => &[],
    });
    attributes.find_map(|attribute| match attribute {
        AfSpecInet6::DevConf(it) => Some((it.mtu6 as usize, it.hoplimit as u8)),
        _ => None,
    })
}

fn vlan(attributes: &[InfoVlan]) -> Vlan {
    let mut vlan = Vlan { protocol: 0, id: 0 };
    for attribute in attributes {
        match *attribute {
            InfoVlan::Id(id) => vlan.id = id,
            InfoVlan::Protocol(protocol) => vlan.protocol = protocol.into(),
            _ => {}
        }
    }
    vlan
}

impl Netdev {
    /// The error is `NotFound` if there is no such interface.
    pub(crate) fn by_name(netlink: &mut Netlink, name: &str) -> io::Result<Self> {
        let index = nix::net::if_::if_nametoindex(name).map_err(|_| not_found())?;
        Self::by_index(netlink, index)
    }

    /// The error is `NotFound` if there is no such interface.
    pub(crate) fn by_index(netlink: &mut Netlink, index: u32) -> io::Result<Self> {
        Self::find(netlink, index)?.ok_or_else(not_found)
    }

    pub(crate) fn find(netlink: &mut Netlink, index: u32) -> io::Result<Option<Self>> {
        match netlink.request(RouteNetlinkMessage::GetLink(message(index)), 0) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
            answers => Ok(answers?.into_iter().find_map(Self::parse)),
        }
    }

    pub(crate) fn all(netlink: &mut Netlink) -> io::Result<Vec<Self>> {
        let answers = netlink.dump(RouteNetlinkMessage::GetLink(LinkMessage::default()))?;
        Ok(answers.into_iter().filter_map(Self::parse).collect())
    }

    /// The VLAN devices on this interface.
    pub(crate) fn vlans(&self, netlink: &mut Netlink) -> io::Result<Vec<Self>> {
        let mut netdevs = Self::all(netlink)?;
        netdevs.retain(|netdev| netdev.vlan.is_some() && netdev.parent == Some(self.index));
        Ok(netdevs)
    }

    /// The devices that get its frames first: the ports of a bridge or bond, the parent of a VLAN
    /// or macvlan, and so on down.
    pub(crate) fn lower(&self, netlink: &mut Netlink) -> io::Result<Vec<Self>> {
        let (mut others, mut found) = (Self::all(netlink)?, vec![self.clone()]);
        for position in 0.. {
            let Some(upper) = found.get(position).cloned() else {
                break;
            };
            let is_stacked = upper.vlan.is_some() || upper.stacked_on().is_some();
            found.extend(others.extract_if(.., |it| {
                it.master == Some(upper.index) || (is_stacked && upper.parent == Some(it.index))
            }));
        }
        Ok(found.split_off(1))
    }

    pub(crate) fn is_vrf(&self) -> bool {
        self.kind.as_deref() == Some("vrf")
    }

    /// For a macvlan or ipvlan: the index of the interface below it, and its own Ethernet address.
    pub(crate) fn stacked_on(&self) -> Option<(u32, Mac)> {
        let shares_link = matches!(self.kind.as_deref(), Some("macvlan" | "ipvlan"));
        self.parent.zip(self.mac).filter(|_| shares_link)
    }

    fn parse(answer: RouteNetlinkMessage) -> Option<Self> {
        let RouteNetlinkMessage::NewLink(message) = answer else {
            return None;
        };
        let ethernet = message.header.link_layer_type == LinkLayerType::Ether;
        let is_namespace = |it: &LinkAttribute| matches!(it, LinkAttribute::LinkNetNsId(_));
        let has_local_parent = !message.attributes.iter().any(is_namespace);
        let mut netdev = Self {
            index: message.header.index,
            is_up: message.header.flags.contains(LinkFlags::Up),
            is_promiscuous: message.header.flags.contains(LinkFlags::Promisc),
            ..Self::default()
        };
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => netdev.name = name,
                LinkAttribute::IfAlias(alias) => netdev.alias = alias,
                LinkAttribute::Address(mac) if ethernet => netdev.mac = mac.try_into().ok(),
                LinkAttribute::Carrier(carrier) => netdev.has_carrier = carrier != 0,
                LinkAttribute::Controller(master) => netdev.master = Some(master),
                LinkAttribute::Mtu(mtu) => netdev.mtu = mtu as usize,
                LinkAttribute::Xdp(details) => {
                    netdev.xdp_program = details.iter().find_map(|detail| match detail {
                        LinkXdp::DrvProgId(id) => Some(*id),
                        _ => None,
                    })
                }
                LinkAttribute::AfSpecUnspec(families) => netdev.ipv6 = ipv6_settings(&families),
                LinkAttribute::Link(parent) if has_local_parent => netdev.parent = Some(parent),
                LinkAttribute::LinkInfo(details) => {
                    for detail in details {
                        match detail {
                            LinkInfo::Kind(kind) => netdev.kind = Some(kind.to_string()),
                            LinkInfo::Data(InfoData::Vlan(data)) => netdev.vlan = Some(vlan(&data)),
                            LinkInfo::Data(InfoData::IpVlan(_)) => netdev.has_siblings = true,
                            LinkInfo::Data(InfoData::MacVlan(data)) => {
                                netdev.is_bridging_macvlan =
                                    data.contains(&InfoMacVlan::Mode(MacVlanMode::Bridge))
                            }
                            _ => {}
                        }
                    }
                }
                _ => {}
            }
        }
        Some(netdev)
    }

    /// Converts to an [`Interface`]. Fails unless this is an Ethernet interface.
    pub(crate) fn interface(&self) -> io::Result<Interface> {
        let not_ethernet = || io::Error::other("it is not an Ethernet interface");
        Ok(Interface {
            name: self.name.clone(),
            index: self.index,
            mac: self.mac.ok_or_else(not_ethernet)?,
            mtu: self.mtu,
        })
    }

    pub(crate) fn set(&self, netlink: &mut Netlink, attribute: LinkAttribute) -> io::Result<()> {
        let mut request = message(self.index);
        request.attributes.push(attribute);
        netlink.execute(RouteNetlinkMessage::SetLink(request), 0)
    }

    /// Sets how it makes IPv6 link-local addresses. Unlike the sysctl, this makes none now.
    pub(crate) fn set_address_generation(
        &self,
        netlink: &mut Netlink,
        mode: In6AddrGenMode,
    ) -> io::Result<()> {
        let mode = vec![AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(mode)])];
        match self.set(netlink, LinkAttribute::AfSpecUnspec(mode)) {
            // Without IPv6 it makes no address anyway.
            Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => Ok(()),
            result => result,
        }
    }

    /// Brings the interface up with further `flags`, without giving it a link-local address.
    pub(crate) fn bring_up(&self, netlink: &mut Netlink, flags: LinkFlags) -> io::Result<()> {
        self.set_address_generation(netlink, In6AddrGenMode::None)?;
        // Set the flags before bringing the link up: a passthru macvtap that gets `Allmulti` while
        // it is up passes it on to its parent, and never takes it back.
        self.set_flags(netlink, flags, flags)?;
        self.set_flags(netlink, flags | LinkFlags::Up, flags | LinkFlags::Up)
    }

    /// Undoes [`Self::bring_up`] with `Noarp`. The kernel deletes the interface's routes.
    pub(crate) fn take_down(&self, netlink: &mut Netlink) -> io::Result<()> {
        let mask = LinkFlags::Up | LinkFlags::Noarp;
        self.set_flags(netlink, LinkFlags::empty(), mask)
    }

    pub(crate) fn set_flags(
        &self,
        netlink: &mut Netlink,
        set: LinkFlags,
        mask: LinkFlags,
    ) -> io::Result<()> {
        let mut request = message(self.index);
        (request.header.flags, request.header.change_mask) = (set, mask);
        netlink.execute(RouteNetlinkMessage::SetLink(request), 0)
    }

    pub(crate) fn add_address(
        &self,
        netlink: &mut Netlink,
        ip: IpAddr,
        bits: u8,
    ) -> io::Result<()> {
        let mut request = AddressMessage::default();
        let header = &mut request.header;
        (header.index, header.prefix_len) = (self.index, bits);
        (header.family, header.flags) = match ip {
            IpAddr::V4(_) => (AddressFamily::Inet, AddressHeaderFlags::empty()),
            IpAddr::V6(_) => (AddressFamily::Inet6, AddressHeaderFlags::Nodad),
        };
        request.attributes.push(AddressAttribute::Local(ip));
        netlink.execute(RouteNetlinkMessage::NewAddress(request), NLM_F_CREATE)
    }
}
