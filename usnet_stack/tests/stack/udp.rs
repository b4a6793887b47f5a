//! UDP ports: their bounds, fragments, path MTUs, and what they say to the link.

use std::net::SocketAddr;

use usnet_packet::{Content, Packet, Transport, protocol};
use usnet_testkit::frames::link_control::membership_queries;
use usnet_testkit::frames::reshape::fragments;

use super::*;

struct Udp {
    host: Host,
    port: Arc<Port>,
}

impl Udp {
    fn new(addresses: [&str; 2], setup: Setup) -> Self {
        let host = Host::new(addresses, [HOST_MAC, PEER_MAC], setup);
        let port = host
            .stack
            .bind(&[wildcard(host.address)], PORT, false, Options::default());
        Self { host, port }
    }

    fn for_port(&self, port: u16) -> Sample {
        let [from, to] = [(self.host.peer, 999), (self.host.address, port)].map(SocketAddr::from);
        Sample::udp(&from.to_string(), &to.to_string())
    }

    fn receive(&self) -> Option<Arc<[u8]>> {
        match self
            .port
            .inbox
            .take(false, || Err::<(), _>(ErrorKind::WouldBlock.into()))
        {
            Ok(Arrival::Wire(datagram)) => Some(datagram.payload),
            _ => None,
        }
    }

    fn send(&self, len: usize) -> Result<(), ErrorKind> {
        let tuple = parse_ip(&self.for_port(PORT).frame()).inbound();
        let way = (
            Path {
                interface: INTERFACE,
                tuple,
            },
            Cast::Unicast,
        );
        let sent = self
            .host
            .stack
            .send_datagram(self.host.now, &self.port, way, pattern(0, len));
        sent.map(drop).map_err(|error| error.kind())
    }
}

#[test]
fn fragments_are_joined_in_any_order_and_a_damaged_datagram_is_not_delivered() {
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
fn a_port_that_is_not_read_holds_no_more_than_its_buffer() {
    let mut udp = Udp::new(V4, Setup::default());
    udp.port
        .inbox
        .configure(|options| options.receive_buffer = Some(12_800));
    let empty = udp.for_port(PORT);
    udp.host.deliver((0..1000).map(|_| empty.frame()));
    assert_eq!(std::iter::from_fn(|| udp.receive()).count(), 100);
    udp.host.deliver([empty.frame()]);
    assert!(udp.receive().is_some());
}

#[test]
fn a_narrow_path_is_heeded_for_ten_minutes_and_no_lower_than_every_path_carries() {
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
        for (said, heeded) in [(1300, 1300), (68, least)] {
            udp.host
                .deliver([Sample::too_big(udp.host.peer, &whole, said).frame()]);
            assert!((heeded - 8..=heeded).contains(&(longest(&mut udp).len() - 14)));
        }
        udp.host.wait(600);
        assert_eq!(longest(&mut udp).len(), whole.len());
    }
}

#[test]
fn a_connected_port_hears_of_hard_errors_only() {
    let mut udp = Udp::new(V4, Setup::default());
    let peer = (udp.host.peer, 999).into();
    udp.host
        .stack
        .associate(&udp.port, udp.host.address, Some(peer));
    for (code, expected) in [(1, Ok(())), (3, Err(ErrorKind::ConnectionRefused))] {
        udp.send(10).unwrap();
        let cause = udp.host.take_sent().remove(0);
        let complaint = Sample::icmp_error(udp.host.peer, &cause, [3, code, 0, 0, 0, 0, 0, 0]);
        udp.host.deliver([complaint.frame()]);
        assert_eq!(udp.send(10), expected);
    }
    assert_eq!(udp.send(10), Ok(()));
}

#[test]
fn a_full_queue_blocks_the_sender_until_it_has_room_and_loses_nothing() {
    let mut udp = Udp::new(
        V4,
        Setup {
            capacity: 4,
            ..Setup::default()
        },
    );
    let taken = (0..100).take_while(|_| udp.send(10).is_ok()).count();
    assert_eq!((taken, udp.send(10)), (5, Err(ErrorKind::WouldBlock)));
    let counter = Arc::<Counter>::default();
    let waker = Arc::clone(&counter).into();
    let waiter = Waiter::once(Key::new(), Events::WRITABLE, &waker);
    assert!(udp.port.inbox.watch(waiter, || Events::NONE).is_empty());

    let first = udp.host.take_sent().len();
    udp.host.wait(1);
    assert_eq!(first + udp.host.take_sent().len(), taken);
    assert_eq!(
        (counter.0.load(Ordering::Relaxed), udp.send(10)),
        (1, Ok(()))
    );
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
    assert!(udp.host.take_sent().is_empty());
}

#[test]
fn a_group_is_heard_and_reported_while_a_socket_is_in_it() {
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
        udp.host.stack.join(udp.host.now, INTERFACE, group, true);
        assert_eq!(observe(&mut udp), (true, vec![report, report]));
        // The next query comes too soon for an answer.
        assert_eq!(observe(&mut udp), (true, vec![]));
        udp.host.stack.leave(udp.host.now, INTERFACE, group);
        assert_eq!(observe(&mut udp), (false, vec![leave]));
    }
}
