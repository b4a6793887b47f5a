//! Multicast group memberships. On an interface without a kernel to do it, they are reported to
//! routers and snooping switches by IGMPv2 (RFC 2236) and MLDv1 (RFC 2710), which later versions
//! accept.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use smoltcp::time::{Duration, Instant};
use usnet_packet::{
    ETHERNET_HEADER_LEN, Frame, Mac, Pool, checksum, group_mac, protocol, write_ethernet_header,
};

/// Every host is a member of these groups, and does not report them.
const ALL_HOSTS: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(224, 0, 0, 1)),
    IpAddr::V6(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1)),
];
const ALL_ROUTERS_V4: Ipv4Addr = Ipv4Addr::new(224, 0, 0, 2);
const ALL_ROUTERS_V6: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 2);
/// The least time between two answers to queries for one group.
const ANSWER_INTERVAL: Duration = Duration::from_secs(1);

struct Membership {
    sockets: usize,
    /// When a query may next be answered. `None` if we do not report this group.
    next_answer: Option<Instant>,
}

/// By interface and group.
#[derive(Default)]
pub(super) struct Memberships(BTreeMap<(u32, IpAddr), Membership>);

impl Memberships {
    pub(super) fn contains(&self, interface: u32, group: IpAddr) -> bool {
        ALL_HOSTS.contains(&group) || self.0.contains_key(&(interface, group))
    }

    /// Returns whether a report must be sent.
    pub(super) fn join(&mut self, interface: u32, group: IpAddr, reports: bool) -> bool {
        let membership = self.0.entry((interface, group)).or_insert(Membership {
            sockets: 0,
            next_answer: (reports && !ALL_HOSTS.contains(&group)).then_some(Instant::ZERO),
        });
        membership.sockets += 1;
        membership.next_answer.is_some()
    }

    /// Returns whether a leave message must be sent.
    pub(super) fn leave(&mut self, interface: u32, group: IpAddr) -> bool {
        let key = (interface, group);
        let is_last = self.0.get_mut(&key).is_some_and(|membership| {
            membership.sockets -= 1;
            membership.sockets == 0
        });
        is_last && (self.0.remove(&key)).is_some_and(|left| left.next_answer.is_some())
    }

    /// The groups to report in answer to a query that was sent to `queried`.
    pub(super) fn answer(&mut self, now: Instant, interface: u32, queried: IpAddr) -> Vec<IpAddr> {
        let is_general = ALL_HOSTS.contains(&queried);
        let due = self.0.iter_mut().filter_map(|(&(on, group), membership)| {
            let is_queried =
                group == queried || (is_general && group.is_ipv4() == queried.is_ipv4());
            let next_answer = membership.next_answer.as_mut().filter(|at| **at <= now)?;
            (on == interface && is_queried).then(|| {
                *next_answer = now + ANSWER_INTERVAL;
                group
            })
        });
        due.collect()
    }
}

/// A report for `group` if `is_member`, and otherwise a leave message. `addresses` are the
/// interface's.
pub(super) fn report(
    mac: Mac,
    mut addresses: impl Iterator<Item = IpAddr>,
    group: IpAddr,
    is_member: bool,
    pool: &mut Pool,
) -> Frame {
    let (to, packet) = match (group, addresses.find(IpAddr::is_ipv4)) {
        (IpAddr::V4(group), Some(IpAddr::V4(source))) => igmp(source, group, is_member),
        (IpAddr::V4(group), _) => igmp(Ipv4Addr::UNSPECIFIED, group, is_member),
        (IpAddr::V6(group), _) => mld(link_local(mac), group, is_member),
    };
    let mut frame = pool.take(ETHERNET_HEADER_LEN + packet.len());
    write_ethernet_header(&mut frame, mac, group_mac(to), group.is_ipv4());
    frame[ETHERNET_HEADER_LEN..].copy_from_slice(&packet);
    frame
}

/// Routers accept MLD only from a link-local address. This is the EUI-64 one (RFC 4291 appendix A).
fn link_local([a, b, c, d, e, f]: Mac) -> Ipv6Addr {
    let identifier = u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f]);
    (0xfe80 << 112 | u128::from(identifier)).into()
}

fn fill_checksum(bytes: &mut [u8], field: usize, pseudo_header: u16) {
    let sum = checksum::add(&[pseudo_header, checksum::sum(bytes)]);
    bytes[field..][..2].copy_from_slice(&(!sum).to_be_bytes());
}

fn igmp(source: Ipv4Addr, group: Ipv4Addr, is_member: bool) -> (IpAddr, Vec<u8>) {
    const ROUTER_ALERT: [u8; 4] = [0x94, 4, 0, 0];
    let (kind, to) = match is_member {
        true => (0x16, group),
        false => (0x17, ALL_ROUTERS_V4),
    };
    let mut packet = vec![0x46, 0xc0, 0, 32, 0, 0, 0x40, 0, 1, protocol::IGMP, 0, 0];
    packet.extend([source.octets(), to.octets(), ROUTER_ALERT].as_flattened());
    packet.extend([[kind, 0, 0, 0], group.octets()].as_flattened());
    fill_checksum(&mut packet[..24], 10, 0);
    fill_checksum(&mut packet[24..], 2, 0);
    (to.into(), packet)
}

fn mld(source: Ipv6Addr, group: Ipv6Addr, is_member: bool) -> (IpAddr, Vec<u8>) {
    const ROUTER_ALERT: [u8; 8] = [protocol::ICMPV6, 0, 5, 2, 0, 0, 1, 0];
    let (kind, to) = match is_member {
        true => (131, group),
        false => (132, ALL_ROUTERS_V6),
    };
    let mut packet = vec![0x60, 0, 0, 0, 0, 32, 0, 1];
    packet.extend([source.octets(), to.octets()].as_flattened());
    packet.extend([ROUTER_ALERT, [kind, 0, 0, 0, 0, 0, 0, 0]].as_flattened());
    packet.extend(group.octets());
    let pseudo_header = checksum::pseudo_header(source.into(), to.into(), protocol::ICMPV6, 24);
    fill_checksum(&mut packet[48..], 2, pseudo_header);
    (to.into(), packet)
}
