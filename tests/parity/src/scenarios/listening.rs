//! Listeners, and making connections.

use std::thread;

use super::*;

pub(super) fn all(s: &Scene) {
    play!(
        s,
        accepting,
        without_blocking,
        bound_twice,
        rebound_at_once,
        dropped_with_connections_waiting,
        both_versions,
        failures_to_connect,
        several_addresses
    );
}

#[allow(deprecated)]
fn accepting(s: &Scene) {
    let listener = TcpListener::bind((s.any, 8000)).unwrap();
    note!(
        listener.local_addr(),
        listener.take_error(),
        listener.only_v6(),
        listener.set_only_v6(true)
    );
    note!(
        listener.ttl(),
        listener.set_ttl(0),
        listener.set_ttl(9),
        listener.ttl()
    );
    sure!(format!("{listener:?}").starts_with(&format!(
        "TcpListener {{ addr: {}",
        SocketAddr::new(s.any, 8000)
    )));
    let clone = listener.try_clone().unwrap();
    let theirs = thread::scope(|scope| {
        let acceptor = blocked(scope, || listener.accept());
        let theirs = s.far_connect(s.here(8000));
        let (ours, peer) = acceptor.join().unwrap().unwrap();
        note!(
            ours.local_addr(),
            ours.ttl(),
            Ok(peer == theirs.local_addr().unwrap())
        );
        theirs
    });
    drop((listener, theirs));
    let theirs = [(); 3].map(|()| s.far_connect(s.here(8000)));
    for (ours, theirs) in clone.incoming().take(3).zip(&theirs) {
        see!(ours.unwrap().peer_addr().unwrap() == theirs.local_addr().unwrap());
    }
}

fn without_blocking(s: &Scene) {
    let listener = TcpListener::bind(s.here(8001)).unwrap();
    note!(
        listener.set_nonblocking(true),
        listener.accept(),
        listener.incoming().next().unwrap(),
        Ok(state(&listener))
    );
    let theirs = s.far_connect(s.here(8001));
    s.until(|| state(&listener)[0]);
    let ours = listener.accept().unwrap().0;
    see!(state(&listener));
    // The connection does not inherit the mode.
    thread::scope(|scope| {
        let reader = blocked(scope, || read(&ours));
        (&theirs).write_all(b"awaited").unwrap();
        note!(reader.join().unwrap());
    });
}

fn bound_twice(s: &Scene) {
    let _first = TcpListener::bind(s.here(8002)).unwrap();
    note!(
        TcpListener::bind(s.here(8002)),
        TcpListener::bind((s.any, 8002)),
        TcpListener::bind((s.there, 8002))
    );
    note!(TcpListener::bind(&[s.here(8002), s.here(8003)][..]).and_then(|it| it.local_addr()));
    note!(
        TcpListener::bind(&[][..]),
        TcpListener::bind("nonsense"),
        TcpListener::bind("198.51.100.1:99999")
    );
    note!(UdpSocket::bind(s.here(8002)).map(drop));
}

fn rebound_at_once(s: &Scene) {
    let mut earlier = Vec::new();
    for round in 0..20 {
        let listener = TcpListener::bind(s.here(8004)).unwrap();
        let theirs = s.far_connect(s.here(8004));
        // Every other connection is left in TIME-WAIT.
        earlier.extend(Some((listener.accept().unwrap().0, theirs)).filter(|_| round % 2 == 0));
    }
    for (ours, mut theirs) in earlier {
        note!(theirs.write(b"alive"), read(&ours));
    }
}

fn dropped_with_connections_waiting(s: &Scene) {
    let listener = TcpListener::bind(s.here(8005)).unwrap();
    let theirs = s.far_connect(s.here(8005));
    s.until(|| state(&listener)[0]);
    drop(listener);
    note!(
        s.far(|| read(&theirs)),
        s.far(|| Far::connect(s.here(8005)))
    );
}

fn both_versions(s: &Scene) {
    let listener = TcpListener::bind("[::]:8006").unwrap();
    let _theirs = s.far_connect(s.here(8006));
    let (ours, peer) = listener.accept().unwrap();
    note!(ours.local_addr(), Ok(peer.ip()));
    let (_listener, mut address) = s.far_listener();
    if let IpAddr::V4(there) = s.there {
        address.set_ip(there.to_ipv6_mapped().into());
        note!(
            TcpStream::connect(address)
                .and_then(|it| Ok((it.local_addr()?.ip(), it.peer_addr()?.ip())))
        );
    }
}

fn failures_to_connect(s: &Scene) {
    let long = Duration::from_secs(60);
    for peer in [
        s.closed,
        s.unrouted,
        (s.there, 0).into(),
        (s.group, 80).into(),
        "[fe80::2]:80".parse().unwrap(),
    ] {
        note!(
            TcpStream::connect(peer),
            TcpStream::connect_timeout(&peer, long)
        );
    }
    note!(
        TcpStream::connect_timeout(&s.silent, BRIEF),
        TcpStream::connect_timeout(&s.silent, Duration::ZERO)
    );
    note!(
        TcpStream::connect("198.51.100.255:80"),
        TcpStream::connect(&[][..]),
        TcpStream::connect("nonsense")
    );
}

fn several_addresses(s: &Scene) {
    let (_listener, address) = s.far_listener();
    note!(
        TcpStream::connect(&[s.unrouted, s.closed, address][..])
            .map(|it| it.peer_addr().unwrap() == address)
    );
    note!(
        TcpStream::connect(&[s.unrouted, s.closed][..]),
        TcpStream::connect(&[s.closed, s.unrouted][..])
    );
    note!(
        TcpStream::connect(address.to_string()).map(drop),
        TcpStream::connect((s.there.to_string(), address.port())).map(drop)
    );
    note!(TcpStream::connect_timeout(&address, Duration::MAX).map(drop));
}
