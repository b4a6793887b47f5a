//! What has to be read from the kernel's tables as a whole: the host's addresses, the kinds of its
//! policy rules, and its default route.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;

use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage::{GetRoute, GetRule, NewRoute, NewRule};
use netlink_packet_route::address::AddressAttribute;
use netlink_packet_route::route::{RouteAttribute, RouteMessage, RouteType};
use netlink_packet_route::rule::{RuleAttribute, RuleFlags, RuleMessage};
use usnet_packet::host::Addresses;
use usnet_packet::{Cidr, is_peer};
use usnet_sys::netlink::Netlink;

use super::{dump, routes, sysctl};

const FAMILIES: [AddressFamily; 2] = [AddressFamily::Inet, AddressFamily::Inet6];

/// What the host's policy rules (`ip rule`) select by, beyond addresses and interfaces.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PolicyRules {
    /// Whether a rule selects a protocol or a port.
    pub by_transport: bool,
    /// A firewall mark that a rule selects, if there is one.
    pub by_mark: Option<u32>,
}

/// Reads the tables of the network namespace that it was opened in.
#[derive(Debug)]
pub struct Tables(Netlink);

impl Tables {
    /// Opens a netlink socket.
    pub fn open() -> io::Result<Self> {
        Netlink::route_with_filters().map(Self)
    }

    /// The addresses on all interfaces, and those of the `local` routes in the local table.
    pub fn addresses(&mut self) -> io::Result<Addresses> {
        let (mut own, mut broadcast) = (BTreeSet::new(), BTreeSet::new());
        for message in dump::addresses(&mut self.0)? {
            // On a point-to-point link `Address` is the far end, and `Local` ours.
            let mut ours = None;
            for attribute in message.attributes {
                match attribute {
                    AddressAttribute::Local(address) => ours = Some(address),
                    AddressAttribute::Address(address) => ours = ours.or(Some(address)),
                    AddressAttribute::Broadcast(address) => drop(broadcast.insert(address)),
                    _ => {}
                }
            }
            let Some(ours) = ours.filter(|&address| is_peer(address)) else {
                continue;
            };
            own.insert((ours, message.header.index));
            // A subnet of two addresses has no broadcast (RFC 3021).
            if let bits @ ..31 = message.header.prefix_len
                && let IpAddr::V4(last) = Cidr::new(ours, bits).broadcast()
            {
                broadcast.insert(last);
            }
        }
        let (assigned, mut ranges) = (BTreeSet::from_iter(own.iter().map(|it| it.0)), Vec::new());
        self.visit_routes(
            libc::RT_TABLE_LOCAL,
            RouteType::Local,
            |range, _| match range.addr() {
                address if !is_peer(address) => {}
                _ if !range.is_single() => ranges.push(range),
                address => own.extend((!assigned.contains(&address)).then_some((address, 0))),
            },
        )?;
        broadcast.retain(|&address| !assigned.contains(&address.into()));
        Ok(Addresses {
            own: own.into_iter().collect(),
            ranges,
            broadcast: broadcast.into_iter().collect(),
            forwards_ipv6: sysctl("ipv6/conf/all/forwarding").is_some_and(|[on]: [u8; 1]| on != 0),
        })
    }

    /// Visits the routes of one type in one table, or with 0 in all, without holding them in memory.
    fn visit_routes(
        &mut self,
        table: u8,
        kind: RouteType,
        mut visit: impl FnMut(Cidr, &RouteMessage),
    ) -> io::Result<()> {
        for family in FAMILIES {
            let mut request = RouteMessage::default();
            let header = &mut request.header;
            (header.address_family, header.table, header.kind) = (family, table, kind);
            let outcome = self.0.dump_each(GetRoute(request), |entry| {
                if let NewRoute(route) = entry
                    && let Some(range) = routes::destinations(&route)
                {
                    visit(range, &route);
                }
            });
            match outcome {
                // A table exists only once it has had a route.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                outcome => outcome?,
            }
        }
        Ok(())
    }

    /// The index of the interface of the main table's best default route, IPv4's before IPv6's.
    pub fn default_interface(&mut self) -> io::Result<u32> {
        let mut defaults = BTreeSet::new();
        self.visit_routes(libc::RT_TABLE_MAIN, RouteType::Unicast, |range, route| {
            let (mut metric, mut interface) = (0, None);
            for attribute in route.attributes.iter().filter(|_| range.prefix_len() == 0) {
                match attribute {
                    RouteAttribute::Priority(priority) => metric = *priority,
                    RouteAttribute::Oif(index) => interface = Some(*index),
                    RouteAttribute::MultiPath(hops) => {
                        interface = hops.first().map(|hop| hop.interface_index)
                    }
                    _ => {}
                }
            }
            defaults.extend(interface.map(|interface| (range, metric, interface)));
        })?;
        let why = "the main table has no default route; name an interface";
        let best = defaults.first().map(|&(_, _, interface)| interface);
        best.ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, why))
    }

    /// The destinations of one route that adds a header, such as MPLS. It reads every routing table.
    pub fn encapsulating_route(&mut self) -> io::Result<Option<Cidr>> {
        let mut found = None;
        self.visit_routes(libc::RT_TABLE_UNSPEC, RouteType::Unicast, |range, route| {
            found = found.or(routes::encapsulates(route).then_some(range));
        })?;
        Ok(found)
    }

    /// Summarises the rules of both IP versions.
    pub fn policy_rules(&mut self) -> io::Result<PolicyRules> {
        let mut summary = PolicyRules::default();
        let mut visit = |rule: RuleMessage| {
            let is_inverted = rule.header.flags.contains(RuleFlags::Invert);
            for attribute in rule.attributes {
                match attribute {
                    RuleAttribute::IpProtocol(_)
                    | RuleAttribute::SourcePortRange(_)
                    | RuleAttribute::DestinationPortRange(_) => summary.by_transport = true,
                    RuleAttribute::FwMark(mark @ 1..) if !is_inverted => {
                        summary.by_mark = Some(mark)
                    }
                    _ => {}
                }
            }
        };
        let request = GetRule(RuleMessage::default());
        self.0.dump_each(request, |entry| {
            if let NewRule(rule) = entry {
                visit(rule);
            }
        })?;
        Ok(summary)
    }
}
