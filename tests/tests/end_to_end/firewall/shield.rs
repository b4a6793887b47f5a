//! The shield, which guards the kernel while no daemon runs.

use std::io::{Read, Write};
use std::net::{IpAddr, TcpStream};

use nix::sys::signal::Signal;
use usnet_tests::port_scan::PortScan;
use usnet_tests::rig::{CLIENT, Host, SECOND, SERVER, Setup, Testbed, wait_until};

use crate::support::{
    Attempt, Observed, assert_has, assert_unchanged, at, build_stack, check, echo, finish_echo,
    open_echo, ping, stable_testbed,
};

/// Waits until the port scan has made 20 more attempts.
fn wait_for_scan_attempts(bed: &Testbed) {
    let tries = || bed.client.counter("TcpActiveOpens");
    let goal = tries() + 20;
    wait_until("scan attempts", || tries() >= goal);
}

pub(crate) fn the_shield_keeps_open_what_was_open_and_nothing_else(setup: Setup) {
    let bed = Testbed::new(setup);
    let _servers = [&bed.server, &bed.client].map(|host| bed.kernel_service(host, "[::]:22"));
    let mut daemon = bed.daemon_with("--allow-kernel tcp:22");
    let _service = bed.service("serve [::]:80");
    let of_kernel = [
        open_echo(&bed.client, at(SERVER[0], 22)),
        open_echo(&bed.server, at(CLIENT[1], 22)),
    ];
    let outgoing = bed
        .server
        .inside(|| build_stack(&bed, "usnetd").connect(at(CLIENT[0], 22)));
    let (mut outgoing, mut accepted) =
        (outgoing.unwrap(), open_echo(&bed.client, at(SERVER[1], 80)));
    outgoing.write_all(b"E").unwrap();
    of_kernel.iter().chain([&accepted]).for_each(ping);
    let scan = PortScan::start(&bed);

    daemon.stop(Signal::SIGKILL);
    accepted.write_all(b"later").unwrap();
    wait_for_scan_attempts(&bed);
    // With macvtap the addresses stay on the TAP, and nothing passes.
    if setup.backend != "macvtap" {
        for host in [&bed.server, &bed.client] {
            host.run("ip neighbour flush all");
        }
        of_kernel.iter().for_each(ping);
        for version in 0..2 {
            echo(&bed.client, at(SERVER[version], 22), 100_000);
            echo(&bed.server, at(CLIENT[version], 22), 100_000);
        }
    }
    assert_eq!(bed.server.counter("TcpOutRsts"), 0);

    let _daemon = bed.daemon_with("--allow-kernel tcp:22");
    accepted.read_exact(&mut [0; 5]).unwrap();
    outgoing.write_all(b"x").unwrap();
    outgoing.read_exact(&mut [0]).unwrap();
    (of_kernel.iter().chain([&accepted])).for_each(|stream| finish_echo(stream, 1000));
    assert_eq!(scan.finish().1, 0);
}

/// Gives the server a guest at 203.0.113.2, for which it routes and masquerades.
fn add_guest(bed: &Testbed) -> Host {
    let guest = Host::default();
    bed.server.add_veth(&guest, "inner", 1);
    bed.server.run("ip address add 203.0.113.1/24 dev inner");
    guest.run("ip address add 203.0.113.2/24 dev inner");
    guest.run("ip route add default via 203.0.113.1");
    bed.client
        .run(&format!("ip route add 203.0.113.0/24 via {}", SERVER[0]));
    bed.server.sysctl("ipv4/ip_forward", "1");
    bed.server.run(
        "nft add table nat; add chain nat out { type nat hook postrouting priority 100; }; \
         add rule nat out oifname wire masquerade",
    );
    guest
}

pub(crate) fn the_shield_passes_replies_and_follows_the_rules() {
    let bed = Testbed::new(Setup::PACKET);
    let guest = add_guest(&bed);
    SECOND.iter().for_each(|address| {
        drop(
            bed.client
                .run(&format!("ip address add {address} dev wire")),
        )
    });
    let listeners = [
        (&bed.client, 22),
        (&guest, 1000),
        (&bed.server, 1000),
        (&bed.server, 2000),
        (&bed.server, 2001),
        (&bed.server, 3000),
    ];
    let _servers = listeners.map(|(host, port)| bed.kernel_service(host, &format!("[::]:{port}")));
    let mut daemon = bed.daemon_with(&format!(
        "--allow-kernel tcp:999-2000,udp:7,tcp:2001@198.51.100.0/24,tcp:3000@{},tcp:3000@{}",
        SECOND[0], SECOND[1]
    ));
    bed.ctl("revoke tcp:2000");
    bed.ctl("allow tcp:2001 --from 2001:db8::/32");
    daemon.stop(Signal::SIGKILL);
    // Everything is dropped until the kernel has cleared the dead daemon's BPF program array.
    echo(&bed.client, at(SERVER[0], 1000), 1000);

    for version in 0..2 {
        let [client, second, server] = [CLIENT, SECOND, SERVER].map(|all| all[version]);
        let attempt = |from: IpAddr, port| Attempt::tcp(&bed.client, at(from, 0), at(server, port));
        check([
            (attempt(client, 2000), Observed::Silence),
            (attempt(client, 3000), Observed::Silence),
            (attempt(client, 1000), Observed::Service),
            (attempt(second, 2001), Observed::Service),
            (attempt(second, 3000), Observed::Service),
        ]);

        // An unconnected socket receives replies, even fragmented ones, and so does an open port.
        let [asker, open] = [5000, 7].map(|port| bed.server.udp(at(server, port)));
        let (peer, stranger) = (
            bed.client.udp(at(client, 53)),
            bed.client.udp(at(client, 54)),
        );
        asker.send_to(b"?", at(client, 53)).unwrap();
        peer.recv(&mut [0]).unwrap();
        stranger.send_to(b"unasked", at(server, 5000)).unwrap();
        for socket in [&asker, &open] {
            peer.send_to(&[0; 4000], socket.local_addr().unwrap())
                .unwrap();
            assert_eq!(socket.recv(&mut [0; 5000]).unwrap(), 4000);
        }
        // Echo replies and ICMP errors pass too.
        bed.server.run(&format!("ping -c1 {client}"));
        asker.connect(at(client, 9)).unwrap();
        asker.send(b"?").unwrap();
        let error = asker.recv(&mut [0]).unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionRefused);
    }
    // A guest can connect out, but a port that is open on the host is not open on the guest.
    let routed = Attempt::tcp(
        &bed.client,
        at(CLIENT[0], 0),
        at([203, 0, 113, 2].into(), 1000),
    );
    echo(&guest, at(CLIENT[0], 22), 100_000);
    check([(routed, Observed::Silence)]);

    let _dhcp = bed
        .client
        .dnsmasq("--dhcp-range=198.51.100.100,198.51.100.110");
    bed.server
        .run("busybox udhcpc -i wire -f -q -n -t 20 -T 1 -s /bin/true");
}

pub(crate) fn the_shield_protects_the_host_until_the_first_start() {
    let (bed, before) = stable_testbed(Setup::PACKET);
    let _sshd = bed.kernel_service(&bed.server, "[::]:22");
    let flags = "--interface wire --interface late --allow-kernel tcp:22";
    bed.start("usnetd", &format!("--shield {flags}")).success();
    let scan = PortScan::start(&bed);
    let login: TcpStream = open_echo(&bed.client, at(SERVER[0], 22));
    wait_for_scan_attempts(&bed);
    assert_has(&bed.ctl("doctor --interface wire"), &["it is shielded"]);

    // A failed start leaves the shield in place.
    let mut failed_start = bed.start("usnetd", flags);
    assert_eq!(failed_start.wait().code(), Some(75));
    assert_has(&failed_start.stderr(), &["wire stays shielded"]);
    ping(&login);

    let mut daemon = bed.daemon_with("--allow-kernel tcp:22");
    finish_echo(&login, 1000);
    wait_for_scan_attempts(&bed);
    assert_eq!(scan.finish().1, 0);
    daemon.stop(Signal::SIGTERM);
    assert_unchanged(&bed, &before);
    bed.client.run(&format!("ping -c1 {}", SERVER[0]));
}
