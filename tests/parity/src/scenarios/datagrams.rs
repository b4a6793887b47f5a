//! UDP with one peer at a time.

use std::thread;

use super::*;

pub(super) fn all(s: &Scene) {
    play!(
        s,
        unconnected,
        sizes,
        truncated_and_peeked,
        waiting,
        connected,
        refused,
        failures_to_send,
        both_versions,
        bound_twice_and_rebound,
        shared,
        marks_on_the_wire,
        overflowing
    );
}

fn bound(s: &Scene) -> (UdpSocket, SocketAddr) {
    let socket = UdpSocket::bind((s.any, 0)).unwrap();
    let address = s.here(socket.local_addr().unwrap().port());
    (socket, address)
}

fn unconnected(s: &Scene) {
    // First, and so before the peer's Ethernet address is known: sent and dropped at once.
    let (theirs, far) = s.far_udp();
    note!(
        bound(s).0.send_to(b"parting", far),
        Ok(s.far_receive(&theirs).0)
    );

    let ours = UdpSocket::bind(s.here(9000)).unwrap();
    note!(
        ours.local_addr(),
        ours.peer_addr(),
        ours.take_error(),
        ours.send(b"x")
    );
    sure!(format!("{ours:?}").starts_with(&format!("UdpSocket {{ addr: {}", s.here(9000))));
    note!(
        ours.send_to(b"out", far),
        Ok(s.far_receive(&theirs)),
        theirs.send_to(b"in", s.here(9000))
    );
    let clone = ours.try_clone().unwrap();
    drop(ours);
    note!(
        clone
            .recv_from(&mut [0; 9])
            .map(|(len, from)| (len, from == far))
    );
}

fn sizes(s: &Scene) {
    let ((ours, near), (theirs, far)) = (bound(s), s.far_udp());
    let mut buffer = vec![0; 70_000];
    for len in [
        0, 1, 1452, 1453, 1472, 1473, 9000, 65_507, 65_508, 65_527, 65_528, 70_000,
    ] {
        let sent = ours.send_to(&pattern(len), far);
        if sent.is_ok() {
            let (bytes, _) = s.far_receive(&theirs);
            theirs.send_to(&bytes, near).unwrap();
            note!(ours.recv(&mut buffer), Ok(buffer[..len] == pattern(len)));
        }
        note!(sent);
    }
}

fn truncated_and_peeked(s: &Scene) {
    let ((ours, near), (theirs, far)) = (bound(s), s.far_udp());
    for text in ["a long one", "next", "skipped", "last"] {
        theirs.send_to(text.as_bytes(), near).unwrap();
    }
    let mut short = [0; 4];
    note!(
        ours.peek(&mut short),
        ours.peek_from(&mut [0; 99])
            .map(|(len, from)| (len, from == far))
    );
    note!(
        ours.recv(&mut short),
        Ok(short),
        receive(&ours),
        ours.recv(&mut []),
        receive(&ours)
    );
}

fn waiting(s: &Scene) {
    let ((ours, near), (theirs, _)) = (bound(s), s.far_udp());
    note!(
        ours.read_timeout(),
        ours.set_read_timeout(Some(Duration::ZERO)),
        ours.set_read_timeout(Some(BRIEF)),
        ours.read_timeout()
    );
    note!(
        ours.write_timeout(),
        ours.set_write_timeout(Some(BRIEF)),
        ours.write_timeout()
    );
    note!(
        receive(&ours),
        ours.peek(&mut [0]),
        ours.set_read_timeout(None)
    );
    note!(
        ours.set_nonblocking(true),
        receive(&ours),
        Ok(state(&ours)),
        theirs.send_to(b"polled", near)
    );
    s.until(|| state(&ours)[0]);
    note!(
        receive(&ours),
        Ok(state(&ours)),
        ours.set_nonblocking(false)
    );
    thread::scope(|scope| {
        let receivers = [(); 2].map(|()| blocked(scope, || receive(&ours)));
        note!(theirs.send_to(b"each", near), theirs.send_to(b"each", near));
        receivers
            .into_iter()
            .for_each(|receiver| note!(receiver.join().unwrap()));
    });
}

fn connected(s: &Scene) {
    let ((ours, near), (theirs, far), (stranger, elsewhere)) = (bound(s), s.far_udp(), s.far_udp());
    note!(
        ours.connect(&[s.unrouted, far][..]),
        ours.peer_addr().map(|it| it == far),
        ours.local_addr().map(|it| it.ip())
    );
    note!(ours.send(b"to the peer"), Ok(s.far_receive(&theirs).0));
    note!(
        ours.send_to(b"to another", elsewhere),
        Ok(s.far_receive(&stranger).0)
    );
    note!(
        stranger.connect(near),
        stranger.send(b"refused"),
        s.far(|| stranger.recv(&mut [0]))
    );
    note!(theirs.send_to(b"taken", near), receive(&ours));
    note!(
        ours.connect(elsewhere),
        stranger.send(b"now taken"),
        receive(&ours)
    );
    note!(
        ours.connect(s.unrouted),
        ours.peer_addr().map(|it| it == elsewhere),
        ours.connect(&[][..])
    );
    note!(
        ours.connect((s.there, 0)),
        ours.peer_addr(),
        ours.connect("[fe80::2]:9")
    );
}

fn refused(s: &Scene) {
    let ((ours, near), (theirs, _)) = (bound(s), s.far_udp());
    note!(ours.send_to(b"x", s.closed));
    s.until(|| {
        s.peer
            .counter(["IcmpOutDestUnreachs", "Icmp6OutDestUnreachs"][usize::from(s.ipv6)])
            > 0
    });
    note!(
        theirs.send_to(b"unharmed", near),
        receive(&ours),
        ours.take_error()
    );

    ours.connect(s.closed).unwrap();
    let provoke = || {
        ours.send(b"x").unwrap();
        s.until(|| state(&ours)[4]);
        see!(state(&ours));
    };
    provoke();
    note!(ours.take_error(), ours.take_error());
    provoke();
    note!(ours.send(b"x"), Ok(state(&ours)));
    provoke();
    note!(ours.peek(&mut [0]), ours.send(b"x"), receive(&ours));
}

fn failures_to_send(s: &Scene) {
    let (ours, _) = bound(s);
    note!(
        ours.send_to(b"x", s.unrouted),
        ours.send_to(b"x", (s.there, 0)),
        ours.send_to(b"x", s.silent)
    );
    note!(
        ours.send_to(b"x", &[][..]),
        ours.send_to(b"x", "nonsense"),
        ours.send_to(b"x", &[s.unrouted, s.silent][..])
    );
}

fn both_versions(s: &Scene) {
    let (theirs, far) = s.far_udp();
    let ours = UdpSocket::bind("[::]:9001").unwrap();
    theirs.send_to(b"in", s.here(9001)).unwrap();
    let (_, from) = ours.recv_from(&mut [0; 9]).unwrap();
    note!(
        Ok(from.ip()),
        ours.send_to(b"out", from),
        Ok(s.far_receive(&theirs)),
        ours.send_to(b"plain", far),
        Ok(s.far_receive(&theirs))
    );
    note!(
        ours.connect(far),
        ours.peer_addr().map(|it| it.ip()),
        ours.local_addr()
    );

    if s.ipv6 {
        note!(
            ours.send_to(b"x", "198.51.100.2:9"),
            ours.connect("198.51.100.2:9")
        );
    }

    let only = UnboundUdpSocket::new_v6().unwrap();
    note!(only.set_only_v6(true), only.only_v6());
    let only = only.bind("[::]:0".parse().unwrap());
    for socket in [
        only,
        UdpSocket::bind("0.0.0.0:0"),
        UdpSocket::bind("[2001:db8::1]:0"),
    ]
    .map(Result::unwrap)
    {
        note!(socket.send_to(b"x", s.silent), socket.connect(s.silent));
    }
}

fn bound_twice_and_rebound(s: &Scene) {
    let first = UdpSocket::bind(s.here(9002)).unwrap();
    note!(
        UdpSocket::bind(s.here(9002)),
        UdpSocket::bind((s.any, 9002)),
        UdpSocket::bind((s.there, 9002)),
        UdpSocket::bind(&[][..])
    );
    drop(first);
    let (theirs, _) = s.far_udp();
    for _ in 0..20 {
        drop(UdpSocket::bind(s.here(9002)).unwrap());
        let ours = UdpSocket::bind(s.here(9002)).unwrap();
        note!(theirs.send_to(b"again", s.here(9002)), receive(&ours));
    }
    note!(
        theirs.connect(s.here(9002)),
        theirs.send(b"gone"),
        s.far(|| theirs.recv(&mut [0]))
    );
}

fn shared(s: &Scene) {
    let share = |port, by_port: bool| {
        let socket = udp_socket(s);
        note!(
            socket.set_reuse_port(by_port),
            socket.set_reuse_address(!by_port),
            socket.reuse_port(),
            socket.reuse_address()
        );
        let socket = socket.bind(s.here(port)).unwrap();
        socket.set_nonblocking(true).map(|()| socket).unwrap()
    };
    for (port, by_port) in [(9003, true), (9004, false)] {
        let (sockets, mut shares) = ([(); 2].map(|()| share(port, by_port)), [0; 2]);
        (0..40).for_each(|_| _ = s.far_udp().0.send_to(b"x", s.here(port)).unwrap());
        s.until(|| {
            for (socket, share) in sockets.iter().zip(&mut shares) {
                *share += usize::from(receive(socket).is_ok());
            }
            shares[0] + shares[1] == 40
        });
        see!(shares.map(|share| share > 0));
    }
}

fn marks_on_the_wire(s: &Scene) {
    let (ours, (theirs, far)) = (UdpSocket::bind(s.here(9005)).unwrap(), s.far_udp());
    note!(
        ours.ttl(),
        ours.set_ttl(0),
        ours.set_ttl(7),
        ours.ttl(),
        options(&ours).set_unicast_hops_v6(7)
    );
    note!(
        options(&ours).set_tos_v4(10 << 2),
        options(&ours).set_tclass_v6(10 << 2),
        options(&ours).tos_v4()
    );
    sure!(s.marked("udp sport 9005", (7, 10), || note!(
        ours.send_to(b"x", far),
        Ok(s.far_receive(&theirs))
    )));
}

fn overflowing(s: &Scene) {
    let ((ours, near), (last, marker), (theirs, _)) = (bound(s), bound(s), s.far_udp());
    note!(
        options(&ours).recv_buffer_size(),
        options(&ours).set_recv_buffer_size(10_000),
        options(&ours).recv_buffer_size()
    );
    (0..100).for_each(|_| _ = theirs.send_to(&[0; 1000], near).unwrap());
    note!(
        theirs.send_to(b"last", marker),
        receive(&last),
        ours.set_nonblocking(true)
    );
    sure!((5..=20).contains(&std::iter::from_fn(|| receive(&ours).ok()).count()));
}
