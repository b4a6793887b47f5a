//! UDP: receive buffers, fragments, path MTUs, ICMP errors and multicast.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::sync::Arc;

use nix::errno::Errno;
use usnet_packet::{Content, Packet, Transport, protocol, wildcard};
use usnet_stack::Path;
use usnet_stack::udp::Message;
use usnet_testkit::frames::link_control::membership_queries;
use usnet_testkit::frames::reshape::fragments;

use super::*;

struct Udp {
    host: Host,
    socket: UdpQueue,
}

impl Udp {
    fn new(addresses: [&str; 2], setup: Setup) -> Self {
        let mut host = Host::new(addresses, [HOST_MAC, PEER_MAC], setup);
        let socket = host.bind_udp(wildcard(host.address));
        Self { host, socket }
    }

    fn for_port(&self, port: u16) -> Sample {
        let [from, to] = [(self.host.peer, 999), (self.host.address, port)].map(SocketAddr::from);
        Sample::udp(&from.to_string(), &to.to_string())
    }

    fn receive(&self) -> Option<Arc<[u8]>> {
        Some(self.socket.borrow_mut().pop()?.payload)
    }

    fn path(&self) -> Path {
        Path {
            interface: INTERFACE,
            tuple: parse_ip(&self.for_port(PORT).frame()).inbound(),
        }
    }

    fn send(&self, len: usize) -> Result<(), ErrorKind> {
        let sent = self
            .host
            .send_datagram(&self.socket, self.path(), pattern(0, len));
        sent.map_err(|errno| std::io::Error::from(errno).kind())
    }
}

#[test]
fn fragments_are_reassembled_in_any_order_and_a_damaged_datagram_is_not_delivered() {
    for addresses in [V4, V6] {
        let mut udp = Udp::new(addresses, Setup::default());
        let whole = udp.for_port(PORT).payload(pattern(0, 65_507)).frame();
        udp.host
            .deliver(fragments(&whole, 1, 1400).into_iter().rev());
        assert_eq!(udp.receive().as_deref(), Some(pattern(0, 65_507)));

        let mut pieces = fragments(&whole, 2, 1400);
        pieces[3][100] ^= 1;
        udp.host.deliver(pieces);
        assert_eq!(udp.receive(), None);
    }
}

#[test]
fn a_socket_that_is_not_read_holds_no_more_than_its_buffer() {
    let mut udp = Udp::new(V4, Setup::default());
    udp.socket.borrow_mut().options.receive_buffer = Some(12_800);
    let empty = udp.for_port(PORT);
    udp.host.deliver((0..1000).map(|_| empty.frame()));
    assert_eq!(std::iter::from_fn(|| udp.receive()).count(), 100);
    udp.host.deliver([empty.frame()]);
    assert!(udp.receive().is_some());
}

#[test]
fn a_path_mtu_is_used_for_ten_minutes_and_never_below_the_minimum() {
    for (addresses, least) in [(V4, 552), (V6, 1280)] {
        let mut udp = Udp::new(addresses, Setup::default());
        let longest = |udp: &mut Udp| {
            udp.send(1400).unwrap();
            udp.host
                .take_sent()
                .into_iter()
                .max_by_key(|frame| frame.len())
                .unwrap()
        };
        let whole = longest(&mut udp);
        for (reported, used) in [(1300, 1300), (68, least)] {
            udp.host
                .deliver([Sample::too_big(udp.host.peer, &whole, reported).frame()]);
            assert!((used - 8..=used).contains(&(longest(&mut udp).len() - 14)));
        }
        udp.host.wait(600);
        assert_eq!(longest(&mut udp).len(), whole.len());
    }
}

#[test]
fn segments_that_must_not_be_fragmented_are_limited_by_the_link_and_not_by_icmp() {
    let mut udp = Udp::new(V4, Setup::default());
    udp.socket.borrow_mut().options.ip.traffic_class[0] = 0xb9;
    udp.send(1400).unwrap();
    let cause = udp.host.take_sent().remove(0);
    udp.host
        .deliver([Sample::too_big(udp.host.peer, &cause, 600).frame()]);
    let mut send = |len, size| {
        let message = Message {
            payload: pattern(0, len),
            segment_size: NonZeroUsize::new(size),
            ecn: Some(2),
            dont_fragment: true,
        };
        let outcome = udp.host.send_message(&udp.socket, udp.path(), &message);
        // The payload's length, the traffic class, and the flags, of which 0x40 is DF.
        let frames = udp.host.take_sent();
        (
            outcome,
            Vec::from_iter(frames.iter().map(|it| (it.len() - 42, it[15], it[20]))),
        )
    };
    let sent = [1472, 1472, 56].map(|len| (len, 0xba, 0x40));
    assert_eq!(send(3000, 1472), (Ok(()), sent.into()));
    assert_eq!(send(3000, 1473), (Err(Errno::EMSGSIZE), vec![]));
    assert_eq!(send(650, 10), (Err(Errno::EINVAL), vec![]));
    assert_eq!(send(0, 10), (Ok(()), vec![(0, 0xba, 0x40)]));
}

#[test]
fn a_connected_socket_gets_hard_errors_only() {
    let mut udp = Udp::new(V4, Setup::default());
    let peer = (udp.host.peer, 999).into();
    let local = (udp.host.address, PORT).into();
    udp.host.udp.connect(&udp.socket, local, Some(peer));
    for (code, expected) in [(1, Ok(())), (3, Err(ErrorKind::ConnectionRefused))] {
        udp.send(10).unwrap();
        let cause = udp.host.take_sent().remove(0);
        let error = Sample::icmp_error(udp.host.peer, &cause, [3, code, 0, 0, 0, 0, 0, 0]);
        udp.host.deliver([error.frame()]);
        assert_eq!(udp.send(10), expected);
    }
    assert_eq!(udp.send(10), Ok(()));
}

#[test]
fn a_closed_port_is_reported_a_hundred_times_a_second_and_never_to_a_broadcast() {
    let mut udp = Udp::new(V4, Setup::default());
    let closed = udp.for_port(PORT + 1);
    for _ in 0..2 {
        udp.host.deliver((0..300).map(|_| closed.frame()));
        let answers = udp.host.take_sent();
        assert_eq!(
            (answers.len(), parse_ip(&answers[0]).transport),
            (100, Transport::Icmp)
        );
        udp.host.wait(1);
    }
    udp.host
        .deliver([Sample::udp("198.51.100.2:9", "255.255.255.255:81")
            .broadcast()
            .frame()]);
    assert_eq!(udp.host.counter("UdpNoPorts"), 600);
    assert!(udp.host.take_sent().is_empty());
}

#[test]
fn a_group_is_received_and_reported_while_a_socket_is_in_it() {
    let cases = [
        (V4, "233.252.0.1", protocol::IGMP, [0x16, 0x17]),
        (V6, "ff05::db8:0:1", protocol::ICMPV6, [131, 132]),
    ];
    for (version, (addresses, group, protocol, [report, leave])) in cases.into_iter().enumerate() {
        let (mut udp, group) = (
            Udp::new(addresses, Setup::default()),
            group.parse().unwrap(),
        );
        let to_group = Sample {
            to: SocketAddr::new(group, PORT),
            ..udp.for_port(PORT).broadcast()
        };
        let observe = |udp: &mut Udp| {
            let query = membership_queries(1).into_iter().nth(version);
            udp.host
                .deliver(query.into_iter().chain([to_group.frame()]));
            let kind = |frame: &Frame| {
                let Ok(Packet {
                    content: Content::Ip(ip),
                    ..
                }) = Packet::parse(frame)
                else {
                    panic!("{frame:?}");
                };
                assert!(ip.protocol == protocol && ip.has_valid_checksum(frame));
                frame[ip.segment()][0]
            };
            (
                udp.receive().is_some(),
                udp.host.take_sent().iter().map(kind).collect::<Vec<_>>(),
            )
        };
        assert_eq!(observe(&mut udp), (false, vec![]));
        udp.host.ip.get_mut().join(INTERFACE, group, true);
        assert_eq!(observe(&mut udp), (true, vec![report, report]));
        // The next query comes too soon for an answer.
        assert_eq!(observe(&mut udp), (true, vec![]));
        udp.host.ip.get_mut().leave(INTERFACE, group);
        assert_eq!(observe(&mut udp), (false, vec![leave]));
    }
}
