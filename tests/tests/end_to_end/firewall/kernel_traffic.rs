//! The kernel's own traffic through the switch: existing connections, ICMP errors, fragments and
//! loss.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};

use usnet_tests::pattern::pattern;
use usnet_tests::rig::{CLIENT, Host, SERVER, Setup, Testbed, wait_until};

use crate::support::{
    add_host_behind_router, assert_reset, at, echo, finish_echo, open_echo, ping,
};

fn udp_pair(near: &Host, far: &Host, to: IpAddr) -> (UdpSocket, UdpSocket, SocketAddr) {
    let (far, near) = (far.udp(at(to, 0)), near.udp("[::]:0".parse().unwrap()));
    near.send_to(b"?", far.local_addr().unwrap()).unwrap();
    let (_, asker) = far.recv_from(&mut [0]).unwrap();
    (near, far, asker)
}

fn assert_arrives(from: &UdpSocket, to: SocketAddr, at: &UdpSocket, len: usize) {
    let (sent, mut received) = (pattern(len), vec![0; len + 1]);
    from.send_to(&sent, to).unwrap();
    assert_eq!(at.recv(&mut received).unwrap(), len);
    assert!(received[..len] == sent);
}

pub(crate) fn connections_from_before_the_start_carry_on(setup: Setup) {
    let bed = Testbed::new(setup);
    let _sshd = bed.kernel_service(&bed.server, "[::]:22");
    let idle = SERVER.map(|server| open_echo(&bed.client, at(server, 22)));
    idle.iter().for_each(ping);
    let datagrams = CLIENT.map(|client| udp_pair(&bed.server, &bed.client, client));
    for (near, far, _) in &datagrams {
        near.connect(far.local_addr().unwrap()).unwrap();
    }
    let busy = open_echo(&bed.client, at(SERVER[0], 22));
    let _daemon = std::thread::scope(|scope| {
        let start = scope.spawn(|| bed.daemon());
        while !start.is_finished() {
            ping(&busy);
        }
        start.join().unwrap()
    });
    // The peer sends first, so the switch cannot have learned these flows from outgoing packets.
    for stream in idle.iter().chain([&busy]) {
        finish_echo(stream, 1_000_000);
    }
    for (near, far, asker) in &datagrams {
        assert_arrives(far, *asker, near, 100);
    }
    let error = bed.client.connect(at(SERVER[0], 22)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
}

pub(crate) fn a_containers_translated_connections_are_adopted_from_conntrack() {
    let (bed, container) = (Testbed::new(Setup::PACKET), Host::default());
    bed.server.add_veth(&container, "inner", 1);
    bed.server.run("ip address add 203.0.113.1/24 dev inner");
    container.run("ip address add 203.0.113.2/24 dev inner");
    container.run("ip route add default via 203.0.113.1");
    bed.server.sysctl("ipv4/ip_forward", "1");
    let commands = [
        "add table ip nat",
        "add chain ip nat out { type nat hook postrouting priority 100; }",
        "add rule ip nat out oifname wire masquerade",
        "add chain ip nat in { type nat hook prerouting priority -100; }",
        "add rule ip nat in iifname wire tcp dport 8080 dnat to 203.0.113.2:80",
    ];
    bed.server.run(&format!("nft {}", commands.join("; ")));
    let _published = bed.kernel_service(&container, "0.0.0.0:80");
    let incoming = open_echo(&bed.client, at(SERVER[0], 8080));
    ping(&incoming);
    let listener = bed
        .client
        .inside(|| TcpListener::bind(at(CLIENT[0], 443)))
        .unwrap();
    let mut outgoing = container.connect(at(CLIENT[0], 443)).unwrap();
    let (mut accepted, _) = listener.accept().unwrap();
    // This socket is not connected, like WireGuard's.
    let (near, far, asker) = udp_pair(&bed.server, &bed.client, CLIENT[0]);
    // This socket has received but never replied, so its flow must not be adopted.
    let unasked = bed.server.udp(at(SERVER[0], 53));
    assert_arrives(&far, at(SERVER[0], 53), &unasked, 1);

    let _daemon = bed.daemon();
    finish_echo(&incoming, 1_000_000);
    accepted.write_all(b"news").unwrap();
    outgoing.read_exact(&mut [0; 4]).unwrap();
    far.send_to(b"?", at(SERVER[0], 53)).unwrap();
    assert_arrives(&far, asker, &near, 100);
    unasked.set_nonblocking(true).unwrap();
    assert!(unasked.recv(&mut [0]).is_err());
    let _peer = bed.kernel_service(&bed.client, "0.0.0.0:80");
    echo(&container, at(CLIENT[0], 80), 1_000_000);
}

pub(crate) fn a_fragmented_ipv6_reply_reaches_a_container_through_nat() {
    let (bed, container) = (Testbed::new(Setup::PACKET), Host::default());
    let _daemon = bed.daemon();
    bed.server.add_veth(&container, "inner", 1);
    bed.server.sysctl("ipv6/conf/all/forwarding", "1");
    bed.server.run("ip address add 2001:db8:1::1/64 dev inner");
    container.run("ip address add 2001:db8:1::2/64 dev inner");
    container.run("ip route add default via 2001:db8:1::1");
    let chain = "add chain ip6 nat out { type nat hook postrouting priority 100; }";
    bed.server.run(&format!(
        "nft add table ip6 nat; {chain}; add rule ip6 nat out oifname wire masquerade"
    ));
    let (near, far, asker) = udp_pair(&container, &bed.client, CLIENT[1]);
    assert_arrives(&far, asker, &near, 5000);
}

pub(crate) fn an_idle_socket_keeps_its_flow_when_others_have_expired() {
    let bed = Testbed::new(Setup::PACKET);
    let _daemon = bed.daemon();
    let (connected, far, asker) = udp_pair(&bed.server, &bed.client, CLIENT[0]);
    connected.connect(far.local_addr().unwrap()).unwrap();
    let (_loose, late, gone) = udp_pair(&bed.server, &bed.client, CLIENT[0]);
    wait_until("the other flow to expire", || {
        bed.control().status().unwrap().flows < 2
    });
    assert_arrives(&far, asker, &connected, 100);
    late.connect(gone).unwrap();
    late.send(b"late").unwrap();
    assert_eq!(
        late.recv(&mut [0]).unwrap_err().kind(),
        ErrorKind::ConnectionRefused
    );
}

pub(crate) fn the_kernel_gets_icmp_errors_for_a_small_mtu_and_a_closed_port() {
    let bed = Testbed::new(Setup::PACKET);
    let (far, addresses) = add_host_behind_router(&bed);
    let (_daemon, _peer) = (bed.daemon(), bed.kernel_service(&far, "[::]:80"));
    for address in addresses {
        bed.client
            .run(&format!("ip route add {address} dev beyond mtu lock 1300"));
        echo(&bed.server, at(address, 80), 1_000_000);
        assert!(
            bed.server
                .run(&format!("ip route get {address}"))
                .contains("mtu 1300")
        );
        let socket = bed.server.udp("[::]:0".parse().unwrap());
        socket.connect(at(address, 53)).unwrap();
        socket.send(b"?").unwrap();
        assert_eq!(
            socket.recv(&mut [0]).unwrap_err().kind(),
            ErrorKind::ConnectionRefused
        );
        let mut short = bed.server.start(&format!("ping -n -c1 -t1 -W60 {address}"));
        short.wait_for_text("exceeded");
    }
    assert!(
        bed.server
            .run(&format!("ping -n -c1 -R -W60 {}", addresses[0]))
            .contains("RR:")
    );
}

pub(crate) fn fragmented_datagrams_pass_in_both_directions(setup: Setup) {
    let bed = Testbed::new(setup);
    let _daemon = bed.daemon();
    for (server, client) in SERVER.into_iter().zip(CLIENT) {
        let (near, far, asker) = udp_pair(&bed.server, &bed.client, client);
        for len in [1473, 20_000, 65_507] {
            assert_arrives(&near, far.local_addr().unwrap(), &far, len);
            assert_arrives(&far, asker, &near, len);
        }
        bed.server.run(&format!("ping -c1 -s9000 -W60 {client}"));
        bed.client.run(&format!("ping -c1 -s9000 -W60 {server}"));
    }
    // netmap's host rings cannot carry long frames, so the switch fragments again and the kernel
    // reassembles.
    let joined = ["IpReasmReqds", "Ip6ReasmReqds"].map(|name| bed.server.counter(name) > 0);
    assert_eq!(joined, [setup.backend == "netmap"; 2]);
}

pub(crate) fn a_lossy_connection_stays_within_its_tracked_windows() {
    let (bed, middle) = Testbed::bridged(Setup::PACKET);
    let (_daemon, _peer) = (bed.daemon(), bed.kernel_service(&bed.client, "[::]:80"));
    middle.set_tcp_loss(20);
    for (scaling, client) in ["1", "0"].into_iter().zip(CLIENT) {
        bed.client.sysctl("ipv4/tcp_window_scaling", scaling);
        echo(&bed.server, at(client, 80), 5_000_000);
    }
    assert!(bed.server.counter("TcpRetransSegs") > 10);
    // A segment that was overtaken by a whole window is rightly dropped.
    let status = bed.status();
    let (dropped, all) = (
        status.dropped["out_of_window"],
        status.frames["nic"].received,
    );
    assert!(dropped * 100 < all, "{dropped} of {all}");
}

pub(crate) fn one_tuple_can_be_reused_for_successive_connections() {
    let bed = Testbed::new(Setup::PACKET);
    let listener = bed
        .client
        .inside(|| TcpListener::bind(at(CLIENT[0], 80)))
        .unwrap();
    let _daemon = bed.daemon();
    bed.server.sysctl("ipv4/ip_local_port_range", "40000 40000");
    for _ in 0..20 {
        let connect = || bed.server.connect(at(CLIENT[0], 80)).ok();
        let mut stream = usnet_tests::rig::wait_for("the tuple", connect);
        // The peer closes first, and so is the one in TIME-WAIT.
        listener.accept().unwrap().0.write_all(b"hello").unwrap();
        assert_eq!(stream.read_to_end(&mut Vec::new()).unwrap(), 5);
    }
    assert_eq!(bed.control().status().unwrap().flows, 1);
}

pub(crate) fn ports_are_opened_by_range_and_source() {
    let bed = Testbed::new(Setup::PACKET);
    let (far, _) = add_host_behind_router(&bed);
    let _servers =
        ["[::]:22", "[::]:8001", "[::]:8003"].map(|port| bed.kernel_service(&bed.server, port));
    let _daemon =
        bed.daemon_with("--allow-kernel tcp:22@198.51.100.0/24,TCP:22@2001:db8::2,tcp:8000-8002");
    for server in SERVER {
        for (host, port) in [(&bed.client, 22), (&bed.client, 8001), (&far, 8001)] {
            echo(host, at(server, port), 1000);
        }
        for (host, port) in [(&far, 22), (&bed.client, 8003)] {
            assert_eq!(
                host.connect(at(server, port)).unwrap_err().kind(),
                ErrorKind::ConnectionRefused
            );
        }
    }
}

pub(crate) fn the_switch_answers_pings_closed_ports_and_a_dead_service(setup: Setup) {
    let bed = Testbed::new(setup);
    let (_daemon, service) = (bed.daemon(), bed.service("serve [::]:80"));
    let streams = SERVER.map(|server| open_echo(&bed.client, at(server, 80)));
    streams.iter().for_each(ping);
    drop(service);
    wait_until("its end", || bed.status().endpoints == 0);
    for (server, stream) in SERVER.into_iter().zip(streams) {
        assert_reset(&stream);
        assert_eq!(
            bed.client.connect(at(server, 81)).unwrap_err().kind(),
            ErrorKind::ConnectionRefused
        );
        let socket = bed.client.udp("[::]:0".parse().unwrap());
        socket.connect(at(server, 53)).unwrap();
        socket.send(b"?").unwrap();
        assert_eq!(
            socket.recv(&mut [0]).unwrap_err().kind(),
            ErrorKind::ConnectionRefused
        );
        bed.client.run(&format!("ping -c1 -W60 {server}"));
    }
    let counters = [
        "TcpInSegs",
        "IcmpInMsgs",
        "Icmp6InEchos",
        "UdpNoPorts",
        "Udp6NoPorts",
    ];
    assert_eq!(counters.map(|name| bed.server.counter(name)), [0; 5]);
    assert!(bed.status().answered >= 6);
}
