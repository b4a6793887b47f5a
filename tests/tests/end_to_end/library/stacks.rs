//! `Stack`s built explicitly in the test process, and UDP features that `std::net` cannot be
//! compared on.

use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use nix::sys::signal::Signal;
use usnet_sockets::{Stack, UdpSocket};
use usnet_tests::pattern::pattern;
use usnet_tests::rig::{CLIENT, Host, SERVER, Setup, TIMEOUT, Testbed, wait_until};

use crate::support::{at, build_stack};

const OWN: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 51, 100, 77));
const GROUPS: [&str; 2] = ["233.252.0.1", "ff05::db8:0:1"];

fn bind(stack: &Stack, address: &str) -> UdpSocket {
    let socket = stack.bind_udp(address).unwrap();
    socket
        .set_read_timeout(Some(TIMEOUT))
        .map(|()| socket)
        .unwrap()
}

/// Sends a fragmented datagram from a connected kernel socket on `from`, and echoes it.
fn exchange(ours: &UdpSocket, from: &Host, to: SocketAddr) {
    let (theirs, mut buffer) = (
        from.udp(at(
            if to.is_ipv4() {
                [0; 4].into()
            } else {
                [0; 16].into()
            },
            0,
        )),
        vec![0; 9000],
    );
    theirs
        .connect(to)
        .and_then(|()| theirs.send(&pattern(5000)))
        .unwrap();
    let (len, peer) = ours.recv_from(&mut buffer).unwrap();
    ours.send_to(&buffer[..len], peer).unwrap();
    assert!(theirs.recv(&mut buffer).unwrap() == 5000 && buffer[..5000] == pattern(5000));
}

pub(crate) fn two_stacks_in_one_process_serve_and_each_releases_its_device() {
    let bed = Testbed::new(Setup::PACKET);
    let _daemon = bed.daemon();
    bed.server.inside(|| {
        let (switched, tap) = (
            build_stack(&bed, "usnetd"),
            build_stack(&bed, "tap,address=203.0.113.2/24,kernel=203.0.113.1"),
        );
        for (stack, from, to) in [
            (&switched, &bed.client, at(SERVER[0], 80)),
            (&tap, &bed.server, at([203, 0, 113, 2].into(), 81)),
        ] {
            let listener = stack.listen(to).unwrap();
            let (mut theirs, ours) = (from.connect(to).unwrap(), listener.accept().unwrap().0);
            theirs.write_all(b"hello").unwrap();
            let text = ours
                .read_no_copy(|bytes| (bytes.len(), bytes.to_vec()))
                .unwrap();
            ours.write_no_copy(|room| ((&text[..]).read(room).unwrap(), ()))
                .unwrap();
            drop(ours);
            assert_eq!(std::io::read_to_string(theirs).unwrap(), "hello");
            exchange(&bind(stack, &format!("0.0.0.0:{}", to.port())), from, to);
        }
        assert!(bed.server.run("ip link").contains("ustap"));
        drop((switched, tap));
        // Another test's forked child holds copies of our fds until it calls exec.
        wait_until("the TAP to go", || {
            !bed.server.run("ip link").contains("ustap")
        });
    });
    wait_until("the endpoint to go", || bed.status().endpoints == 0);
}

pub(crate) fn udp_and_multicast_work_on_a_stacks_own_addresses(device: &str) {
    let (bed, middle) = Testbed::bridged(Setup::PACKET);
    middle.run("ip link set bridge type bridge mcast_snooping 1");
    bed.client.run("ip route add 224.0.0.0/4 dev wire");
    let _daemon = device.starts_with("usnetd").then(|| bed.daemon());
    bed.server.inside(|| {
        let stack = build_stack(
            &bed,
            &format!("{device},address={OWN}/24,address=2001:db8::77/64"),
        );
        let ours = bind(&stack, "[::]:5000");
        for to in [at(OWN, 5000), "[2001:db8::77]:5000".parse().unwrap()] {
            exchange(&ours, &bed.client, to);
        }
        ours.join_multicast_v4(&GROUPS[0].parse().unwrap(), &Ipv4Addr::UNSPECIFIED)
            .unwrap();
        ours.join_multicast_v6(&GROUPS[1].parse().unwrap(), 0)
            .unwrap();
        for (group, client) in GROUPS.into_iter().zip(CLIENT) {
            wait_until("the bridge to hear of it", || {
                middle.run("bridge mdb").contains(group)
            });
            bed.client
                .udp(at(client, 0))
                .send_to(b"group", (group, 5000))
                .unwrap();
            assert_eq!(
                ours.recv_from(&mut [0; 9]).unwrap().1.ip().to_canonical(),
                client
            );
        }
    });
}

pub(crate) fn a_connected_udp_socket_outlives_its_daemon() {
    let bed = Testbed::new(Setup::PACKET);
    let (mut daemon, theirs) = (bed.daemon(), bed.client.udp(at(CLIENT[0], 7)));
    bed.server.inside(|| {
        let ours = bind(&build_stack(&bed, "usnetd"), "0.0.0.0:5000");
        ours.connect(at(CLIENT[0], 7)).unwrap();
        daemon.stop(Signal::SIGTERM);
        theirs
            .send_to(b"for the kernel", at(SERVER[0], 5000))
            .unwrap();
        let _daemon = bed.daemon();
        wait_until("the claim", || bed.status().claims == 1);
        theirs.send_to(b"in", at(SERVER[0], 5000)).unwrap();
        assert_eq!(ours.recv(&mut [0; 99]).unwrap(), 2);
        ours.send(b"out").unwrap();
        assert_eq!(theirs.recv(&mut [0; 9]).unwrap(), 3);
    });
}

pub(crate) fn a_datagram_that_is_sent_just_before_the_exit_arrives() {
    let bed = Testbed::new(Setup::PACKET);
    let _daemon = bed.daemon();
    for (client, thread) in CLIENT
        .into_iter()
        .flat_map(|it| [(at(it, 7), "true"), (at(it, 8), "false")])
    {
        let (theirs, mut command) = (
            bed.client.udp(client),
            bed.command("service_usnet", &format!("udp-send {client}")),
        );
        bed.server
            .spawn(command.env("USNET_SOCKETS_THREAD", thread))
            .success();
        assert_eq!(theirs.recv(&mut [0; 9]).unwrap(), 4);
    }
}

pub(crate) fn a_port_is_shared_between_endpoints_and_taken_over_from_the_kernel() {
    let bed = Testbed::new(Setup::PACKET);
    let (_daemon, here) = (bed.daemon(), at(SERVER[0], 5000));
    let peers: Vec<_> = (1..=16)
        .map(|port| bed.client.udp(at(CLIENT[0], port)))
        .collect();
    let round_trip = |peer: &std::net::UdpSocket, send: &dyn Fn(SocketAddr), receive: &dyn Fn()| {
        send(peer.local_addr().unwrap());
        peer.recv(&mut [0])
            .and_then(|_| peer.send_to(b"x", here))
            .unwrap();
        receive();
    };
    let kernels = bed.server.udp(here);
    round_trip(&peers[0], &|to| _ = kernels.send_to(b"x", to), &|| {
        _ = kernels.recv(&mut [0]).unwrap()
    });
    drop(kernels);
    wait_until("the port to be free", || {
        !bed.server.run("ss --udp --all --numeric").contains(":5000")
    });

    bed.server.inside(|| {
        let sharers = [(); 2].map(|()| {
            let socket = build_stack(&bed, "usnetd").udp_v4().unwrap();
            socket
                .set_reuse_port(true)
                .and_then(|()| socket.bind(here))
                .unwrap()
        });
        let ours = &sharers[0];
        ours.set_read_timeout(Some(TIMEOUT)).unwrap();
        for peer in &peers {
            let send = |to| _ = ours.connect(to).and_then(|()| ours.send(b"x")).unwrap();
            round_trip(peer, &send, &|| _ = ours.recv(&mut [0]).unwrap());
        }
    });
}
