//! The kernel's routes and neighbours, whose answers come late, change, or lead elsewhere.

use usnet_devices::queue::loopback;
use usnet_packet::host::{Interface, NeighbourState, RouteKind};
use usnet_packet::signal::{self, SWITCH_MAC};
use usnet_packet::{Batch, Cidr, Mac, advertisement};
use usnet_stack::ip::Addressing;

use super::*;

const OTHER_MAC: Mac = [2, 0, 0, 0, 0, 9];

/// Changes the kernel's route, and tells the stack.
fn reroute(host: &Host, change: impl FnOnce(&mut usnet_packet::host::Route)) {
    change(&mut host.kernel.borrow_mut().route);
    host.ip.borrow_mut().routes.clear();
}

/// An established connection on an interface that the kernel is on too, with its neighbour unknown.
fn shared() -> (Script, Rc<Socket>) {
    let (mut script, socket) = Script::established();
    let (transmit, sent) = loopback(Capabilities::plain(1500), 64).unwrap();
    let (host, queue) = (&mut script.host, Queue(transmit, true));
    (host.ip.borrow_mut()).attach(host.now, interface(HOST_MAC), Addressing::Shared, queue);
    host.ip.borrow_mut().forget_neighbours();
    host.sent = sent;
    (script, socket)
}

#[test]
fn a_handshake_waits_for_its_route_and_takes_its_mtu_and_hop_limit() {
    let mut script = Script::default();
    reroute(&script.host, |it| (it.mtu, it.hop_limit) = (1040, 33));
    script.host.kernel.borrow_mut().is_stalled = true;
    assert!(script.syn().is_empty());
    script.host.kernel.borrow_mut().is_stalled = false;
    let [syn_ack] = <[_; 1]>::try_from(script.after(0)).unwrap();
    assert_eq!(syn_ack.header.max_seg_size, Some(1000));
    assert_eq!(parse_ip(&syn_ack.frame).hop_limit(&syn_ack.frame), 33);

    script.acknowledge_syn(&syn_ack);
    script.send(ACK, b"");
    let socket = script.host.accept().unwrap();
    script.host.write(&socket, &[0; 2000]).unwrap();
    assert!(script.after(0).iter().map(|it| it.len).eq([1000, 1000]));
}

#[test]
fn data_waits_for_a_route_that_has_changed_and_none_is_lost() {
    let (mut script, socket) = Script::established();
    script.host.kernel.borrow_mut().is_stalled = true;
    reroute(&script.host, |_| ());
    script.host.write(&socket, b"hello").unwrap();
    assert_eq!(script.sends_within(100), []);
    script.host.kernel.borrow_mut().is_stalled = false;
    assert_eq!(script.sends_within(1), [(0, 5)]);
}

#[test]
fn only_a_change_for_its_destination_or_its_age_makes_a_route_be_asked_for_again() {
    let (mut script, socket) = Script::established();
    let lookups_after = |script: &mut Script, range: &str, seconds| {
        let range: Cidr = range.parse().unwrap();
        script
            .host
            .ip
            .borrow_mut()
            .routes
            .forget_destinations(range);
        script.host.wait(seconds);
        script.host.write(&socket, b"x").unwrap();
        assert_eq!(script.after(1).len(), 1);
        script.acknowledge(1);
        script.send(ACK, b"");
        script.host.kernel.borrow().lookups
    };
    assert_eq!(lookups_after(&mut script, "198.51.100.128/25", 0), 1);
    assert_eq!(lookups_after(&mut script, "::/0", 0), 1);
    assert_eq!(lookups_after(&mut script, "198.51.100.0/25", 0), 2);
    assert_eq!(lookups_after(&mut script, "203.0.113.0/24", 11), 3);
}

#[test]
fn after_a_change_of_the_links_the_old_route_is_used_until_the_new_one_is_known() {
    let (mut script, socket) = Script::established();
    script.host.kernel.borrow_mut().is_stalled = true;
    script.host.kernel.borrow_mut().route.hop_limit = 33;
    script.host.ip.borrow_mut().routes.expire_all(false);
    script.host.configure(&socket, |it| it.nodelay = true);
    let mut next_hop_limit = |is_stalled| {
        script.host.kernel.borrow_mut().is_stalled = is_stalled;
        script.host.flush();
        script.host.write(&socket, b"x").unwrap();
        let frame = &script.after(1)[0].frame;
        parse_ip(frame).hop_limit(frame)
    };
    assert_eq!([next_hop_limit(true), next_hop_limit(false)], [64, 33]);
}

#[test]
fn a_syn_flood_is_answered_through_the_last_gateway_without_more_lookups() {
    let mut script = Script::with(V6, Setup::default());
    let gateway = script.host.peer;
    (script.host).set_tables(Some(gateway), &[(gateway, PEER_MAC)]);
    script.open();
    script.host.kernel.borrow_mut().is_stalled = true;
    let syn = |number| {
        let from = format!("[2001:db8:1::{number:x}]:999");
        Sample::tcp(&from, "[2001:db8::1]:80", SYN).frame()
    };
    script.host.deliver((1..=1000).map(syn));
    assert_eq!(script.take_sent().len(), 1000 - 256);
    script.host.kernel.borrow_mut().is_stalled = false;
    assert_eq!(script.after(0).len(), 256);
    assert_eq!(script.host.kernel.borrow().lookups, 2 + 256);
}

#[test]
fn back_pressure_comes_from_the_link_that_the_route_has_moved_to() {
    let (mut script, socket) = Script::established();
    let (transmit, mut sent) = loopback(Capabilities::plain(1500), 2).unwrap();
    let (host, index) = (&script.host, INTERFACE + 1);
    let second = Interface {
        index,
        ..interface(HOST_MAC)
    };
    let mut ip = host.ip.borrow_mut();
    ip.attach(host.now, second, Addressing::Copied, Queue(transmit, false));
    ip.set_neighbour(
        host.now,
        (index, host.peer),
        NeighbourState::Permanent(PEER_MAC),
    );
    drop(ip);
    reroute(host, |route| route.device = index);
    script.host.configure(&socket, |it| it.nodelay = true);
    for _ in 0..6 {
        script.host.write(&socket, b"x").unwrap();
        assert!(script.after(1).is_empty());
    }
    // Two fill the queue and one waits in the backlog. The rest waited unsent, and so goes as one.
    let mut lengths = Vec::new();
    for _ in 0..3 {
        let mut batch = Batch::default();
        sent.dequeue(&mut batch, &mut Pool::default()).unwrap();
        lengths.extend(batch.drain().map(|frame| SentSegment::new(frame).len));
        script.after(2);
    }
    assert_eq!(lengths, [1, 1, 1, 3]);
}

#[test]
fn beside_the_kernel_its_table_decides_and_we_send_no_arp() {
    let (Script { mut host, .. }, socket) = shared();
    let hop = (INTERFACE, host.peer);
    host.write(&socket, b"hello").unwrap();
    let requests = Vec::from_iter(host.take_sent().iter().map(|it| signal::parse_resolve(it)));
    assert_eq!(requests, [Some(hop)]);
    assert_eq!(host.ip.borrow_mut().take_neighbour_queries(), [hop]);

    host.deliver([advertisement(
        OTHER_MAC,
        host.peer,
        None,
        &mut Pool::default(),
    )]);
    assert!(host.take_sent().is_empty());
    (host.ip.borrow_mut()).set_neighbour(host.now, hop, NeighbourState::Valid(PEER_MAC));
    host.flush();
    assert_eq!(host.take_sent()[0][..6], PEER_MAC);

    // A stale entry is still used, and the kernel is told so.
    (host.ip.borrow_mut()).set_neighbour(host.now, hop, NeighbourState::Stale(OTHER_MAC));
    host.shutdown_write(&socket);
    let [request, fin] = <[Frame; 2]>::try_from(host.take_sent()).unwrap();
    assert_eq!(
        (signal::parse_resolve(&request), &fin[..6]),
        (Some(hop), &OTHER_MAC[..])
    );
}

#[test]
fn a_gateway_that_the_kernel_gives_up_on_fails_a_connect_and_is_routed_around() {
    let (Script { mut host, .. }, _) = shared();
    let gateway = "198.51.100.9".parse().unwrap();
    reroute(&host, |route| route.gateway = Some(gateway));
    let socket = host.connect(&[1]).unwrap();
    let lookups = host.kernel.borrow().lookups;
    (host.ip.borrow_mut()).set_neighbour(host.now, (INTERFACE, gateway), NeighbourState::Failed);
    host.advance(Duration::from_millis(1));
    assert_eq!(
        host.connected(&socket),
        Some(Err(ErrorKind::HostUnreachable))
    );
    host.connect(&[2]).unwrap();
    assert_eq!(host.kernel.borrow().lookups, lookups + 1);
}

#[test]
fn a_route_by_another_device_goes_to_the_kernel_unless_it_adds_a_header() {
    let (mut script, socket) = shared();
    reroute(&script.host, |route| route.device = 99);
    script.host.write(&socket, b"hello").unwrap();
    let sent = script.after(1);
    assert_eq!(
        sent[0].frame[..12],
        [SWITCH_MAC, signal::via_device(99)].concat()
    );
    reroute(&script.host, |route| route.kind = RouteKind::Encapsulated);
    assert!(script.after(5000).is_empty());
}

#[test]
fn the_hosts_send_buffer_limits_a_socket_that_has_set_none() {
    let (script, socket) = Script::established();
    (script.host).configure(&socket, |it| it.defaults.send_window = 4000);
    let write = || script.host.write(&socket, &[0; 50_000]).unwrap();
    assert!(write() + write() + write() <= 8000);
}
