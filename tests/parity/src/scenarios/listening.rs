//! Listeners, and making connections.

use std::thread;

use super::*;

pub(super) fn all(s: &Fixture) {
    run_scenarios!(
        s,
        accepting,
        without_blocking,
        bound_twice,
        rebound_at_once,
        dropped_with_connections_waiting,
        dual_stack,
        failures_to_connect,
        several_addresses
    );
}

#[allow(deprecated)]
fn accepting(s: &Fixture) {
    let listener = TcpListener::bind((s.any, 8000)).unwrap();
    print_result!(
        listener.local_addr(),
        listener.take_error(),
        listener.only_v6(),
        listener.set_only_v6(true)
    );
    print_result!(
        listener.ttl(),
        listener.set_ttl(0),
        listener.set_ttl(9),
        listener.ttl()
    );
    check!(format!("{listener:?}").starts_with(&format!(
        "TcpListener {{ addr: {}",
        SocketAddr::new(s.any, 8000)
    )));
    let clone = listener.try_clone().unwrap();
    let theirs = thread::scope(|scope| {
        let acceptor = spawn_blocked(scope, || listener.accept());
        let theirs = s.peer_connect(s.local_addr(8000));
        let (ours, peer) = acceptor.join().unwrap().unwrap();
        print_result!(
            ours.local_addr(),
            ours.ttl(),
            Ok(peer == theirs.local_addr().unwrap())
        );
        theirs
    });
    drop((listener, theirs));
    let theirs = [(); 3].map(|()| s.peer_connect(s.local_addr(8000)));
    for (ours, theirs) in clone.incoming().take(3).zip(&theirs) {
        print_value!(ours.unwrap().peer_addr().unwrap() == theirs.local_addr().unwrap());
    }
}

fn without_blocking(s: &Fixture) {
    let listener = TcpListener::bind(s.local_addr(8001)).unwrap();
    print_result!(
        listener.set_nonblocking(true),
        listener.accept(),
        listener.incoming().next().unwrap(),
        Ok(poll_state(&listener))
    );
    let theirs = s.peer_connect(s.local_addr(8001));
    s.wait_until(|| poll_state(&listener)[0]);
    let ours = listener.accept().unwrap().0;
    print_value!(poll_state(&listener));
    // An accepted connection does not inherit non-blocking mode.
    thread::scope(|scope| {
        let reader = spawn_blocked(scope, || read(&ours));
        (&theirs).write_all(b"awaited").unwrap();
        print_result!(reader.join().unwrap());
    });
}

fn bound_twice(s: &Fixture) {
    let _first = TcpListener::bind(s.local_addr(8002)).unwrap();
    print_result!(
        TcpListener::bind(s.local_addr(8002)),
        TcpListener::bind((s.any, 8002)),
        TcpListener::bind((s.peer_ip, 8002))
    );
    print_result!(
        TcpListener::bind(&[s.local_addr(8002), s.local_addr(8003)][..])
            .and_then(|it| it.local_addr())
    );
    print_result!(
        TcpListener::bind(&[][..]),
        TcpListener::bind("nonsense"),
        TcpListener::bind("198.51.100.1:99999")
    );
    print_result!(UdpSocket::bind(s.local_addr(8002)).map(drop));
}

fn rebound_at_once(s: &Fixture) {
    let mut earlier = Vec::new();
    for round in 0..20 {
        let listener = TcpListener::bind(s.local_addr(8004)).unwrap();
        let theirs = s.peer_connect(s.local_addr(8004));
        // Every other connection is left in TIME-WAIT.
        earlier.extend(Some((listener.accept().unwrap().0, theirs)).filter(|_| round % 2 == 0));
    }
    for (ours, mut theirs) in earlier {
        print_result!(theirs.write(b"alive"), read(&ours));
    }
}

fn dropped_with_connections_waiting(s: &Fixture) {
    let listener = TcpListener::bind(s.local_addr(8005)).unwrap();
    let theirs = s.peer_connect(s.local_addr(8005));
    s.wait_until(|| poll_state(&listener)[0]);
    drop(listener);
    print_result!(
        s.on_peer(|| read(&theirs)),
        s.on_peer(|| PeerStream::connect(s.local_addr(8005)))
    );
}

fn dual_stack(s: &Fixture) {
    let listener = TcpListener::bind("[::]:8006").unwrap();
    let _theirs = s.peer_connect(s.local_addr(8006));
    let (ours, peer) = listener.accept().unwrap();
    print_result!(ours.local_addr(), Ok(peer.ip()));
    let (_listener, mut address) = s.peer_listener();
    if let IpAddr::V4(there) = s.peer_ip {
        address.set_ip(there.to_ipv6_mapped().into());
        print_result!(
            TcpStream::connect(address)
                .and_then(|it| Ok((it.local_addr()?.ip(), it.peer_addr()?.ip())))
        );
    }
}

fn failures_to_connect(s: &Fixture) {
    let long = Duration::from_secs(60);
    for peer in [
        s.closed,
        s.unrouted,
        (s.peer_ip, 0).into(),
        (s.group, 80).into(),
        "[fe80::2]:80".parse().unwrap(),
    ] {
        print_result!(
            TcpStream::connect(peer),
            TcpStream::connect_timeout(&peer, long)
        );
    }
    print_result!(
        TcpStream::connect_timeout(&s.silent, SHORT_TIMEOUT),
        TcpStream::connect_timeout(&s.silent, Duration::ZERO)
    );
    print_result!(
        TcpStream::connect("198.51.100.255:80"),
        TcpStream::connect(&[][..]),
        TcpStream::connect("nonsense")
    );
}

fn several_addresses(s: &Fixture) {
    let (_listener, address) = s.peer_listener();
    print_result!(
        TcpStream::connect(&[s.unrouted, s.closed, address][..])
            .map(|it| it.peer_addr().unwrap() == address)
    );
    print_result!(
        TcpStream::connect(&[s.unrouted, s.closed][..]),
        TcpStream::connect(&[s.closed, s.unrouted][..])
    );
    print_result!(
        TcpStream::connect(address.to_string()).map(drop),
        TcpStream::connect((s.peer_ip.to_string(), address.port())).map(drop)
    );
    print_result!(TcpStream::connect_timeout(&address, Duration::MAX).map(drop));
}
