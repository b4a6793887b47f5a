//! The parts of a host's configuration that usnet cannot carry, each with its remedy.

use std::io;

use usnet_packet::Cidr;
use usnet_sys::netlink::Netlink;

use super::Tables;
use super::netdev::Netdev;

/// Why taking `nic` over would serve nothing, if that is so.
pub(crate) fn refusal(netlink: &mut Netlink, nic: &Netdev) -> io::Result<Option<String>> {
    let master = nic.master.map(|index| Netdev::by_index(netlink, index));
    let master = master.transpose()?.filter(|it| !it.is_vrf());
    Ok(
        master.map(|Netdev { name, kind, .. }| match kind.as_deref() {
            Some("openvswitch") => {
                "it is a port of Open vSwitch; name the bridge's internal port instead".into()
            }
            _ => format!(
                "it is part of {name}, which has its traffic; use --interface {name} instead"
            ),
        }),
    )
}

/// What services cannot do on the interface called `name`.
pub fn of_interface(name: &str) -> io::Result<Vec<String>> {
    let netlink = &mut Netlink::route()?;
    let nic = Netdev::by_name(netlink, name)?;
    let master = nic.master.map(|index| Netdev::by_index(netlink, index));
    let vrf = master.transpose()?.filter(Netdev::is_vrf).map(|it| {
        format!(
            "it is in the VRF {}, whose routes services do not use; run those that need it with \
             USNET_SOCKETS=host, and open their ports with --allow-kernel",
            it.name
        )
    });
    let mut devices = Netdev::all(netlink)?.into_iter();
    let macvlan = devices.find(|it| it.is_bridging_macvlan && it.parent == Some(nic.index));
    let macvlan = macvlan.map(|Netdev { name, .. }| {
        format!(
            "the host cannot reach containers on other macvlans through {name}, because the kernel \
             passes those frames off as the wire's; if it must, give them ipvlans or a bridge"
        )
    });
    Ok([refusal(netlink, &nic)?, vrf, macvlan]
        .into_iter()
        .flatten()
        .collect())
}

/// The policy rules that services cannot follow.
pub fn of_rules() -> io::Result<Option<String>> {
    Ok(Tables::open()?.policy_rules()?.by_mark.map(|mark| {
        format!(
            "a routing rule selects the mark {mark:#x}, but services' packets are routed without a \
             mark; if it is meant for them, select them by address, port or user instead"
        )
    }))
}

/// The routes that services cannot follow. It reads every routing table.
pub fn of_routes() -> io::Result<Option<String>> {
    Ok((Tables::open()?.encapsulating_route()?).map(of_encapsulating_route))
}

/// Explains a route that adds a header.
pub fn of_encapsulating_route(destinations: Cidr) -> String {
    format!(
        "the route to {destinations} adds a header, such as MPLS, so services cannot answer peers \
         there; run those that must with USNET_SOCKETS=host, and open their ports with --allow-kernel"
    )
}
