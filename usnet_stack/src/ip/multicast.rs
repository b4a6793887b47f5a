//! The multicast groups that sockets have joined. Where no kernel speaks for us, routers and snooping
//! switches are told by IGMPv2 (RFC 2236) and MLDv1 (RFC 2710), which the later versions accept.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use smoltcp::time::{Duration, Instant};
use usnet_packet::checksum;
use usnet_packet::{ETHERNET_HEADER_LEN, Mac, group_mac, protocol, write_ethernet_header};

use super::Wire;
use super::ways::find;

/// Every host is a member of these, and says nothing of it.
const ALL_HOSTS: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(224, 0, 0, 1)),
    IpAddr::V6(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1)),
];
const ALL_ROUTERS: (Ipv4Addr, Ipv6Addr) = (
    Ipv4Addr::new(224, 0, 0, 2),
    Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 2),
);
/// The least time between two answers for one group.
const ANSWER_INTERVAL: Duration = Duration::from_secs(1);

/// By interface and group.
pub(super) type Groups = BTreeMap<(u32, IpAddr), Membership>;

pub(super) struct Membership {
    sockets: usize,
    /// From when on a query is answered, if we are to report at all.
    answers_at: Option<Instant>,
}

impl Wire {
    pub(in crate::stack) fn is_member(&self, interface: u32, group: IpAddr) -> bool {
        ALL_HOSTS.contains(&group) || self.groups.contains_key(&(interface, group))
    }

    pub(in crate::stack) fn join(&mut self, interface: u32, group: IpAddr, reports: bool) {
        let membership = self.groups.entry((interface, group)).or_insert(Membership {
            sockets: 0,
            answers_at: (reports && self.speaks && !ALL_HOSTS.contains(&group))
                .then_some(Instant::ZERO),
        });
        membership.sockets += 1;
        if membership.answers_at.is_some() {
            self.report(interface, group, true);
        }
    }

    pub(in crate::stack) fn leave(&mut self, interface: u32, group: IpAddr) {
        let key = (interface, group);
        let is_last = self.groups.get_mut(&key).is_some_and(|membership| {
            membership.sockets -= 1;
            membership.sockets == 0
        });
        if is_last
            && self
                .groups
                .remove(&key)
                .is_some_and(|left| left.answers_at.is_some())
        {
            self.report(interface, group, false);
        }
    }

    /// Answers a query that was sent to `asked`.
    pub(in crate::stack) fn answer_query(&mut self, now: Instant, interface: u32, asked: IpAddr) {
        let all = ALL_HOSTS.contains(&asked);
        let due = self
            .groups
            .iter_mut()
            .filter_map(|(&(on, group), membership)| {
                let is_meant = group == asked || (all && group.is_ipv4() == asked.is_ipv4());
                let answers_at = membership.answers_at.as_mut().filter(|at| **at <= now)?;
                (on == interface && is_meant).then(|| {
                    *answers_at = now + ANSWER_INTERVAL;
                    group
                })
            });
        for group in due.collect::<Vec<_>>() {
            self.report(interface, group, true);
        }
    }

    fn report(&mut self, interface: u32, group: IpAddr, is_member: bool) {
        let Some(link) = find(&mut self.links, interface) else {
            return;
        };
        let mac = link.interface.mac;
        let (to, packet) = match group {
            IpAddr::V4(group) => {
                let source = link
                    .addresses(&self.addresses)
                    .find_map(|address| match address {
                        IpAddr::V4(address) => Some(address),
                        IpAddr::V6(_) => None,
                    });
                igmp(source.unwrap_or(Ipv4Addr::UNSPECIFIED), group, is_member)
            }
            IpAddr::V6(group) => mld(link_local(mac), group, is_member),
        };
        let mut frame = self.pool.take(ETHERNET_HEADER_LEN + packet.len());
        write_ethernet_header(&mut frame, mac, group_mac(to), group.is_ipv4());
        frame[ETHERNET_HEADER_LEN..].copy_from_slice(&packet);
        link.send(frame, &mut self.pool);
    }
}

/// A router takes reports from such an address only (RFC 4291 appendix A).
fn link_local([a, b, c, d, e, f]: Mac) -> Ipv6Addr {
    [
        0xfe,
        0x80,
        0,
        0,
        0,
        0,
        0,
        0,
        a ^ 2,
        b,
        c,
        0xff,
        0xfe,
        d,
        e,
        f,
    ]
    .into()
}

fn seal(bytes: &mut [u8], field: usize, pseudo_header: u16) {
    let sum = checksum::add(&[pseudo_header, checksum::sum(bytes)]);
    bytes[field..][..2].copy_from_slice(&(!sum).to_be_bytes());
}

fn igmp(source: Ipv4Addr, group: Ipv4Addr, is_member: bool) -> (IpAddr, Vec<u8>) {
    const ROUTER_ALERT: [u8; 4] = [0x94, 4, 0, 0];
    let (kind, to) = if is_member {
        (0x16, group)
    } else {
        (0x17, ALL_ROUTERS.0)
    };
    let fixed = [
        [0x46, 0xc0, 0, 32],
        [0, 0, 0x40, 0],
        [1, protocol::IGMP, 0, 0],
    ];
    let rest = [
        source.octets(),
        to.octets(),
        ROUTER_ALERT,
        [kind, 0, 0, 0],
        group.octets(),
    ];
    let mut packet = [fixed.as_flattened(), rest.as_flattened()].concat();
    seal(&mut packet[..24], 10, 0);
    seal(&mut packet[24..], 2, 0);
    (to.into(), packet)
}

fn mld(source: Ipv6Addr, group: Ipv6Addr, is_member: bool) -> (IpAddr, Vec<u8>) {
    const ROUTER_ALERT: [u8; 8] = [protocol::ICMPV6, 0, 5, 2, 0, 0, 1, 0];
    let (kind, to) = if is_member {
        (131, group)
    } else {
        (132, ALL_ROUTERS.1)
    };
    let (fixed, message) = ([0x60, 0, 0, 0, 0, 32, 0, 1], [kind, 0, 0, 0, 0, 0, 0, 0]);
    let mut packet = [
        &fixed[..],
        &source.octets(),
        &to.octets(),
        &ROUTER_ALERT,
        &message,
        &group.octets(),
    ]
    .concat();
    let pseudo_header = checksum::pseudo_header(source.into(), to.into(), protocol::ICMPV6, 24);
    seal(&mut packet[48..], 2, pseudo_header);
    (to.into(), packet)
}
