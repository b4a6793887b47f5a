//! The relay's rules, and what `usnetctl` says about it.

use std::fs;
use std::io::{ErrorKind, Read};
use std::net::IpAddr;

use nix::sys::signal::Signal;
use usnet_tests::rig::{CLIENT, SERVER, wait_until};

use super::site::Site;
use crate::support::{assert_has, at, echo, finish_echo, is_open, open_echo, ping};

#[derive(Debug, PartialEq)]
enum Receiver {
    Kernel,
    Relay,
    Service,
}

/// Who ends the peer's next connection to this port.
fn receiver(site: &Site, address: IpAddr, port: u16) -> Receiver {
    let stream = open_echo(&site.client, at(address, port));
    ping(&stream);
    let peer = stream.local_addr().unwrap().to_string();
    match site
        .ctl("connections")
        .lines()
        .find(|row| row.contains(&peer))
    {
        Some(row) if row.contains("usnetd-relay") => Receiver::Relay,
        Some(_) => Receiver::Service,
        None => Receiver::Kernel,
    }
}

pub(super) fn the_more_specific_rule_wins_and_a_services_claim_wins_over_both() {
    let site = Site::default();
    let _daemon = site.daemon_with(&format!(
        "--relay tcp --allow-kernel tcp:20-29 --relay tcp:22,tcp:23@{} --allow-kernel tcp:80@{}",
        CLIENT[1], CLIENT[1]
    ));
    let _services =
        [21, 22, 23, 80].map(|port| site.kernel_service(&site.server, &format!("[::]:{port}")));
    let _ported = [24, 81].map(|port| site.service(&format!("serve [::]:{port}")));
    for (port, expected) in [
        (21, [Receiver::Kernel, Receiver::Kernel]),
        (22, [Receiver::Relay, Receiver::Relay]),
        (23, [Receiver::Kernel, Receiver::Relay]),
        (24, [Receiver::Service, Receiver::Service]),
        (80, [Receiver::Relay, Receiver::Kernel]),
        (81, [Receiver::Service, Receiver::Service]),
    ] {
        assert_eq!(
            SERVER.map(|address| receiver(&site, address, port)),
            expected,
            "{port}"
        );
    }
}

pub(super) fn rules_change_in_place_and_the_relay_runs_only_while_it_is_needed() {
    let site = Site::default();
    let file = site.directory.path().join("usnetd.toml");
    fs::write(&file, "").unwrap();
    let mut daemon = site.daemon_with(file.to_str().unwrap());
    let _services = [&site.server, &site.client].map(|host| site.kernel_service(host, "[::]:80"));
    let forwarder = site.control().status().unwrap().forwarder;
    assert!(site.relays().is_empty() && !is_open(&site, 80));

    site.ctl("allow tcp:80");
    let direct = open_echo(&site.client, at(SERVER[0], 80));
    ping(&direct);
    site.ctl("allow tcp:80 --relay");
    let relayed = open_echo(&site.client, at(SERVER[0], 80));
    ping(&relayed);
    assert_eq!(site.relayed(), 1);
    site.ctl("revoke tcp:80");
    assert!(!is_open(&site, 80));
    finish_echo(&direct, 100_000);
    finish_echo(&relayed, 100_000);
    wait_until("the relay's exit", || site.relays().is_empty());

    fs::write(&file, "relay = ['tcp:81']\nrelay_outgoing = true").unwrap();
    site.ctl("reload");
    let _service = site.kernel_service(&site.server, "[::]:81");
    let streams = [
        open_echo(&site.client, at(SERVER[1], 81)),
        open_echo(&site.server, at(CLIENT[0], 80)),
    ];
    streams.iter().for_each(ping);
    fs::write(&file, "").unwrap();
    site.ctl("reload");
    assert!(site.relayed() == 2 && !is_open(&site, 81));
    streams
        .iter()
        .for_each(|stream| finish_echo(stream, 100_000));
    assert_eq!(site.control().status().unwrap().forwarder, forwarder);

    site.ctl("allow tcp:80 --relay");
    daemon.stop(Signal::SIGUSR2);
    let _daemon = site.daemon_with(file.to_str().unwrap());
    assert_eq!(receiver(&site, SERVER[0], 80), Receiver::Relay);
}

pub(super) fn usnetctl_knows_the_relay() {
    let site = Site::default();
    let _services =
        [22, 80, 3306].map(|port| site.kernel_service(&site.server, &format!("[::]:{port}")));
    let _daemon = site.daemon_with("--relay tcp:80 --relay-outgoing --allow-kernel tcp:22");
    let mut stream = open_echo(&site.client, at(SERVER[0], 80));
    ping(&stream);
    let peer = stream.local_addr().unwrap();
    assert_has(
        &site.ctl("status"),
        &["relays: 1; outgoing connections are relayed"],
    );
    assert_has(&site.ctl("ports"), &["relay", "kernel"]);
    assert_has(
        &site.ctl("connections"),
        &["usnetd-relay", &peer.to_string()],
    );
    let explain = |from: &str, to: &str| site.ctl(&format!("explain tcp {from} {to}"));
    assert_has(
        &explain("198.51.100.2", "198.51.100.1:80"),
        &["usnetd-relay", "relays tcp"],
    );
    assert_has(
        &explain("198.51.100.1:40000", "198.51.100.2:80"),
        &["go through the relay"],
    );
    wait_until("the counters", || site.counter("TcpPassiveOpens") == 1);
    assert_has(&site.ctl("metrics"), &["usnetd_relays 1"]);
    let mut doctor = site.start("usnetctl", "doctor");
    doctor.wait();
    assert_has(
        &doctor.stdout(),
        &["usnetctl allow tcp:22 --relay", "add tcp:3306 to --relay"],
    );
    assert!(!doctor.stdout().contains("tcp:80"));

    let mut capture =
        site.shell("usnetctl capture --count 4 --write - | tshark -r - -T fields -e frame.comment");
    while capture.is_running() {
        ping(&stream);
    }
    assert_eq!(
        capture
            .success()
            .lines()
            .filter(|it| it.contains("relay"))
            .count(),
        4
    );

    site.ctl(&format!("kill --remote-port {}", peer.port()));
    assert_eq!(
        stream.read(&mut [0]).unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
    wait_until("the kernel's reset", || {
        site.server.run("ss -Hnt").is_empty()
    });
    echo(&site.client, at(SERVER[0], 80), 1000);
}

pub(super) fn a_rule_that_cannot_be_relayed_is_refused() {
    let site = Site::default();
    for (flags, expected) in [
        ("--relay udp:53", "carries only TCP"),
        ("--relay 22", "tcp:22"),
        ("--relay tcp:22 --no-host-rings", "no_host_rings"),
        ("--allow-kernel tcp", "needs a port"),
    ] {
        let mut daemon = site.start("usnetd", &format!("--interface wire {flags}"));
        assert!(!daemon.wait().success());
        assert_has(&daemon.stderr(), &[expected]);
    }
    let _daemon = site.daemon();
    assert_has(
        &site.start("usnetctl", "allow udp:53 --relay").failure(),
        &["carries only TCP"],
    );
    assert_has(
        &site.start("usnetctl", "allow tcp").failure(),
        &["needs a port"],
    );
    assert!(site.relays().is_empty());
}
