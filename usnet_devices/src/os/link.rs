//! Looking up and configuring network interfaces.

use std::io;

use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::link::{
    AfSpecInet6, AfSpecUnspec, In6AddrGenMode, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType,
    LinkMessage,
};

use super::netlink::Netlink;
use crate::packet::Mac;

/// What the kernel says about an interface.
#[derive(Clone, Debug, Default)]
pub(crate) struct Link {
    pub(crate) index: u32,
    pub(crate) name: String,
    /// `None` unless it is an Ethernet interface.
    pub(crate) mac: Option<Mac>,
    pub(crate) mtu: usize,
    /// The kind of a software device, such as `veth`. A NIC with a driver of its own has none.
    pub(crate) kind: Option<String>,
}

impl Link {
    /// The error is `NotFound` if there is no such interface.
    pub(crate) fn by_name(netlink: &mut Netlink, name: &str) -> io::Result<Self> {
        let missing = || {
            io::Error::new(
                io::ErrorKind::NotFound,
                "no such interface; `ip link` lists them",
            )
        };
        let mut request = LinkMessage::default();
        request.header.index = nix::net::if_::if_nametoindex(name).map_err(|_| missing())?;
        let answer = netlink
            .request(RouteNetlinkMessage::GetLink(request), 0)?
            .pop();
        let Some(RouteNetlinkMessage::NewLink(message)) = answer else {
            return Err(missing());
        };
        let ethernet = message.header.link_layer_type == LinkLayerType::Ether;
        let mut link = Self {
            index: message.header.index,
            ..Self::default()
        };
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::Address(mac) if ethernet => link.mac = mac.try_into().ok(),
                LinkAttribute::Mtu(mtu) => link.mtu = mtu as usize,
                LinkAttribute::LinkInfo(details) => {
                    link.kind = details.iter().find_map(|detail| match detail {
                        LinkInfo::Kind(kind) => Some(kind.to_string()),
                        _ => None,
                    });
                }
                _ => {}
            }
        }
        Ok(link)
    }

    /// Brings the interface up without giving it an address or letting it use ARP, so that the
    /// kernel has nothing of its own to say there.
    pub(crate) fn bring_up_silent(&self, netlink: &mut Netlink) -> io::Result<()> {
        let mut request = LinkMessage::default();
        request.header.index = self.index;
        let mut no_address = request.clone();
        let mode = vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)];
        no_address
            .attributes
            .push(LinkAttribute::AfSpecUnspec(vec![AfSpecUnspec::Inet6(mode)]));
        match netlink.request(RouteNetlinkMessage::SetLink(no_address), 0) {
            // A kernel without IPv6 makes no address anyway.
            Err(error) if error.raw_os_error() != Some(libc::EAFNOSUPPORT) => return Err(error),
            _ => {}
        }
        request.header.flags = LinkFlags::Up | LinkFlags::Noarp;
        request.header.change_mask = request.header.flags;
        netlink
            .request(RouteNetlinkMessage::SetLink(request), 0)
            .map(drop)
    }
}
