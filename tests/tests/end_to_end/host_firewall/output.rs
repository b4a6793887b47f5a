//! Netfilter's rules for outgoing packets.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};

use usnet_tests::rig::{CLIENT, Process, SECOND, SERVER, Setup, TIMEOUT, Testbed, wait_until};

use super::nft;
use crate::support::{UdpEchoServer, assert_has, at, build_stack};

const RULES: &str = "
    table inet host {
        chain input {
            type filter hook input priority 0; policy drop
            ct state established,related accept
            meta l4proto ipv6-icmp accept
        }
        chain output {
            type filter hook output priority 0
            th dport 1001 drop
            tcp dport 1002 reject with tcp reset
            tcp dport 1003 reject
            tcp dport 1004 meta skuid 4001 reject
            tcp dport 1005 meta skuid != 4001 reject
            tcp dport 1006 meta skgid 4000 reject
        }
    }";

const NAT: &str = "
    table inet host {
        chain output {
            type nat hook output priority -100
            tcp dport 1000 dnat ip to 198.51.100.2:2000
            tcp dport 1000 dnat ip6 to [2001:db8::2]:2000
        }
        chain source {
            type nat hook postrouting priority 100
            meta l4proto tcp snat ip to 198.51.100.7:5000-5999
            meta l4proto tcp snat ip6 to [2001:db8::7]:5000-5999
        }
    }";

fn start_connect(bed: &Testbed, program: &str, to: SocketAddr) -> Process {
    (bed.server).spawn(&mut bed.command_as((4001, 4000), program, &format!("addresses {to}")))
}

pub(crate) fn nftables_decides_as_for_the_kernels_sockets(setup: Setup) {
    let bed = Testbed::new(setup);
    nft(&bed.server, RULES);
    bed.server.sysctl("ipv6/icmp/ratelimit", "0");
    let _servers =
        [1000, 1005].map(|port| bed.kernel_service(&bed.client, &format!("[::]:{port}")));
    let listen = |port| {
        bed.client
            .inside(|| TcpListener::bind(format!("[::]:{port}")))
            .unwrap()
    };
    let forbidden = [1001, 1002, 1003, 1004, 1006].map(listen);
    let test = |program| {
        let mut dropped = CLIENT.map(|client| start_connect(&bed, program, at(client, 1001)));
        for client in CLIENT {
            let mut all = [1000, 1005, 1002, 1003, 1004, 1006]
                .map(|port| start_connect(&bed, program, at(client, port)));
            let (allowed, rejected) = all.split_at_mut(2);
            allowed.iter_mut().for_each(|it| drop(it.success()));
            (rejected.iter_mut()).for_each(|it| assert_has(&it.failure(), &["ConnectionRefused"]));
        }
        assert!(dropped.iter_mut().all(Process::is_running));
    };
    test("service_kernel");
    let _daemon = bed.daemon_with("--allow-group 4000");
    test("service_usnet");
    for listener in forbidden {
        listener.set_nonblocking(true).unwrap();
        assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    }

    // The answer to a datagram passes the input rules as established.
    let (_echo_server, blocked) = (
        UdpEchoServer::on(&bed.client, 1000),
        bed.client.udp("[::]:1001".parse().unwrap()),
    );
    let ours = bed
        .server
        .inside(|| build_stack(&bed, "usnetd").bind_udp("[::]:0"))
        .unwrap();
    ours.set_read_timeout(Some(TIMEOUT)).unwrap();
    for client in CLIENT {
        ours.send_to(b"no", at(client, 1001)).unwrap();
        (1..=20).for_each(|number| drop(ours.send_to(&[number], at(client, 1000))));
        for number in 1..=20 {
            let mut answer = [0; 99];
            assert_eq!((ours.recv(&mut answer).unwrap(), answer[0]), (1, number));
        }
    }
    blocked.set_nonblocking(true).unwrap();
    assert_eq!(
        blocked.recv(&mut [0]).unwrap_err().kind(),
        ErrorKind::WouldBlock
    );
    wait_until("the count", || bed.status().dropped["host_firewall"] >= 10);
}

pub(crate) fn nat_applies_to_a_services_outgoing_connections(setup: Setup) {
    let bed = Testbed::new(setup);
    for (second, bits) in SECOND.into_iter().zip(["24", "64 nodad preferred_lft 0"]) {
        bed.server
            .run(&format!("ip address add {second}/{bits} dev wire"));
    }
    nft(&bed.server, NAT);
    let _server = bed.kernel_service(&bed.client, "[::]:2000");
    let test = |program| {
        for version in 0..2 {
            let target = at(CLIENT[version], 1000);
            let report = bed.start(program, &format!("addresses {target}")).success();
            let ends = report
                .split_whitespace()
                .map(|it| it.parse::<SocketAddr>().unwrap());
            let ends = Vec::from_iter(ends.map(|it| (it.ip().to_canonical(), it.port() / 1000)));
            assert_eq!(
                (ends[0], ends[1].0),
                ((CLIENT[version], 1), SERVER[version])
            );
            assert_eq!(ends[2..], [(CLIENT[version], 2), (SECOND[version], 5)]);
            bed.start(program, &format!("echo {target} 1000000 4 1"))
                .success();
        }
    };
    test("service_kernel");
    let _daemon = bed.daemon();
    test("service_usnet");
}

pub(crate) fn a_datagram_leaves_though_its_socket_has_closed_meanwhile() {
    let bed = Testbed::new(Setup::PACKET);
    nft(&bed.server, RULES);
    let (_daemon, to) = (bed.daemon(), at(CLIENT[0], 514));
    let theirs = bed.client.udp(to);
    bed.server.inside(|| {
        let stack = build_stack(&bed, "usnetd");
        for number in 0..200 {
            let ours = stack.bind_udp("0.0.0.0:0").unwrap();
            ours.send_to(&[number], to).unwrap();
            // The first datagram waits for ARP, so its socket must stay open.
            let _kept = (number == 0).then_some(ours);
            let mut received = [0];
            theirs.recv(&mut received).unwrap();
            assert_eq!(received, [number]);
        }
    });
}
