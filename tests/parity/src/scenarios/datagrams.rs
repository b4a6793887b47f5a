//! Unicast UDP.

use std::thread;

use super::*;

pub(super) fn all(s: &Fixture) {
    run_scenarios!(
        s,
        unconnected,
        sizes,
        truncated_and_peeked,
        waiting,
        connected,
        refused,
        failures_to_send,
        dual_stack,
        bound_twice_and_rebound,
        shared,
        ttl_and_dscp_on_the_wire,
        receive_buffer_overflow
    );
}

fn bound(s: &Fixture) -> (UdpSocket, SocketAddr) {
    let socket = UdpSocket::bind((s.any, 0)).unwrap();
    let address = s.local_addr(socket.local_addr().unwrap().port());
    (socket, address)
}

fn unconnected(s: &Fixture) {
    // This runs first, so the peer's MAC address is still unknown. The datagram must be delivered
    // although its socket is dropped at once.
    let (theirs, peer_addr) = s.peer_udp();
    print_result!(
        bound(s).0.send_to(b"parting", peer_addr),
        Ok(s.peer_receive(&theirs).0)
    );

    let ours = UdpSocket::bind(s.local_addr(9000)).unwrap();
    print_result!(
        ours.local_addr(),
        ours.peer_addr(),
        ours.take_error(),
        ours.send(b"x")
    );
    check!(format!("{ours:?}").starts_with(&format!("UdpSocket {{ addr: {}", s.local_addr(9000))));
    print_result!(
        ours.send_to(b"out", peer_addr),
        Ok(s.peer_receive(&theirs)),
        theirs.send_to(b"in", s.local_addr(9000))
    );
    let clone = ours.try_clone().unwrap();
    drop(ours);
    print_result!(
        clone
            .recv_from(&mut [0; 9])
            .map(|(len, from)| (len, from == peer_addr))
    );
}

fn sizes(s: &Fixture) {
    let ((ours, our_addr), (theirs, peer_addr)) = (bound(s), s.peer_udp());
    let mut buffer = vec![0; 70_000];
    for len in [
        0, 1, 1452, 1453, 1472, 1473, 9000, 65_507, 65_508, 65_527, 65_528, 70_000,
    ] {
        let sent = ours.send_to(&pattern(len), peer_addr);
        if sent.is_ok() {
            let (bytes, _) = s.peer_receive(&theirs);
            theirs.send_to(&bytes, our_addr).unwrap();
            print_result!(ours.recv(&mut buffer), Ok(buffer[..len] == pattern(len)));
        }
        print_result!(sent);
    }
}

fn truncated_and_peeked(s: &Fixture) {
    let ((ours, our_addr), (theirs, peer_addr)) = (bound(s), s.peer_udp());
    for text in ["a long one", "next", "skipped", "last"] {
        theirs.send_to(text.as_bytes(), our_addr).unwrap();
    }
    let mut short = [0; 4];
    print_result!(
        ours.peek(&mut short),
        ours.peek_from(&mut [0; 99])
            .map(|(len, from)| (len, from == peer_addr))
    );
    print_result!(
        ours.recv(&mut short),
        Ok(short),
        receive(&ours),
        ours.recv(&mut []),
        receive(&ours)
    );
}

fn waiting(s: &Fixture) {
    let ((ours, our_addr), (theirs, _)) = (bound(s), s.peer_udp());
    print_result!(
        ours.read_timeout(),
        ours.set_read_timeout(Some(Duration::ZERO)),
        ours.set_read_timeout(Some(SHORT_TIMEOUT)),
        ours.read_timeout()
    );
    print_result!(
        ours.write_timeout(),
        ours.set_write_timeout(Some(SHORT_TIMEOUT)),
        ours.write_timeout()
    );
    print_result!(
        receive(&ours),
        ours.peek(&mut [0]),
        ours.set_read_timeout(None)
    );
    print_result!(
        ours.set_nonblocking(true),
        receive(&ours),
        Ok(poll_state(&ours)),
        theirs.send_to(b"polled", our_addr)
    );
    s.wait_until(|| poll_state(&ours)[0]);
    print_result!(
        receive(&ours),
        Ok(poll_state(&ours)),
        ours.set_nonblocking(false)
    );
    thread::scope(|scope| {
        let receivers = [(); 2].map(|()| spawn_blocked(scope, || receive(&ours)));
        print_result!(
            theirs.send_to(b"each", our_addr),
            theirs.send_to(b"each", our_addr)
        );
        receivers
            .into_iter()
            .for_each(|receiver| print_result!(receiver.join().unwrap()));
    });
}

fn connected(s: &Fixture) {
    let ((ours, our_addr), (theirs, peer_addr), (other_peer, elsewhere)) =
        (bound(s), s.peer_udp(), s.peer_udp());
    print_result!(
        ours.connect(&[s.unrouted, peer_addr][..]),
        ours.peer_addr().map(|it| it == peer_addr),
        ours.local_addr().map(|it| it.ip())
    );
    print_result!(ours.send(b"to the peer"), Ok(s.peer_receive(&theirs).0));
    print_result!(
        ours.send_to(b"to another", elsewhere),
        Ok(s.peer_receive(&other_peer).0)
    );
    print_result!(
        other_peer.connect(our_addr),
        other_peer.send(b"refused"),
        s.on_peer(|| other_peer.recv(&mut [0]))
    );
    print_result!(theirs.send_to(b"taken", our_addr), receive(&ours));
    print_result!(
        ours.connect(elsewhere),
        other_peer.send(b"now taken"),
        receive(&ours)
    );
    print_result!(
        ours.connect(s.unrouted),
        ours.peer_addr().map(|it| it == elsewhere),
        ours.connect(&[][..])
    );
    print_result!(
        ours.connect((s.peer_ip, 0)),
        ours.peer_addr(),
        ours.connect("[fe80::2]:9")
    );
}

fn refused(s: &Fixture) {
    let ((ours, our_addr), (theirs, _)) = (bound(s), s.peer_udp());
    print_result!(ours.send_to(b"x", s.closed));
    s.wait_until(|| {
        s.peer
            .counter(["IcmpOutDestUnreachs", "Icmp6OutDestUnreachs"][usize::from(s.ipv6)])
            > 0
    });
    print_result!(
        theirs.send_to(b"unharmed", our_addr),
        receive(&ours),
        ours.take_error()
    );

    ours.connect(s.closed).unwrap();
    let trigger_icmp_error = || {
        ours.send(b"x").unwrap();
        s.wait_until(|| poll_state(&ours)[4]);
        print_value!(poll_state(&ours));
    };
    trigger_icmp_error();
    print_result!(ours.take_error(), ours.take_error());
    trigger_icmp_error();
    print_result!(ours.send(b"x"), Ok(poll_state(&ours)));
    trigger_icmp_error();
    print_result!(ours.peek(&mut [0]), ours.send(b"x"), receive(&ours));
}

fn failures_to_send(s: &Fixture) {
    let (ours, _) = bound(s);
    print_result!(
        ours.send_to(b"x", s.unrouted),
        ours.send_to(b"x", (s.peer_ip, 0)),
        ours.send_to(b"x", s.silent)
    );
    print_result!(
        ours.send_to(b"x", &[][..]),
        ours.send_to(b"x", "nonsense"),
        ours.send_to(b"x", &[s.unrouted, s.silent][..])
    );
}

fn dual_stack(s: &Fixture) {
    let (theirs, peer_addr) = s.peer_udp();
    let ours = UdpSocket::bind("[::]:9001").unwrap();
    theirs.send_to(b"in", s.local_addr(9001)).unwrap();
    let (_, from) = ours.recv_from(&mut [0; 9]).unwrap();
    print_result!(
        Ok(from.ip()),
        ours.send_to(b"out", from),
        Ok(s.peer_receive(&theirs)),
        ours.send_to(b"plain", peer_addr),
        Ok(s.peer_receive(&theirs))
    );
    print_result!(
        ours.connect(peer_addr),
        ours.peer_addr().map(|it| it.ip()),
        ours.local_addr()
    );

    if s.ipv6 {
        print_result!(
            ours.send_to(b"x", "198.51.100.2:9"),
            ours.connect("198.51.100.2:9")
        );
    }

    let only = UnboundUdpSocket::new_v6().unwrap();
    print_result!(only.set_only_v6(true), only.only_v6());
    let only = only.bind("[::]:0".parse().unwrap());
    for socket in [
        only,
        UdpSocket::bind("0.0.0.0:0"),
        UdpSocket::bind("[2001:db8::1]:0"),
    ]
    .map(Result::unwrap)
    {
        print_result!(socket.send_to(b"x", s.silent), socket.connect(s.silent));
    }
}

fn bound_twice_and_rebound(s: &Fixture) {
    let first = UdpSocket::bind(s.local_addr(9002)).unwrap();
    print_result!(
        UdpSocket::bind(s.local_addr(9002)),
        UdpSocket::bind((s.any, 9002)),
        UdpSocket::bind((s.peer_ip, 9002)),
        UdpSocket::bind(&[][..])
    );
    drop(first);
    let (theirs, _) = s.peer_udp();
    for _ in 0..20 {
        drop(UdpSocket::bind(s.local_addr(9002)).unwrap());
        let ours = UdpSocket::bind(s.local_addr(9002)).unwrap();
        print_result!(theirs.send_to(b"again", s.local_addr(9002)), receive(&ours));
    }
    print_result!(
        theirs.connect(s.local_addr(9002)),
        theirs.send(b"gone"),
        s.on_peer(|| theirs.recv(&mut [0]))
    );
}

fn shared(s: &Fixture) {
    let share = |port, by_port: bool| {
        let socket = udp_socket(s);
        print_result!(
            socket.set_reuse_port(by_port),
            socket.set_reuse_address(!by_port),
            socket.reuse_port(),
            socket.reuse_address()
        );
        let socket = socket.bind(s.local_addr(port)).unwrap();
        socket.set_nonblocking(true).map(|()| socket).unwrap()
    };
    for (port, by_port) in [(9003, true), (9004, false)] {
        let (sockets, mut shares) = ([(); 2].map(|()| share(port, by_port)), [0; 2]);
        (0..40).for_each(|_| _ = s.peer_udp().0.send_to(b"x", s.local_addr(port)).unwrap());
        s.wait_until(|| {
            for (socket, share) in sockets.iter().zip(&mut shares) {
                *share += usize::from(receive(socket).is_ok());
            }
            shares[0] + shares[1] == 40
        });
        print_value!(shares.map(|share| share > 0));
    }
}

fn ttl_and_dscp_on_the_wire(s: &Fixture) {
    let (ours, (theirs, peer_addr)) = (UdpSocket::bind(s.local_addr(9005)).unwrap(), s.peer_udp());
    print_result!(
        ours.ttl(),
        ours.set_ttl(0),
        ours.set_ttl(7),
        ours.ttl(),
        options(&ours).set_unicast_hops_v6(7)
    );
    print_result!(
        options(&ours).set_tos_v4(10 << 2),
        options(&ours).set_tclass_v6(10 << 2),
        options(&ours).tos_v4()
    );
    check!(s.packets_have("udp sport 9005", (7, 10), || print_result!(
        ours.send_to(b"x", peer_addr),
        Ok(s.peer_receive(&theirs))
    )));
}

fn receive_buffer_overflow(s: &Fixture) {
    let ((ours, our_addr), (last, marker), (theirs, _)) = (bound(s), bound(s), s.peer_udp());
    print_result!(
        options(&ours).recv_buffer_size(),
        options(&ours).set_recv_buffer_size(10_000),
        options(&ours).recv_buffer_size()
    );
    (0..100).for_each(|_| _ = theirs.send_to(&[0; 1000], our_addr).unwrap());
    print_result!(
        theirs.send_to(b"last", marker),
        receive(&last),
        ours.set_nonblocking(true)
    );
    check!((5..=20).contains(&std::iter::from_fn(|| receive(&ours).ok()).count()));
}
