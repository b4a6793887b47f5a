//! Interfaces, addresses and routes change while the daemon and a service run.

use std::io::{ErrorKind, Write};
use std::net::IpAddr;

use nix::sys::signal::Signal;
use usnet_packet::TcpFlags;
use usnet_testkit::frames::{Sample, reshape};
use usnet_tests::pattern::check_blocks;
use usnet_tests::port_scan::PortScan;
use usnet_tests::rig::{
    CLIENT, Host, Injector, Process, SERVER, Setup, Testbed, number_after, wait_until,
};

use crate::support::{at, echo, finish_echo, open_echo, ping, serve_on};

fn on_both(bed: &Testbed, line: &str) {
    for host in [&bed.server, &bed.client] {
        host.run(line);
    }
}

/// Asserts that the service is reachable, the kernel can connect out, and the kernel's port is
/// closed.
fn assert_switched(bed: &Testbed, server: IpAddr, client: IpAddr) {
    let _servers = [(&bed.server, "[::]:22"), (&bed.client, "[::]:80")]
        .map(|(host, port)| bed.kernel_service(host, port));
    let before = bed.server.tcp_segments();
    echo(&bed.client, at(server, 80), 1_000_000);
    assert_eq!(
        bed.client.connect(at(server, 22)).unwrap_err().kind(),
        ErrorKind::ConnectionRefused
    );
    bed.start(
        "service_usnet",
        &format!("echo {} 1000000 1 1", at(client, 80)),
    )
    .success();
    assert!(bed.server.tcp_segments() - before < 5);
    echo(&bed.server, at(client, 80), 1_000_000);
}

pub(crate) fn connections_outlast_a_link_that_goes_down_and_a_new_ethernet_address(setup: Setup) {
    let bed = Testbed::new(setup);
    let (_daemon, _service) = (bed.daemon(), bed.service("serve [::]:80"));
    let stream = open_echo(&bed.client, at(SERVER[0], 80));
    for host in [&bed.server, &bed.client] {
        ping(&stream);
        host.run("ip link set wire down");
        host.run("ip link set wire up");
    }
    ping(&stream);
    bed.server.run("ip link set wire address 02:00:00:00:00:09");
    wait_until("the address", || {
        bed.status().interface.mac == [2, 0, 0, 0, 0, 9]
    });
    bed.client.run("ip neighbour flush dev wire");
    finish_echo(&stream, 1_000_000);
    assert_switched(&bed, SERVER[0], CLIENT[0]);
}

pub(crate) fn the_mtu_rises_to_9000_and_falls(setup: Setup) {
    let bed = Testbed::new(setup);
    let (_daemon, _service) = (bed.daemon(), bed.service("serve [::]:80"));
    bed.client.run("ethtool -K wire tso off gso off");
    let set = |mtu| {
        on_both(&bed, &format!("ip link set wire mtu {mtu}"));
        wait_until("the MTU", || bed.status().interface.mtu == mtu);
    };
    let early = open_echo(&bed.client, at(SERVER[0], 80));
    set(9000);
    // The service learns the new MTU shortly after the daemon.
    wait_until("jumbo frames", || {
        let mut stream = bed.client.connect(at(SERVER[0], 80)).unwrap();
        stream.write_all(b"P").unwrap();
        check_blocks(&stream, |total| total < 1_000_000).unwrap();
        let view = bed.client.run(&format!(
            "ss --tcp --info state established src {}",
            stream.local_addr().unwrap()
        ));
        number_after::<usize>(" rcvmss:", &view) == 8948
    });
    for (server, client) in SERVER.into_iter().zip(CLIENT) {
        bed.server
            .run(&format!("ping -c1 -W60 -Mdo -s8952 {client}"));
        bed.client
            .run(&format!("ping -c1 -W60 -Mdo -s8952 {server}"));
    }
    assert_switched(&bed, SERVER[1], CLIENT[1]);
    let jumbo = open_echo(&bed.client, at(SERVER[0], 80));
    set(1300);
    for stream in [early, jumbo] {
        finish_echo(&stream, 1_000_000);
    }
}

pub(crate) fn new_queues_are_served(setup: Setup) {
    let bed = Testbed::new(Setup { queues: 4, ..setup });
    on_both(&bed, "ethtool -L wire rx 1 tx 1");
    let (_daemon, _service) = (bed.daemon(), bed.service("serve [::]:80"));
    let early = open_echo(&bed.client, at(SERVER[0], 80));
    // Add receive queues first, or the peer would send to queues that do not exist.
    for change in ["rx 4", "tx 4"] {
        on_both(&bed, &format!("ethtool -L wire {change}"));
    }
    (0..32).for_each(|_| echo(&bed.client, at(SERVER[0], 80), 1000));
    finish_echo(&early, 100_000);
    assert_eq!(
        bed.status().queues,
        if setup.backend == "xdp" { 4 } else { 1 }
    );
    bed.client.run("ethtool -L wire tx 2");
    // Linux refuses to remove a queue that an AF_XDP socket is bound to.
    let fewer = bed.server.start("ethtool -L wire rx 2").wait();
    assert_eq!(fewer.success(), setup.backend != "xdp");
    (0..32).for_each(|_| echo(&bed.client, at(SERVER[0], 80), 1000));
    assert_switched(&bed, SERVER[0], CLIENT[0]);
}

fn add_addresses(bed: &Testbed, devices: [&str; 2], network: &str) {
    for ((host, number), device) in [(&bed.server, 1), (&bed.client, 2)]
        .into_iter()
        .zip(devices)
    {
        host.run(&format!(
            "ip address add {network}.{number}/24 dev {device}"
        ));
    }
}

pub(crate) fn an_interface_disappears_and_comes_back(setup: Setup) {
    let bed = Testbed::new(setup);
    bed.server.add_veth(&bed.client, "second", 1);
    add_addresses(&bed, ["second"; 2], "203.0.113");
    if setup.backend == "netmap" {
        bed.client.run("ethtool -K second tx off tso off gso off");
    }
    let (mut daemon, _service) = (
        bed.daemon_with("--interface second"),
        bed.service("serve [::]:80"),
    );
    let [stays, moves] =
        [[203, 0, 113, 1].into(), SERVER[0]].map(|server| open_echo(&bed.client, at(server, 80)));
    ping(&moves);

    bed.server.run("ip link delete wire");
    wait_until("its loss", || bed.status().backend == "none");
    ping(&stays);
    bed.server.add_veth(&bed.client, "wire", 1);
    if setup.backend == "netmap" {
        bed.client.run("ethtool -K wire tx off tso off gso off");
    }
    wait_until("its return", || {
        daemon.stderr().matches("wire: backend").count() == 2
    });
    add_addresses(&bed, [&bed.device(), "wire"], "198.51.100");
    for stream in [stays, moves] {
        finish_echo(&stream, 100_000);
    }
    assert_switched(&bed, SERVER[0], CLIENT[0]);
    assert!(daemon.stop(Signal::SIGTERM).success());
    assert!(!bed.server.run("ip link").contains("usnet"));
}

pub(crate) fn a_broken_takeover_is_repaired_and_a_renamed_interface_stays_switched() {
    let bed = Testbed::new(Setup::PACKET);
    let (mut daemon, _service) = (bed.daemon(), serve_on(&bed, "usnetd:wire", "[::]:80"));
    let stream = open_echo(&bed.client, at(SERVER[0], 80));
    let tap = format!("usnet{}", bed.status().interface.index);
    let takeovers = |daemon: &Process| daemon.stderr().matches("wire: backend").count();
    let scan = PortScan::start(&bed);
    for (count, line) in (2..).zip([
        format!("ip link set {tap} down"),
        format!("ip link delete {tap}"),
    ]) {
        bed.server.run(&line);
        wait_until(&line, || takeovers(&daemon) == count);
        ping(&stream);
    }
    assert_eq!(scan.finish().1, 0);
    assert_switched(&bed, SERVER[0], CLIENT[0]);

    for change in ["wire down", "wire name renamed up"] {
        bed.server.run(&format!("ip link set {change}"));
    }
    wait_until("the name", || bed.status().interface.name == "renamed");
    finish_echo(&stream, 100_000);
    bed.server.run("ip link add wire type veth");
    daemon.wait_for_text("the new interface of this name is unshielded");
}

pub(crate) fn connections_follow_the_routes_from_one_interface_to_another() {
    let bed = Testbed::new(Setup::PACKET);
    bed.server.add_veth(&bed.client, "second", 1);
    for (host, number) in [(&bed.server, 1), (&bed.client, 2)] {
        host.run(&format!("ip address add 203.0.113.{number}/25 dev second"));
        for name in ["all", "wire", "second"] {
            host.sysctl(&format!("ipv4/conf/{name}/rp_filter"), "0");
        }
    }
    let far: IpAddr = [203, 0, 113, 200].into();
    bed.client.run(&format!("ip address add {far} dev lo"));
    bed.server
        .run(&format!("ip route add default via {}", CLIENT[0]));
    let (_daemon, _service) = (
        bed.daemon_with("--interface second"),
        bed.service("serve [::]:80"),
    );
    let _peer = bed.kernel_service(&bed.client, "[::]:80");
    bed.client
        .run(&format!("ip route add {} dev wire src {far}", SERVER[0]));
    let streams = [
        open_echo(&bed.client, at(SERVER[0], 80)),
        open_echo(&bed.server, at(far, 80)),
    ];
    streams.iter().for_each(ping);

    // The client still replies through `wire`, so the kernel's flow is asymmetric.
    bed.server.run("ip route replace default via 203.0.113.2");
    let on_second = || bed.control().status().unwrap().interfaces[1].frames["nic"].sent;
    for stream in &streams {
        let before = on_second();
        finish_echo(stream, 1_000_000);
        assert!(on_second() > before + 10);
    }
    let ends = bed
        .start("service_usnet", &format!("addresses {}", at(far, 80)))
        .success();
    assert!(ends.contains("203.0.113.1:"), "{ends}");
}

pub(crate) fn a_vlan_is_switched_while_the_host_is_on_it(setup: Setup) {
    let bed = Testbed::new(setup);
    let (_daemon, _service) = (bed.daemon(), bed.service("serve [::]:80"));
    // With VLAN offload, veth passes the tag as metadata, which XDP does not see.
    bed.client
        .run("ethtool -K wire txvlan off tx-vlan-stag-hw-insert off");
    let names = || {
        let interfaces = bed.control().status().unwrap().interfaces.into_iter();
        Vec::from_iter(interfaces.map(|status| (status.interface.name, status.claims)))
    };
    // AF_PACKET allows a frame to exceed the MTU only by an 802.1Q tag.
    for (protocol, mtu) in [("802.1q", 1500), ("802.1ad", 1496)] {
        on_both(
            &bed,
            &format!(
                "ip link add link wire name seven mtu {mtu} up type vlan protocol {protocol} id 7"
            ),
        );
        add_addresses(&bed, ["seven"; 2], "203.0.113");
        wait_until("the claims", || names().contains(&("seven".into(), 2)));
        assert_switched(&bed, [203, 0, 113, 1].into(), [203, 0, 113, 2].into());
        on_both(&bed, "ip link delete seven");
        wait_until("its end", || names().len() == 1);
    }
    echo(&bed.client, at(SERVER[0], 80), 1000);
    let before = bed.status().dropped["vlan"];
    let syn = Sample::tcp("198.51.100.2:999", "198.51.100.1:80", TcpFlags::SYN).frame();
    let mut injector = Injector::on(&bed.client, "wire");
    injector.send(
        bed.status().interface.mac,
        &reshape::tagged(&syn, 0x8100, 7),
    );
    wait_until("the drop", || bed.status().dropped["vlan"] > before);
}

pub(crate) fn a_vlan_does_not_bypass_a_backend_that_cannot_switch_it(setup: Setup) {
    let bed = Testbed::new(setup);
    let add = |host: &Host| host.run("ip link add link wire name seven up type vlan id 7");
    add(&bed.server);
    let error = bed
        .start(
            "usnetd",
            &format!("--interface wire --backend {}", setup.backend),
        )
        .failure();
    assert!(error.contains("seven is a VLAN"), "{error}");
    bed.server.run("ip link delete seven");
    let (mut daemon, _service) = (bed.daemon(), bed.service("serve [::]:80"));
    add(&bed.server);
    daemon.wait_for_text("seven is a VLAN");
    add(&bed.client);
    add_addresses(&bed, ["seven"; 2], "203.0.113");
    assert!(
        !bed.client
            .start("ping -c1 -W2 203.0.113.1")
            .wait()
            .success()
    );
    echo(&bed.client, at(SERVER[0], 80), 1000);
    assert!(
        bed.server
            .run("ip -statistics -json link show seven")
            .contains(r#""rx":{"bytes":0,"#)
    );
}
