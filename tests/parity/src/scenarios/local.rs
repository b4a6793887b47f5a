//! Peers on this host, using a port that remote peers can reach too.

use std::net::UdpSocket as KernelUdp;
use std::thread;

use super::multicast::{join, join_kernel_socket};
use super::*;

pub(super) fn all(s: &Fixture) {
    run_scenarios!(
        s,
        connections,
        datagrams,
        connected_datagrams,
        multicast_loopback
    );
}

fn connections(s: &Fixture) {
    let by_name = TcpListener::bind("localhost:8201").unwrap();
    check!(
        TcpStream::connect(("localhost", 8201))
            .unwrap()
            .peer_addr()
            .unwrap()
            == by_name.local_addr().unwrap()
    );
    let listener = TcpListener::bind((s.any, 8200)).unwrap();
    print_result!(listener.set_nonblocking(true), listener.set_ttl(9));
    for address in [s.loopback, s.local_ip] {
        let mut client = TcpStream::connect((address, 8200)).unwrap();
        s.wait_until(|| poll_state(&listener)[0]);
        let (server, peer) = listener.accept().unwrap();
        print_result!(
            Ok((peer.ip(), poll_state(&listener))),
            listener.accept(),
            server.ttl(),
            client.write(b"near"),
            read(&server)
        );
        print_result!(
            TcpStream::connect((address, 1)),
            TcpStream::connect_timeout(&(address, 1).into(), 100 * SHORT_TIMEOUT)
        );
    }
}

fn datagrams(s: &Fixture) {
    let (ours, (theirs, _)) = (UdpSocket::bind((s.any, 9200)).unwrap(), s.peer_udp());
    for address in [s.loopback, s.local_ip] {
        let local_peer = KernelUdp::bind((address, 9201)).unwrap();
        thread::scope(|scope| {
            let receiver = spawn_blocked(scope, || receive(&ours));
            print_result!(
                local_peer.send_to(b"awaited", (address, 9200)),
                receiver.join().unwrap()
            );
        });
        print_result!(
            ours.send_to(&pattern(65_507), (address, 9201)),
            local_peer.recv_from(&mut vec![0; 70_000])
        );
    }
    // `recv_from` must return the datagram that `peek_from` saw, whether it is from a local or a
    // remote peer.
    for _ in 0..10 {
        ours.send_to(b"self", s.local_addr(9200)).unwrap();
        theirs.send_to(b"far", s.local_addr(9200)).unwrap();
    }
    check!(
        (0..20)
            .all(|_| ours.peek_from(&mut [0; 9]).unwrap() == ours.recv_from(&mut [0; 9]).unwrap())
    );
    print_result!(
        ours.set_nonblocking(true),
        receive(&ours),
        Ok(poll_state(&ours))
    );
}

fn connected_datagrams(s: &Fixture) {
    let (ours, (theirs, peer_addr)) = (UdpSocket::bind((s.any, 9202)).unwrap(), s.peer_udp());
    print_result!(
        ours.connect(s.local_addr(1)),
        ours.local_addr(),
        ours.peer_addr(),
        ours.send(b"x"),
        receive(&ours)
    );
    let other_peer = KernelUdp::bind(s.local_addr(0)).unwrap();
    print_result!(
        ours.connect(peer_addr),
        other_peer.connect(s.local_addr(9202)),
        other_peer.send(b"refused"),
        other_peer.recv(&mut [0]),
        Ok(poll_state(&ours))
    );
    print_result!(
        theirs.send_to(b"taken", s.local_addr(9202)),
        receive(&ours),
        ours.set_nonblocking(true),
        receive(&ours)
    );
}

fn multicast_loopback(s: &Fixture) {
    let sender = UdpSocket::bind((s.any, 0)).unwrap();
    let (ours, kernel_socket) = (
        UdpSocket::bind((s.any, 9203)).unwrap(),
        KernelUdp::bind((s.any, 9204)).unwrap(),
    );
    print_result!(
        join(&ours, s.group),
        join_kernel_socket(&kernel_socket, s.group)
    );
    for (loops, text) in [(false, "unheard"), (true, "heard")] {
        let set = if s.ipv6 {
            UdpSocket::set_multicast_loop_v6
        } else {
            UdpSocket::set_multicast_loop_v4
        };
        print_result!(
            set(&sender, loops),
            sender.send_to(text.as_bytes(), (s.group, 9203)),
            sender.send_to(text.as_bytes(), (s.group, 9204))
        );
    }
    print_result!(receive(&ours), kernel_socket.recv(&mut [0; 9]));
    print_result!(
        kernel_socket.send_to(b"from the kernel", (s.group, 9203)),
        receive(&ours)
    );
    print_result!(
        sender.set_multicast_ttl_v4(0),
        options(&sender).set_multicast_hops_v6(0),
        sender.send_to(b"here only", (s.group, 9203)),
        receive(&ours)
    );
    if !s.ipv6 {
        print_result!(
            sender.set_broadcast(true),
            sender.send_to(b"all", "198.51.100.255:9203"),
            sender.send_to(b"all", "198.51.100.255:9204")
        );
        print_result!(receive(&ours), kernel_socket.recv(&mut [0; 9]));
    }
}
