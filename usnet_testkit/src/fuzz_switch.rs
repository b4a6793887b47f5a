//! A fuzz harness for the parser and the switch: turns any bytes into frames from the wire, the
//! kernel and an endpoint, and checks the switch's guarantees on each.

use std::net::IpAddr;
use std::sync::Arc;

use usnet_control::{Claim, Protocol};
use usnet_packet::host::Addresses;
use usnet_packet::offload::fit;
use usnet_packet::{Capabilities, Content, Frame, Ip, Packet, Pool, Tag, TcpFlags, Tuple};
use usnet_packet::{checksum, is_group, protocol, signal, solicitation};
use usnetd::permits::Origin;
use usnetd::port_map::PortMap;
use usnetd::switch::{
    Arrival, EndpointId, Grant, Link, Rights, Switch, SwitchSettings, Terms, Verdict,
};

use crate::frames::reshape::{fragments, frame_of, sealed, tagged, with_extension, with_options};
use crate::frames::{HOST_MAC, Kind, PEER_MAC, Sample, link_control, parse_ip};
use crate::switch_fixture::WIRE;

/// The host and its peer, in each IP version.
const HOSTS: [[&str; 2]; 2] = [
    ["198.51.100.1", "198.51.100.2"],
    ["2001:db8::1", "2001:db8::2"],
];
/// The port that is opened to the kernel, and the one that the endpoint has claimed.
const OPEN: u16 = 22;
const CLAIMED: u16 = 80;

/// A valid frame. The bits of `choice` select its IP version, its local port and its kind.
fn template(choice: u8, inbound: bool) -> Frame {
    let [host, peer] = HOSTS[usize::from(choice & 1)];
    let packet = |port, kind| {
        let mut sample = Sample::new(peer, host, kind).payload(&[7; 24]);
        sample.from.set_port(999);
        sample.to.set_port(port);
        if !inbound {
            (sample.from, sample.to, sample.macs) = (sample.to, sample.from, (HOST_MAC, PEER_MAC));
        }
        sample
    };
    let port = [OPEN, CLAIMED, 4000, 40_000][usize::from(choice >> 1 & 3)];
    let (tcp, udp) = (
        |flags| packet(port, Kind::Tcp(flags)),
        packet(port, Kind::Udp),
    );
    match choice >> 3 {
        0 => Sample {
            options: vec![2, 4, 5, 180, 1, 3, 3, 7],
            ..tcp(TcpFlags::SYN)
        }
        .frame(),
        1 => tcp(TcpFlags::SYN | TcpFlags::ACK).numbers(0, 1).frame(),
        2 => tcp(TcpFlags::RST).frame(),
        3 | 4 => packet(
            0,
            Kind::Echo {
                request: choice >> 3 == 3,
                identifier: 1,
            },
        )
        .frame(),
        5 => packet(0, Kind::Raw(132)).frame(),
        6 => Sample::too_big(udp.from.ip(), &template(choice & 7, !inbound), 1280).frame(),
        7 if choice & 1 == 0 => with_options(&udp.frame(), &[68, 8, 5, 0, 0, 0, 0, 0, 7, 3, 4]),
        7 => with_extension(&udp.frame(), 60, &[4, 1, 4, 1, 1, 0]),
        8 => tagged(&udp.frame(), 0x8100, 0),
        9 => solicitation(udp.macs.0, udp.from.ip(), udp.to.ip(), &mut Pool::default()).unwrap(),
        10 => {
            link_control::router_advertisement(&[1, 1, 2, 0, 0, 0, 0, 2, 24, 1, 0, 0, 0, 0, 0, 0])
                .frame()
        }
        11 => frame_of(&link_control::membership_queries(1)[usize::from(choice & 1)]),
        12 => [
            link_control::dhcp(!inbound, 1),
            link_control::dhcp_v6(!inbound, 1),
        ][usize::from(choice & 1)]
        .frame(),
        13 => link_control::eapol(5),
        14..20 => udp.frame(),
        20 => {
            let tuple = parse_ip(&template(choice & 7, true)).inbound();
            signal::build(signal::Kind::Handover, &tuple, &[], &mut Pool::default())
        }
        21 => {
            let mut returned = template(choice & 7, true);
            returned[..12].copy_from_slice(&[signal::SWITCH_MAC; 2].concat());
            returned
        }
        22 => {
            let mut routed = template(choice & 7, inbound);
            routed[..12].copy_from_slice(&[signal::SWITCH_MAC, signal::via_device(9)].concat());
            routed
        }
        23 => signal::resolve((9, udp.to.ip()), &mut Pool::default()),
        _ => tcp(TcpFlags::ACK).numbers(1, 1).frame(),
    }
}

/// Repairs lengths and checksums, so that the damage reaches the code behind those checks.
fn repair(frame: Vec<u8>) -> Frame {
    let has_header = match frame.get(12..15) {
        Some(&[8, 0, first @ 0x45..=0x4f]) => frame.len() >= 14 + usize::from(first & 15) * 4,
        Some([0x86, 0xdd, 0x60..=0x6f]) => frame.len() >= 54,
        _ => false,
    };
    let mut frame = if has_header {
        sealed(frame)
    } else {
        frame_of(&frame)
    };
    // Neighbour discovery does not parse while its checksum is wrong, so parse a copy that has
    // another ICMPv6 type.
    let mut copy = frame_of(&frame);
    if let Some(kind @ 133..=136) = copy.get_mut(54) {
        *kind = 1;
    }
    if let Ok(Packet {
        content: Content::Ip(ip),
        ..
    }) = Packet::parse(&copy)
        && let field = ip.checksum_location().map_or(2, |place| place.field.into())
        && let segment = &mut frame[ip.segment()]
        && segment.len() >= field + 2
    {
        segment[field..][..2].fill(0);
        let pseudo_header = if ip.protocol > protocol::IGMP {
            ip.pseudo_header()
        } else {
            0
        };
        let sum = checksum::add(&[pseudo_header, checksum::sum(segment)]);
        segment[field..][..2].copy_from_slice(&(!sum).to_be_bytes());
    }
    frame
}

/// What the kernel has sent, and so may get replies to.
#[derive(Default)]
struct KernelSent {
    tuples: Vec<Tuple>,
    dhcp: bool,
}

impl KernelSent {
    fn covers(&self, tuple: &Tuple) -> bool {
        self.tuples.contains(tuple) || (tuple.protocol, tuple.local_port) == (protocol::UDP, OPEN)
    }

    fn allows(&self, ip: &Ip, frame: &Frame) -> bool {
        let is_wanted = self.covers(&ip.inbound())
            || ip
                .icmp_error(frame)
                .is_some_and(|error| self.covers(&error.tuple))
            || (self.dhcp && ip.dhcp(frame).is_some())
            || ip.is_membership_query(frame);
        is_wanted && ip.validate(frame).is_ok()
    }
}

fn new_switch(own: [IpAddr; 2]) -> Switch {
    let mut switch = Switch::new(SwitchSettings {
        flows: 16,
        ..SwitchSettings::default()
    });
    switch.topology.clear_interface(WIRE);
    switch.topology[WIRE].host_macs = vec![HOST_MAC];
    switch.topology.host.replace(Addresses {
        own: own.map(|address| (address, 0)).into(),
        ..Addresses::default()
    });
    let named = Rights {
        stack_id: Some(1),
        ..Rights::of(1000)
    };
    let endpoint = switch.topology.attach(WIRE, named);
    let mut opened = PortMap::default();
    for address in own {
        let open = Claim::port(Protocol::UDP, address, OPEN);
        opened.insert(open.into(), Grant::new(Link::Kernel, Origin::Usnetctl, 0));
        for protocol in [Protocol::TCP, Protocol::UDP] {
            let shared = address.is_ipv4() == (protocol == Protocol::UDP);
            switch
                .claim(
                    endpoint,
                    Claim::port(protocol, address, CLAIMED),
                    Terms {
                        shared,
                        ..Terms::default()
                    },
                )
                .unwrap();
        }
    }
    switch.set_grants(WIRE, Arc::new(opened.into()), 0);
    switch
}

/// Checks that nothing panics, that the fast and the slow path agree, that the kernel gets only
/// replies and its open port, that the endpoint sends only from its ports, and that no answer goes
/// to a multicast address. Returns how many frames the kernel got.
///
/// Each step of the script is three bytes that choose the sender, the template, fragmentation and
/// a pause, and then up to seven pairs of an offset and a byte to write there.
pub fn run(mut script: &[u8]) -> usize {
    let (own, endpoint) = (HOSTS.map(|[host, _]| host.parse().unwrap()), EndpointId(0));
    let (mut switch, mut slow_only) = (new_switch(own), new_switch(own));
    let (mut kernel_sent, mut now, mut delivered, pool) =
        (KernelSent::default(), 10, 0, &mut Pool::default());
    while let Some((&[action, choice, count], rest)) = script.split_first_chunk() {
        let bytes;
        (bytes, script) = rest.split_at(rest.len().min(usize::from(count % 8) * 2));
        let from =
            [Link::Nic, Link::Nic, Link::Kernel, Link::Endpoint(endpoint)][usize::from(action & 3)];
        let whole = template(choice, from == Link::Nic);
        let is_fragmented =
            action & 4 != 0 && matches!(whole[12..15], [8, 0, 0x45] | [0x86, 0xdd, _]);
        let mut pieces = if is_fragmented {
            fragments(&whole, (count >> 6).into(), 16)
        } else {
            vec![whole]
        };
        let place = usize::from(count >> 3) % pieces.len();
        let mut damaged = pieces.remove(place).to_vec();
        for &[offset, value] in bytes.as_chunks().0 {
            match damaged.get_mut(usize::from(offset)) {
                Some(byte) => *byte = value,
                None => damaged.resize(value.into(), 0),
            }
        }
        pieces.push(if action & 8 == 0 {
            repair(damaged)
        } else {
            frame_of(&damaged)
        });
        now += u32::from(action >> 4).saturating_sub(12).pow(6);
        switch.sweep(now);
        slow_only.sweep(now);

        for mut frame in pieces {
            Tag::take(&mut frame);
            if let Some(plain) = Ip::parse_fast_any(&frame) {
                assert_eq!(Packet::parse(&frame).unwrap().content, Content::Ip(plain));
            }
            let mut copy = pool.copy(&frame, frame.offload);
            let verdict = switch.classify(Arrival::new(WIRE, from, now), &mut frame, pool);
            assert_eq!(
                verdict,
                slow_only.slow_path(Arrival::new(WIRE, from, now), &mut copy, pool)
            );
            let gets = |link| match verdict {
                Verdict::Forward { to, .. } => to == link,
                Verdict::Flood => switch.flooder.targets.contains(&link),
                _ => false,
            };
            let parsed = Packet::parse(&frame);
            let content = parsed.map(|packet| packet.content);
            // The kernel's hook sends a frame with this address on, and its stack never sees it.
            let towards_wire = match frame.starts_with(&signal::SWITCH_MAC) {
                true => Link::Kernel,
                false => Link::Nic,
            };
            match (from, content) {
                (_, _) if matches!(verdict, Verdict::Answer { .. }) => {
                    let Ok(Content::Ip(ip)) = content else {
                        panic!("{content:?} is no answer")
                    };
                    assert!(ip.validate(&frame).is_ok() && !ip.destination.is_multicast());
                    assert!(!is_group(parsed.unwrap().destination_mac));
                }
                (Link::Kernel, Ok(Content::Ip(ip))) => {
                    kernel_sent.tuples.push(ip.outbound());
                    kernel_sent.dhcp |= ip.dhcp(&frame).is_some();
                }
                (Link::Endpoint(_), Ok(Content::Ip(ip))) if gets(towards_wire) => {
                    let is_ephemeral = ip.protocol == protocol::TCP
                        && switch.topology.ephemeral_ports.contains(&ip.source_port);
                    assert!(
                        (ip.source_port == CLAIMED || is_ephemeral) && own.contains(&ip.source),
                        "{ip:?}"
                    );
                }
                (_, Ok(Content::Ip(ip))) if gets(Link::Kernel) => {
                    assert!(kernel_sent.allows(&ip, &frame), "{ip:?}")
                }
                (Link::Kernel, _)
                | (_, Ok(Content::Neighbour(_)))
                | (Link::Nic, Ok(Content::Eapol)) => {}
                _ => assert!(
                    !gets(Link::Kernel) && !gets(Link::Nic),
                    "{content:?} from {from}"
                ),
            }
            delivered += usize::from(gets(Link::Kernel));
            let _ = fit(frame, Capabilities::plain(68), pool, |piece, pool| {
                pool.recycle(piece)
            });
        }
    }
    delivered
}
