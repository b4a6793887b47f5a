//! The socket options for which programs use socket2.

use std::thread;
use std::time::Instant;

use super::super::TcpKeepalive;
use super::*;

pub(super) fn all(s: &Fixture) {
    run_scenarios!(
        s,
        options_are_inherited,
        options_read_back,
        ttl_and_dscp_on_the_wire,
        backlog,
        address_reused,
        port_reused,
        only_v6,
        bind_before_connect,
        bound_to_a_device,
        connecting_without_blocking
    );
    run_scenarios!(s, connected: on_a_connection, zero_linger, linger_expires, small_buffers);
}

fn listen(
    s: &Fixture,
    port: u16,
    set: impl FnOnce(&TcpSocket) -> io::Result<()>,
) -> io::Result<TcpListener> {
    let socket = tcp_socket(s);
    set(&socket)?;
    socket.bind(s.local_addr(port))?;
    socket.listen(128)
}

fn set_all(socket: &TcpSocket) -> io::Result<()> {
    socket.set_nodelay(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(99)))?;
    socket.set_linger(Some(Duration::from_millis(2500)))?;
    socket.set_recv_buffer_size(30_000)?;
    socket.set_send_buffer_size(40_000)?;
    socket.set_ttl(33)
}

fn options_are_inherited(s: &Fixture) {
    let listener = listen(s, 8100, set_all).unwrap();
    let ((_listener, address), socket) = (s.peer_listener(), tcp_socket(s));
    let _theirs = s.peer_connect(s.local_addr(8100));
    print_result!(
        socket.local_addr(),
        socket.keepalive(),
        socket.linger(),
        set_all(&socket),
        socket.recv_buffer_size()
    );
    for ours in [
        listener.accept().unwrap().0,
        socket.connect(address).unwrap(),
    ] {
        print_result!(
            ours.nodelay(),
            ours.ttl(),
            options(&ours).keepalive(),
            options(&ours).linger()
        );
        print_result!(
            options(&ours).recv_buffer_size(),
            options(&ours).send_buffer_size()
        );
    }
}

fn options_read_back(s: &Fixture) {
    let it = tcp_socket(s);
    print_result!(
        it.take_error(),
        it.set_keepalive(true),
        it.keepalive(),
        it.reuse_port(),
        it.set_zero_linger(),
        it.linger()
    );
    print_result!(
        set_all(&it),
        it.nodelay(),
        it.ttl(),
        it.send_buffer_size(),
        it.set_tos_v4(43),
        it.tos_v4()
    );
    print_result!(
        it.set_tclass_v6(43),
        it.tclass_v6(),
        it.set_unicast_hops_v6(256),
        it.set_unicast_hops_v6(9),
        it.unicast_hops_v6()
    );
    print_result!(
        it.set_nonblocking(true),
        it.connect_timeout(s.silent, SHORT_TIMEOUT)
            .map_err(|error| error.kind().into())
    );

    let it = udp_socket(s);
    print_result!(
        it.bind_device(Some(b"lo")),
        it.device(),
        it.bind_device(None),
        it.device()
    );
    let bound = it.bind(s.local_addr(0)).unwrap();
    let it = options(&bound);
    print_result!(
        it.bind_device(Some(b"wire")),
        it.device(),
        it.set_send_buffer_size(9000),
        it.send_buffer_size()
    );
    print_result!(it.multicast_hops_v6(), it.unicast_hops_v6(), it.tclass_v6());
}

fn ttl_and_dscp_on_the_wire(s: &Fixture) {
    let mark = |socket: &TcpSocket| match s.ipv6 {
        true => socket
            .set_unicast_hops_v6(7)
            .and(socket.set_tclass_v6(10 << 2)),
        false => socket.set_ttl(7).and(socket.set_tos_v4(10 << 2)),
    };
    let (listener, mut kept) = (listen(s, 8101, mark).unwrap(), Vec::new());
    check!(s.packets_have("tcp sport 8101", (7, 10), || {
        let (theirs, mut ours) = (
            s.peer_connect(s.local_addr(8101)),
            listener.accept().unwrap().0,
        );
        print_result!(ours.write(b"marked"), s.on_peer(|| read(&theirs)));
        kept.push((ours, theirs));
    }));
    let (ours, theirs) = &mut kept[0];
    print_result!(
        ours.set_ttl(5),
        options(ours).set_unicast_hops_v6(5),
        options(ours).set_tos_v4(11 << 2),
        options(ours).set_tclass_v6(11 << 2)
    );
    print_result!(options(ours).tos_v4());
    check!(s.packets_have("tcp sport 8101", (5, 11), || print_result!(
        ours.write(b"again"),
        s.on_peer(|| read(&*theirs))
    )));
}

fn backlog(s: &Fixture) {
    let socket = tcp_socket(s);
    socket.bind(s.local_addr(8102)).unwrap();
    let listener = socket.listen(2).unwrap();
    let _waiting = [(); 3].map(|()| s.peer_connect(s.local_addr(8102)));
    print_result!(
        s.on_peer(|| PeerStream::connect_timeout(&s.local_addr(8102), 10 * SHORT_TIMEOUT))
    );
    print_result!(
        listener.accept().map(drop),
        s.on_peer(|| PeerStream::connect(s.local_addr(8102)))
            .map(drop)
    );
}

fn address_reused(s: &Fixture) {
    let bound = [true, true, false].map(|reuse| {
        let socket = tcp_socket(s);
        print_result!(
            socket.set_reuse_address(reuse),
            socket.reuse_address(),
            socket.bind(s.local_addr(8103))
        );
        socket
    });
    let [first, second, _] = bound;
    let _listener = first.listen(1).unwrap();
    print_result!(second.listen(1));
    let socket = tcp_socket(s);
    print_result!(
        socket.bind(s.local_addr(8104)),
        socket.bind(s.local_addr(8105)),
        socket.local_addr()
    );
    print_result!(
        tcp_socket(s)
            .listen(1)
            .map(|it| it.local_addr().unwrap().ip())
    );
}

fn port_reused(s: &Fixture) {
    let [first, second] = [(); 2].map(|()| listen(s, 8106, |it| it.set_reuse_port(true)).unwrap());
    print_result!(
        listen(s, 8106, |_| Ok(())),
        first.set_nonblocking(true),
        second.set_nonblocking(true)
    );
    let _theirs: Vec<_> = (0..40)
        .map(|_| s.peer_connect(s.local_addr(8106)))
        .collect();
    let mut shares = [0; 2];
    s.wait_until(|| {
        shares[0] += first.incoming().map_while(Result::ok).count();
        shares[1] += second.incoming().map_while(Result::ok).count();
        shares[0] + shares[1] == 40
    });
    print_value!(shares.map(|share| share > 0));
    drop(first);
    second.set_nonblocking(false).unwrap();
    for _ in 0..10 {
        let _theirs = s.peer_connect(s.local_addr(8106));
        print_result!(second.accept().map(drop));
    }
}

fn only_v6(s: &Fixture) {
    for (only, port) in [(true, 8107), (false, 8108)] {
        let socket = TcpSocket::new_v6().unwrap();
        print_result!(
            socket.set_only_v6(only),
            socket.only_v6(),
            socket.bind((Ipv6Addr::UNSPECIFIED, port).into())
        );
        let _listener = socket.listen(8).unwrap();
        print_result!(
            s.on_peer(|| PeerStream::connect(s.local_addr(port)))
                .map(drop),
            TcpListener::bind(("0.0.0.0", port)).map(drop)
        );
        let socket = TcpSocket::new_v6().unwrap();
        print_result!(
            socket.set_only_v6(only),
            socket.connect("[::ffff:198.51.100.2]:1".parse().unwrap())
        );
    }
    print_result!(
        TcpSocket::new_v4().unwrap().connect(s.closed),
        TcpSocket::new_v6().unwrap().connect(s.closed)
    );
}

fn bind_before_connect(s: &Fixture) {
    let (listener, address) = s.peer_listener();
    let from = |local: SocketAddr, peer| {
        let socket = tcp_socket(s);
        socket.set_reuse_address(true)?;
        socket.bind(local).and_then(|()| socket.connect(peer))
    };
    let second = usnet_tests::rig::SECOND[usize::from(s.ipv6)];
    for local in [
        s.local_addr(0),
        (second, 0).into(),
        (s.any, 8109).into(),
        (second, 8110).into(),
    ] {
        let (mut ours, theirs) = (from(local, address).unwrap(), s.peer_accept(&listener));
        let seen = theirs.peer_addr().unwrap();
        print_value!(
            seen.ip(),
            seen.port() == local.port(),
            seen == ours.local_addr().unwrap()
        );
        print_result!(
            ours.write(b"chosen"),
            s.on_peer(|| read(&theirs)),
            UdpSocket::bind(seen).map(drop)
        );
        print_result!(from(seen, address), tcp_socket(s).bind(seen));
    }
    print_result!(
        from((s.peer_ip, 0).into(), address),
        from(s.local_addr(0), s.closed),
        from(s.local_addr(0), s.unrouted)
    );
    print_result!(
        tcp_socket(s)
            .connect_timeout(s.silent, SHORT_TIMEOUT)
            .map_err(|error| error.kind().into())
    );
}

fn bound_to_a_device(s: &Fixture) {
    let (_listener, address) = s.peer_listener();
    let socket = tcp_socket(s);
    print_result!(
        socket.bind_device(Some(b"none")),
        socket.bind_device(Some(b"wire")),
        socket.device(),
        socket.connect(address).map(drop)
    );
    for (port, device) in [(8111, &b"wire"[..]), (8112, b"lo")] {
        let _listener = listen(s, port, |it| it.bind_device(Some(device))).unwrap();
        print_result!(
            s.on_peer(|| PeerStream::connect(s.local_addr(port)))
                .map(drop)
        );
    }
}

fn connecting_without_blocking(s: &Fixture) {
    let (_listener, address) = s.peer_listener();
    let begin = |peer| {
        let socket = tcp_socket(s);
        socket
            .set_nonblocking(true)
            .and_then(|()| socket.connect(peer))
            .unwrap()
    };
    let mut ours = begin(s.silent);
    print_result!(
        Ok(poll_state(&ours)),
        ours.peer_addr(),
        read(&ours),
        ours.write(b"x"),
        ours.take_error()
    );
    for peer in [address, s.closed] {
        let ours = begin(peer);
        s.wait_until(|| poll_state(&ours)[1]);
        print_result!(
            Ok(poll_state(&ours)),
            ours.take_error(),
            ours.peer_addr().map(drop)
        );
    }
}

fn on_a_connection(_: &Fixture, ours: TcpStream, _theirs: PeerStream) {
    let it = options(&ours);
    print_result!(
        it.keepalive(),
        it.set_keepalive(true),
        it.keepalive(),
        it.linger()
    );
    print_result!(
        it.set_tcp_keepalive(&TcpKeepalive::new().with_retries(0)),
        it.set_tcp_keepalive(
            &TcpKeepalive::new()
                .with_retries(3)
                .with_interval(Duration::from_secs(5))
        )
    );
    for size in [0, 50_000, 1 << 30] {
        print_result!(
            it.set_recv_buffer_size(size),
            it.recv_buffer_size(),
            it.set_send_buffer_size(size),
            it.send_buffer_size()
        );
    }
}

fn zero_linger(s: &Fixture, ours: TcpStream, theirs: PeerStream) {
    print_result!(
        options(&ours).set_linger(Some(Duration::ZERO)),
        options(&ours).linger()
    );
    drop(ours);
    print_result!(s.on_peer(|| read(&theirs)));
}

fn linger_expires(s: &Fixture, ours: TcpStream, theirs: PeerStream) {
    options(&ours)
        .set_linger(Some(Duration::from_secs(1)))
        .unwrap();
    ours.set_write_timeout(Some(SHORT_TIMEOUT)).unwrap();
    let ((written, _), start) = (fill(&ours), Instant::now());
    drop(ours);
    check!(start.elapsed() > Duration::from_millis(900));
    print_result!(peer_receives(s, &theirs, written));
}

fn small_buffers(s: &Fixture, ours: TcpStream, theirs: PeerStream) {
    print_result!(
        options(&ours).set_recv_buffer_size(8000),
        options(&ours).set_send_buffer_size(32_000)
    );
    thread::scope(|scope| {
        scope.spawn(|| {
            (&theirs)
                .write_all(&pattern(300_000))
                .and_then(|()| theirs.shutdown(Shutdown::Write))
        });
        let reader = scope.spawn(|| peer_receives(s, &theirs, 300_000));
        print_result!(
            io::copy(&mut (&ours).take(u64::MAX), &mut &ours),
            ours.shutdown(Shutdown::Write),
            reader.join().unwrap()
        );
    });
}
