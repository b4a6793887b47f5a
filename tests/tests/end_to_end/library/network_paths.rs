//! The library against Linux, over paths with loss, a small MTU, a dead host or a changed next hop.

use std::io::Write;

use usnet_tests::pattern::check_blocks;
use usnet_tests::rig::{CLIENT, SERVER, Setup, Testbed, number_after};

use crate::support::{add_host_behind_router, at, echo, finish_echo, open_echo, ping};

pub(crate) fn streams_cross_a_lossy_link_whatever_options_linux_has() {
    let (bed, middle) = Testbed::bridged(Setup::PACKET);
    let (_daemon, _service) = (bed.daemon(), bed.service("serve [::]:80"));
    let _peer = bed.kernel_service(&bed.client, "[::]:80");
    middle.set_tcp_loss(20);
    for (options, len) in [("1", 5_000_000), ("0", 500_000)] {
        for name in ["ipv4/tcp_sack", "ipv4/tcp_window_scaling"] {
            bed.client.sysctl(name, options);
        }
        echo(&bed.client, at(SERVER[0], 80), len);
        bed.start(
            "service_usnet",
            &format!("echo {} {len} 1 1", at(CLIENT[1], 80)),
        )
        .success();
    }
    // Linux has recovered using our SACK blocks, and has queued segments behind gaps that we
    // filled.
    for name in ["TcpExtTCPSackRecovery", "TcpExtTCPOFOQueue"] {
        assert!(bed.client.counter(name) > 10, "{name}");
    }
    assert_eq!(bed.server.tcp_segments(), 0);
}

pub(crate) fn ecn_marks_are_echoed_and_heeded_in_both_directions() {
    let (bed, middle) = Testbed::bridged(Setup::PACKET);
    for host in [&bed.server, &bed.client] {
        host.sysctl("ipv4/tcp_ecn", "1");
    }
    let (_daemon, _service) = (bed.daemon(), bed.service("serve [::]:80"));
    let _peer = bed.kernel_service(&bed.client, "[::]:80");
    middle.run(
        "nft add table netdev marks; add counter netdev marks reactions; \
         add chain netdev marks both { type filter hook ingress devices = { left, right } priority 0; }; \
         add rule netdev marks both iif left tcp flags & (cwr | syn) == cwr counter name reactions; \
         add rule netdev marks both ip ecn ect0 numgen inc mod 50 0 ip ecn set ce; \
         add rule netdev marks both ip6 ecn ect0 numgen inc mod 50 0 ip6 ecn set ce",
    );
    // What Linux has had echoed, and how often we have said that we slowed down.
    let counts = || {
        let reactions = middle.nft_counter("netdev marks reactions");
        [bed.client.counter("TcpExtTCPDeliveredCE"), reactions]
    };
    echo(&bed.client, at(SERVER[0], 80), 2_000_000);
    let accepting = counts();
    bed.start(
        "service_usnet",
        &format!("echo {} 2000000 1 1", at(CLIENT[1], 80)),
    )
    .success();
    for (accepting, both) in accepting.into_iter().zip(counts()) {
        assert!(0 < accepting && accepting < both, "{accepting}, {both}");
    }
}

pub(crate) fn the_path_mtu_is_found_with_and_without_icmp() {
    let bed = Testbed::new(Setup::PACKET);
    let (far, _) = add_host_behind_router(&bed);
    bed.client.run("ip link set beyond mtu 1300");
    let (_daemon, _service) = (bed.daemon(), bed.service("serve [::]:80"));
    for black_hole in [false, true] {
        if black_hole {
            let chain = "add chain inet mute out { type filter hook output priority 0; }";
            let rule = "add rule inet mute out";
            bed.client.run(&format!(
                "nft add table inet mute; {chain}; {rule} icmp type destination-unreachable drop; {rule} icmpv6 type packet-too-big drop"
            ));
        }
        // The headers include the timestamp option.
        for (address, headers) in SERVER.into_iter().zip([52, 72]) {
            let mut stream = far.connect(at(address, 80)).unwrap();
            stream.write_all(b"P").unwrap();
            assert!(check_blocks(&stream, |total| total < 20_000_000).unwrap() >= 20_000_000);
            let view = far.run(&format!(
                "ss --tcp --info state established src {}",
                stream.local_addr().unwrap()
            ));
            let mtu = number_after::<usize>(" rcvmss:", &view) + headers;
            // Without ICMP, the MTU search ends early if a probe is reordered and so seems lost.
            assert!(
                (if black_hole { 1100 } else { 1300 }..=1300).contains(&mtu),
                "{view}"
            );
        }
    }
    assert_eq!(
        bed.server.counter("IcmpInMsgs") + bed.server.counter("Icmp6InPktTooBigs"),
        0
    );
}

pub(crate) fn a_host_that_is_down_is_unreachable() {
    let bed = Testbed::new(Setup::PACKET);
    let _far = add_host_behind_router(&bed);
    let _daemon = bed.daemon();
    // Two hosts on the local link, and two behind the router, which sends ICMP errors.
    let peers = [
        "198.51.100.9:80",
        "[2001:db8::9]:80",
        "203.0.113.9:80",
        "[2001:db8:1::9]:80",
    ];
    for mut program in peers.map(|peer| bed.start("service_usnet", &format!("addresses {peer}"))) {
        let error = program.failure();
        assert!(error.contains("HostUnreachable"), "{error}");
    }
}

pub(crate) fn a_neighbour_that_changes_its_ethernet_address_is_followed() {
    let bed = Testbed::new(Setup::PACKET);
    let (far, _) = add_host_behind_router(&bed);
    // By default the kernel would take most of a minute to notice.
    for version in ["ipv4", "ipv6"] {
        let set = |name, value| {
            bed.server
                .sysctl(&format!("{version}/neigh/wire/{name}"), value)
        };
        set("base_reachable_time_ms", "500");
        set("delay_first_probe_time", "1");
        set("retrans_time_ms", "100");
    }
    let (_daemon, _service) = (bed.daemon(), bed.service("serve [::]:80"));
    let streams = SERVER.map(|address| open_echo(&far, at(address, 80)));
    streams.iter().for_each(ping);
    // With static entries the router sends no ARP or neighbour solicitation that would reveal its
    // new address.
    let mac = bed
        .status()
        .interface
        .mac
        .map(|byte| format!("{byte:02x}"))
        .join(":");
    bed.client.run("ip link set wire address 02:00:00:00:00:99");
    for address in SERVER {
        bed.client.run(&format!(
            "ip neighbour replace {address} lladdr {mac} dev wire"
        ));
    }
    streams
        .iter()
        .for_each(|stream| finish_echo(stream, 100_000));
}
