//! What servers take from socket2.

use std::thread;
use std::time::Instant;

use super::super::TcpKeepalive;
use super::*;

pub(super) fn all(s: &Scene) {
    play!(
        s,
        inherited,
        reported,
        marks_on_the_wire,
        backlog,
        address_reused,
        port_reused,
        only_v6,
        from_a_chosen_address,
        kept_to_a_device,
        connecting_without_blocking
    );
    play!(s, connected: on_a_connection, zero_linger, linger_runs_out, small_buffers);
}

fn listen(
    s: &Scene,
    port: u16,
    set: impl FnOnce(&TcpSocket) -> io::Result<()>,
) -> io::Result<TcpListener> {
    let socket = tcp_socket(s);
    set(&socket)?;
    socket.bind(s.here(port))?;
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

fn inherited(s: &Scene) {
    let listener = listen(s, 8100, set_all).unwrap();
    let ((_listener, address), socket) = (s.far_listener(), tcp_socket(s));
    let _theirs = s.far_connect(s.here(8100));
    note!(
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
        note!(
            ours.nodelay(),
            ours.ttl(),
            options(&ours).keepalive(),
            options(&ours).linger()
        );
        note!(
            options(&ours).recv_buffer_size(),
            options(&ours).send_buffer_size()
        );
    }
}

fn reported(s: &Scene) {
    let it = tcp_socket(s);
    note!(
        it.take_error(),
        it.set_keepalive(true),
        it.keepalive(),
        it.reuse_port(),
        it.set_zero_linger(),
        it.linger()
    );
    note!(
        set_all(&it),
        it.nodelay(),
        it.ttl(),
        it.send_buffer_size(),
        it.set_tos_v4(43),
        it.tos_v4()
    );
    note!(
        it.set_tclass_v6(43),
        it.tclass_v6(),
        it.set_unicast_hops_v6(256),
        it.set_unicast_hops_v6(9),
        it.unicast_hops_v6()
    );
    note!(
        it.set_nonblocking(true),
        it.connect_timeout(s.silent, BRIEF)
            .map_err(|error| error.kind().into())
    );

    let it = udp_socket(s);
    note!(
        it.bind_device(Some(b"lo")),
        it.device(),
        it.bind_device(None),
        it.device()
    );
    let bound = it.bind(s.here(0)).unwrap();
    let it = options(&bound);
    note!(
        it.bind_device(Some(b"wire")),
        it.device(),
        it.set_send_buffer_size(9000),
        it.send_buffer_size()
    );
    note!(it.multicast_hops_v6(), it.unicast_hops_v6(), it.tclass_v6());
}

fn marks_on_the_wire(s: &Scene) {
    let mark = |socket: &TcpSocket| match s.ipv6 {
        true => socket
            .set_unicast_hops_v6(7)
            .and(socket.set_tclass_v6(10 << 2)),
        false => socket.set_ttl(7).and(socket.set_tos_v4(10 << 2)),
    };
    let (listener, mut kept) = (listen(s, 8101, mark).unwrap(), Vec::new());
    sure!(s.marked("tcp sport 8101", (7, 10), || {
        let (theirs, mut ours) = (s.far_connect(s.here(8101)), listener.accept().unwrap().0);
        note!(ours.write(b"marked"), s.far(|| read(&theirs)));
        kept.push((ours, theirs));
    }));
    let (ours, theirs) = &mut kept[0];
    note!(
        ours.set_ttl(5),
        options(ours).set_unicast_hops_v6(5),
        options(ours).set_tos_v4(11 << 2),
        options(ours).set_tclass_v6(11 << 2)
    );
    note!(options(ours).tos_v4());
    sure!(s.marked("tcp sport 8101", (5, 11), || note!(
        ours.write(b"again"),
        s.far(|| read(&*theirs))
    )));
}

fn backlog(s: &Scene) {
    let socket = tcp_socket(s);
    socket.bind(s.here(8102)).unwrap();
    let listener = socket.listen(2).unwrap();
    let _waiting = [(); 3].map(|()| s.far_connect(s.here(8102)));
    note!(s.far(|| Far::connect_timeout(&s.here(8102), 10 * BRIEF)));
    note!(
        listener.accept().map(drop),
        s.far(|| Far::connect(s.here(8102))).map(drop)
    );
}

fn address_reused(s: &Scene) {
    let bound = [true, true, false].map(|reuse| {
        let socket = tcp_socket(s);
        note!(
            socket.set_reuse_address(reuse),
            socket.reuse_address(),
            socket.bind(s.here(8103))
        );
        socket
    });
    let [first, second, _] = bound;
    let _listener = first.listen(1).unwrap();
    note!(second.listen(1));
    let socket = tcp_socket(s);
    note!(
        socket.bind(s.here(8104)),
        socket.bind(s.here(8105)),
        socket.local_addr()
    );
    note!(
        tcp_socket(s)
            .listen(1)
            .map(|it| it.local_addr().unwrap().ip())
    );
}

fn port_reused(s: &Scene) {
    let [first, second] = [(); 2].map(|()| listen(s, 8106, |it| it.set_reuse_port(true)).unwrap());
    note!(
        listen(s, 8106, |_| Ok(())),
        first.set_nonblocking(true),
        second.set_nonblocking(true)
    );
    let _theirs: Vec<_> = (0..40).map(|_| s.far_connect(s.here(8106))).collect();
    let mut shares = [0; 2];
    s.until(|| {
        shares[0] += first.incoming().map_while(Result::ok).count();
        shares[1] += second.incoming().map_while(Result::ok).count();
        shares[0] + shares[1] == 40
    });
    see!(shares.map(|share| share > 0));
    drop(first);
    second.set_nonblocking(false).unwrap();
    for _ in 0..10 {
        let _theirs = s.far_connect(s.here(8106));
        note!(second.accept().map(drop));
    }
}

fn only_v6(s: &Scene) {
    for (only, port) in [(true, 8107), (false, 8108)] {
        let socket = TcpSocket::new_v6().unwrap();
        note!(
            socket.set_only_v6(only),
            socket.only_v6(),
            socket.bind((Ipv6Addr::UNSPECIFIED, port).into())
        );
        let _listener = socket.listen(8).unwrap();
        note!(
            s.far(|| Far::connect(s.here(port))).map(drop),
            TcpListener::bind(("0.0.0.0", port)).map(drop)
        );
        let socket = TcpSocket::new_v6().unwrap();
        note!(
            socket.set_only_v6(only),
            socket.connect("[::ffff:198.51.100.2]:1".parse().unwrap())
        );
    }
    note!(
        TcpSocket::new_v4().unwrap().connect(s.closed),
        TcpSocket::new_v6().unwrap().connect(s.closed)
    );
}

fn from_a_chosen_address(s: &Scene) {
    let (listener, address) = s.far_listener();
    let from = |local: SocketAddr, peer| {
        let socket = tcp_socket(s);
        socket.set_reuse_address(true)?;
        socket.bind(local).and_then(|()| socket.connect(peer))
    };
    let second = usnet_tests::rig::SECOND[usize::from(s.ipv6)];
    for local in [
        s.here(0),
        (second, 0).into(),
        (s.any, 8109).into(),
        (second, 8110).into(),
    ] {
        let (mut ours, theirs) = (from(local, address).unwrap(), s.far_accept(&listener));
        let seen = theirs.peer_addr().unwrap();
        see!(
            seen.ip(),
            seen.port() == local.port(),
            seen == ours.local_addr().unwrap()
        );
        note!(
            ours.write(b"chosen"),
            s.far(|| read(&theirs)),
            UdpSocket::bind(seen).map(drop)
        );
        note!(from(seen, address), tcp_socket(s).bind(seen));
    }
    note!(
        from((s.there, 0).into(), address),
        from(s.here(0), s.closed),
        from(s.here(0), s.unrouted)
    );
    note!(
        tcp_socket(s)
            .connect_timeout(s.silent, BRIEF)
            .map_err(|error| error.kind().into())
    );
}

fn kept_to_a_device(s: &Scene) {
    let (_listener, address) = s.far_listener();
    let socket = tcp_socket(s);
    note!(
        socket.bind_device(Some(b"none")),
        socket.bind_device(Some(b"wire")),
        socket.device(),
        socket.connect(address).map(drop)
    );
    for (port, device) in [(8111, &b"wire"[..]), (8112, b"lo")] {
        let _listener = listen(s, port, |it| it.bind_device(Some(device))).unwrap();
        note!(s.far(|| Far::connect(s.here(port))).map(drop));
    }
}

fn connecting_without_blocking(s: &Scene) {
    let (_listener, address) = s.far_listener();
    let begin = |peer| {
        let socket = tcp_socket(s);
        socket
            .set_nonblocking(true)
            .and_then(|()| socket.connect(peer))
            .unwrap()
    };
    let mut ours = begin(s.silent);
    note!(
        Ok(state(&ours)),
        ours.peer_addr(),
        read(&ours),
        ours.write(b"x"),
        ours.take_error()
    );
    for peer in [address, s.closed] {
        let ours = begin(peer);
        s.until(|| state(&ours)[1]);
        note!(
            Ok(state(&ours)),
            ours.take_error(),
            ours.peer_addr().map(drop)
        );
    }
}

fn on_a_connection(_: &Scene, ours: TcpStream, _theirs: Far) {
    let it = options(&ours);
    note!(
        it.keepalive(),
        it.set_keepalive(true),
        it.keepalive(),
        it.linger()
    );
    note!(
        it.set_tcp_keepalive(&TcpKeepalive::new().with_retries(0)),
        it.set_tcp_keepalive(
            &TcpKeepalive::new()
                .with_retries(3)
                .with_interval(Duration::from_secs(5))
        )
    );
    for size in [0, 50_000, 1 << 30] {
        note!(
            it.set_recv_buffer_size(size),
            it.recv_buffer_size(),
            it.set_send_buffer_size(size),
            it.send_buffer_size()
        );
    }
}

fn zero_linger(s: &Scene, ours: TcpStream, theirs: Far) {
    note!(
        options(&ours).set_linger(Some(Duration::ZERO)),
        options(&ours).linger()
    );
    drop(ours);
    note!(s.far(|| read(&theirs)));
}

fn linger_runs_out(s: &Scene, ours: TcpStream, theirs: Far) {
    options(&ours)
        .set_linger(Some(Duration::from_secs(1)))
        .unwrap();
    ours.set_write_timeout(Some(BRIEF)).unwrap();
    let ((taken, _), start) = (fill(&ours), Instant::now());
    drop(ours);
    sure!(start.elapsed() > Duration::from_millis(900));
    note!(delivers(s, &theirs, taken));
}

fn small_buffers(s: &Scene, ours: TcpStream, theirs: Far) {
    note!(
        options(&ours).set_recv_buffer_size(8000),
        options(&ours).set_send_buffer_size(32_000)
    );
    thread::scope(|scope| {
        scope.spawn(|| {
            (&theirs)
                .write_all(&pattern(300_000))
                .and_then(|()| theirs.shutdown(Shutdown::Write))
        });
        let reader = scope.spawn(|| delivers(s, &theirs, 300_000));
        note!(
            io::copy(&mut (&ours).take(u64::MAX), &mut &ours),
            ours.shutdown(Shutdown::Write),
            reader.join().unwrap()
        );
    });
}
