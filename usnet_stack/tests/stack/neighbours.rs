//! Next hops that are slow to answer, never do, or move.

use usnet_packet::{Content, Mac, NeighbourKind, Packet, advertisement, protocol, solicitation};
use usnet_testkit::frames::repair_checksum;

use super::*;

const NEW_MAC: Mac = [2, 0, 0, 0, 0, 9];

/// The addresses that the host has solicited, and to which Ethernet addresses it has sent segments.
fn traffic(host: &mut Host) -> (Vec<IpAddr>, Vec<Mac>) {
    let (mut asked, mut macs) = (Vec::new(), Vec::new());
    for packet in host
        .take_sent()
        .iter()
        .map(|frame| Packet::parse(frame).unwrap())
    {
        match packet.content {
            Content::Neighbour(neighbour) => match neighbour.kind {
                NeighbourKind::Solicitation(target) => asked.push(target),
                kind => panic!("{kind:?}"),
            },
            _ => macs.push(packet.destination_mac),
        }
    }
    (asked, macs)
}

fn announce(host: &mut Host, address: IpAddr, mac: Mac) {
    host.deliver([advertisement(mac, address, None, &mut Pool::default())]);
}

fn other_host(number: u16) -> IpAddr {
    [0x2001, 0xdb8, 0, 0, 0, 0, 1, number].into()
}

#[test]
fn the_first_packet_waits_for_its_neighbour() {
    for addresses in [V4, V6] {
        let mut host = Host::new(addresses, [HOST_MAC, PEER_MAC], Setup::default());
        host.set_tables(None, &[]);
        host.connect(&[1]).unwrap();
        let asked: Vec<_> = host
            .take_sent()
            .iter()
            .map(|frame| Packet::parse(frame).unwrap().content)
            .collect();
        assert!(
            matches!(asked[..], [Content::Neighbour(question)] if question.kind == NeighbourKind::Solicitation(host.peer))
        );

        host.deliver(solicitation(
            PEER_MAC,
            host.peer,
            host.address,
            &mut Pool::default(),
        ));
        let [answer, syn] = <[Frame; 2]>::try_from(host.take_sent()).unwrap();
        let Content::Neighbour(said) = Packet::parse(&answer).unwrap().content else {
            panic!("{answer:?}")
        };
        assert_eq!(
            (said.kind, said.address, said.mac),
            (NeighbourKind::Advertisement, host.address, Some(HOST_MAC))
        );
        assert_eq!(
            (&syn[..6], parse_ip(&syn).destination_port),
            (&PEER_MAC[..], PORT)
        );
    }
}

#[test]
fn a_neighbour_that_never_answers_is_solicited_three_times_and_is_unreachable() {
    for addresses in [V4, V6] {
        let mut host = Script::with(addresses, Setup::default()).host;
        host.set_tables(None, &[]);
        let sockets = [1, 2].map(|port| host.connect(&[port]).unwrap());
        host.advance(Duration::from_millis(2999));
        assert_eq!(host.connected(&sockets[0]), None);
        host.advance(Duration::from_millis(1));
        assert_eq!(traffic(&mut host), (vec![host.peer; 3], vec![]));
        assert_eq!(
            sockets.map(|socket| host.connected(&socket)),
            [Some(Err(ErrorKind::HostUnreachable)); 2]
        );
    }
}

#[test]
fn a_neighbour_is_not_given_up_on_while_the_daemon_is_away() {
    let mut host = Host::new(V4, [HOST_MAC, PEER_MAC], Setup::default());
    host.set_tables(None, &[]);
    host.ip.borrow_mut().detach(INTERFACE);
    let socket = host.connect(&[1]).unwrap();
    host.wait(50);
    assert_eq!(host.connected(&socket), None);
}

#[test]
fn any_number_of_unreachable_neighbours_delay_nobody_else() {
    // Too many neighbours, and too many frames for a few.
    for (neighbours, each) in [(3000, 1), (5, 1100)] {
        let mut host = Script::with(V6, Setup::default()).host;
        host.set_tables(None, &[]);
        for index in 0..neighbours * each {
            host.connect_to(other_host(index / each), &[index + 1])
                .unwrap();
        }
        host.take_sent();
        host.advance(Duration::from_millis(1));
        let peer = host.peer;
        (1..=500).for_each(|port| drop(host.connect(&[port])));
        assert_eq!(traffic(&mut host), (vec![peer], vec![]));
        announce(&mut host, peer, PEER_MAC);
        assert_eq!(traffic(&mut host), (vec![], vec![PEER_MAC; 500]));
    }
}

/// A connection through a gateway that answered two seconds ago.
fn through_gateway() -> (Host, Rc<Socket>, IpAddr) {
    let mut script = Script::with(V6, Setup::default());
    let (socket, mut host, gateway) = (script.open(), script.host, other_host(1));
    host.set_tables(Some(gateway), &[]);
    host.close(host.connect(&[1]).unwrap());
    announce(&mut host, gateway, PEER_MAC);
    assert_eq!(traffic(&mut host), (vec![gateway], vec![PEER_MAC]));
    host.wait(2);
    (host, socket, gateway)
}

#[test]
fn a_gateway_that_announces_a_new_address_is_followed_at_once() {
    let (mut host, socket, gateway) = through_gateway();
    announce(&mut host, gateway, NEW_MAC);
    host.write(&socket, b"hello").unwrap();
    assert_eq!(traffic(&mut host), (vec![], vec![NEW_MAC]));
}

#[test]
fn an_advertisement_without_the_override_flag_only_makes_us_ask_again() {
    const FLAGS: usize = 14 + 40 + 4;
    let (mut host, socket, gateway) = through_gateway();
    let mut proxys = advertisement(NEW_MAC, gateway, None, &mut Pool::default());
    proxys[FLAGS] = 0;
    repair_checksum(&mut proxys, 14 + 40, 2, protocol::ICMPV6);
    host.deliver([proxys]);
    host.write(&socket, b"hello").unwrap();
    assert_eq!(traffic(&mut host), (vec![gateway], vec![PEER_MAC]));
}

#[test]
fn a_gateway_that_moves_silently_is_solicited_at_the_first_timeout() {
    let (mut host, socket, gateway) = through_gateway();
    host.write(&socket, b"hello").unwrap();
    host.advance(Duration::from_millis(500));
    assert_eq!(traffic(&mut host), (vec![gateway], vec![PEER_MAC; 4]));
    announce(&mut host, gateway, NEW_MAC);
    host.advance(Duration::from_millis(400));
    assert_eq!(traffic(&mut host), (vec![], vec![NEW_MAC]));
}

#[test]
fn a_connection_whose_gateway_is_gone_ends_as_unreachable() {
    let (mut host, socket, _) = through_gateway();
    host.write(&socket, b"hello").unwrap();
    host.wait(923);
    assert_eq!(host.read(&socket), None);
    host.wait(1);
    assert_eq!(host.read(&socket), Some(Err(ErrorKind::HostUnreachable)));
}
