//! The operator's qdiscs and tunnels work as they did before usnetd.

use usnet_tests::rig::{CLIENT, SERVER, Setup, Testbed, number_after};

use super::site::{default_testbed, on_both_stacks, sh};
use crate::support::{at, echo};

const LEN: usize = 1_000_000;

pub(super) fn the_qdisc_gets_all_traffic_with_the_kernels_marks_and_priorities(setup: Setup) {
    on_both_stacks(
        || Testbed::new(setup),
        |site| {
            // The rules run only for the kernel's own sockets, on ports 81 and 82. The filter
            // matches the mark 7, in classic BPF because not every kernel has `fw`.
            let classes = "tc qdisc add dev wire root handle 1: htb default 80
                for port in 80 81 82; do tc class add dev wire parent 1: classid 1:$port htb rate 1gbit quantum 60000; done
                tc qdisc add dev wire parent 1:80 tbf rate 200mbit burst 100k limit 2m
                tc filter add dev wire parent 1: prio 5 bpf classid 1:82 \\
                    bytecode '4,32 0 0 4294963220,21 0 1 7,6 0 0 4294967295,6 0 0 0'
                nft 'add table inet t; add chain inet t c { type filter hook postrouting priority 0; }
                    add rule inet t c tcp sport 81 meta priority set 1:81
                    add rule inet t c tcp sport 82 meta mark set 7'";
            sh(&site.bed.server, classes);
            site.take_over("--allow-kernel tcp:81-82");
            let bed = &site.bed;
            let _kernels =
                [81, 82].map(|it| bed.kernel_service(&bed.server, &format!("[::]:{it}")));
            let _service = site.answer("[::]:80".parse().unwrap());
            for (port, address) in (80..=82).flat_map(|port| SERVER.map(|it| (port, it))) {
                let report = || {
                    bed.server
                        .run(&format!("tc -s class show dev wire classid 1:{port}"))
                };
                let before: usize = number_after("Sent", &report());
                echo(&bed.client, at(address, port), LEN);
                let sent = number_after::<usize>("Sent", &report()) - before;
                assert!(sent > LEN, "{sent} bytes from {address} port {port}");
            }
        },
    );
}

pub(super) fn the_kernels_tcp_crosses_a_tunnel_in_large_segments(setup: Setup) {
    for (outer, checksum) in [(0, "noudpcsum"), (0, "udpcsum"), (1, "")] {
        let bed = Testbed::new(setup);
        for (host, number, remote) in [(&bed.server, 1, CLIENT), (&bed.client, 2, SERVER)] {
            let tunnel = format!(
                "ip link add tunnel up mtu 1400 type vxlan id 1 remote {} dstport 4789 {checksum}
                ip address add 192.0.2.{number}/24 dev tunnel
                ip address add 2001:db8:2::{number}/64 dev tunnel nodad",
                remote[outer]
            );
            sh(host, &tunnel);
        }
        let _daemon = bed.daemon_with("--allow-kernel udp:4789");
        let _service = bed.kernel_service(&bed.server, "[::]:80");
        for inner in ["192.0.2.1:80", "[2001:db8:2::1]:80"] {
            echo(&bed.client, inner.parse().unwrap(), 4 * LEN);
        }
        let dropped = bed.status().dropped;
        assert_eq!(
            [
                dropped["malformed"],
                dropped["bad_offload"],
                dropped["bad_checksum"]
            ],
            [0; 3]
        );
        for counter in ["TcpInCsumErrors", "UdpInCsumErrors", "Udp6InCsumErrors"] {
            assert_eq!(
                [&bed.server, &bed.client].map(|it| it.counter(counter)),
                [0; 2]
            );
        }
    }
}

pub(super) fn the_kernels_esp_passes_and_netem_delays_it() {
    on_both_stacks(default_testbed, |site| {
        let (server, client) = (SERVER[0], CLIENT[0]);
        let keys = "proto esp spi 7 mode transport enc cbc\\(aes\\) 0123456789abcdef";
        for (host, ends) in [
            (&site.bed.server, [server, client]),
            (&site.bed.client, [client, server]),
        ] {
            for (direction, [from, to]) in [("out", ends), ("in", [ends[1], ends[0]])] {
                let flow = format!("src {from} dst {to}");
                let policy = format!("ip xfrm policy add {flow} dir {direction} tmpl proto esp");
                sh(host, &format!("ip xfrm state add {flow} {keys}; {policy}"));
            }
        }
        site.bed
            .server
            .run("tc qdisc add dev wire root netem delay 5ms");
        site.take_over("--allow-kernel esp");
        let _service = site.bed.kernel_service(&site.bed.server, "0.0.0.0:81");
        echo(&site.bed.client, at(server, 81), 50_000);
        let sent: usize = number_after(
            "Sent",
            &site.bed.server.run("tc -s qdisc show dev wire root"),
        );
        assert!(sent > 50_000, "{sent}");
    });
}
