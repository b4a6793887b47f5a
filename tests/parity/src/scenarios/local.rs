//! Peers on this host, on a port that the wire reaches too.

use std::net::UdpSocket as KernelUdp;
use std::thread;

use super::groups::{join, join_kernels};
use super::*;

pub(super) fn all(s: &Scene) {
    play!(
        s,
        connections,
        datagrams,
        connected_datagrams,
        looped_groups
    );
}

fn connections(s: &Scene) {
    let by_name = TcpListener::bind("localhost:8201").unwrap();
    sure!(
        TcpStream::connect(("localhost", 8201))
            .unwrap()
            .peer_addr()
            .unwrap()
            == by_name.local_addr().unwrap()
    );
    let listener = TcpListener::bind((s.any, 8200)).unwrap();
    note!(listener.set_nonblocking(true), listener.set_ttl(9));
    for address in [s.loopback, s.here] {
        let mut client = TcpStream::connect((address, 8200)).unwrap();
        s.until(|| state(&listener)[0]);
        let (server, peer) = listener.accept().unwrap();
        note!(
            Ok((peer.ip(), state(&listener))),
            listener.accept(),
            server.ttl(),
            client.write(b"near"),
            read(&server)
        );
        note!(
            TcpStream::connect((address, 1)),
            TcpStream::connect_timeout(&(address, 1).into(), 100 * BRIEF)
        );
    }
}

fn datagrams(s: &Scene) {
    let (ours, (theirs, _)) = (UdpSocket::bind((s.any, 9200)).unwrap(), s.far_udp());
    for address in [s.loopback, s.here] {
        let near = KernelUdp::bind((address, 9201)).unwrap();
        thread::scope(|scope| {
            let receiver = blocked(scope, || receive(&ours));
            note!(
                near.send_to(b"awaited", (address, 9200)),
                receiver.join().unwrap()
            );
        });
        note!(
            ours.send_to(&pattern(65_507), (address, 9201)),
            near.recv_from(&mut vec![0; 70_000])
        );
    }
    // What is peeked at is what comes next, whichever side it is from.
    for _ in 0..10 {
        ours.send_to(b"self", s.here(9200)).unwrap();
        theirs.send_to(b"far", s.here(9200)).unwrap();
    }
    sure!(
        (0..20)
            .all(|_| ours.peek_from(&mut [0; 9]).unwrap() == ours.recv_from(&mut [0; 9]).unwrap())
    );
    note!(ours.set_nonblocking(true), receive(&ours), Ok(state(&ours)));
}

fn connected_datagrams(s: &Scene) {
    let (ours, (theirs, far)) = (UdpSocket::bind((s.any, 9202)).unwrap(), s.far_udp());
    note!(
        ours.connect(s.here(1)),
        ours.local_addr(),
        ours.peer_addr(),
        ours.send(b"x"),
        receive(&ours)
    );
    let stranger = KernelUdp::bind(s.here(0)).unwrap();
    note!(
        ours.connect(far),
        stranger.connect(s.here(9202)),
        stranger.send(b"refused"),
        stranger.recv(&mut [0]),
        Ok(state(&ours))
    );
    note!(
        theirs.send_to(b"taken", s.here(9202)),
        receive(&ours),
        ours.set_nonblocking(true),
        receive(&ours)
    );
}

fn looped_groups(s: &Scene) {
    let sender = UdpSocket::bind((s.any, 0)).unwrap();
    let (ours, kernels) = (
        UdpSocket::bind((s.any, 9203)).unwrap(),
        KernelUdp::bind((s.any, 9204)).unwrap(),
    );
    note!(join(&ours, s.group), join_kernels(&kernels, s.group));
    for (loops, text) in [(false, "unheard"), (true, "heard")] {
        let set = if s.ipv6 {
            UdpSocket::set_multicast_loop_v6
        } else {
            UdpSocket::set_multicast_loop_v4
        };
        note!(
            set(&sender, loops),
            sender.send_to(text.as_bytes(), (s.group, 9203)),
            sender.send_to(text.as_bytes(), (s.group, 9204))
        );
    }
    note!(receive(&ours), kernels.recv(&mut [0; 9]));
    note!(
        kernels.send_to(b"from the kernel", (s.group, 9203)),
        receive(&ours)
    );
    note!(
        sender.set_multicast_ttl_v4(0),
        options(&sender).set_multicast_hops_v6(0),
        sender.send_to(b"here only", (s.group, 9203)),
        receive(&ours)
    );
    if !s.ipv6 {
        note!(
            sender.set_broadcast(true),
            sender.send_to(b"all", "198.51.100.255:9203"),
            sender.send_to(b"all", "198.51.100.255:9204")
        );
        note!(receive(&ours), kernels.recv(&mut [0; 9]));
    }
}
