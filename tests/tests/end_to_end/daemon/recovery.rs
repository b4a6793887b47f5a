//! Connections survive the death of the forwarder or of the whole daemon.

use std::fs;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use usnet_tests::port_scan::PortScan;
use usnet_tests::restart_stress;
use usnet_tests::rig::{CLIENT, SERVER, Setup, Testbed, wait_until};

use crate::support::{
    assert_has, assert_unchanged, at, crash_forwarder, echo, finish_echo, open_echo, ping,
    snapshot, stable_testbed,
};

pub(crate) fn fifty_restarts_under_load_go_unnoticed() {
    let outcome = restart_stress::run(Setup::PACKET, 50);
    assert!(
        outcome.requests > 50 && outcome.scan_attempts > 50,
        "{outcome:?}"
    );
}

pub(crate) fn each_kind_of_restart_goes_unnoticed(setup: Setup) {
    let outcome = restart_stress::run(setup, 4);
    assert!(
        outcome.requests > 4 && outcome.scan_attempts > 4,
        "{outcome:?}"
    );
}

/// Shows that the port scan, on which other tests rely, can detect an open port.
pub(crate) fn the_port_scan_reaches_the_kernel_after_a_crash_with_open() {
    let bed = Testbed::new(Setup::PACKET);
    let (mut daemon, scan) = (bed.daemon_with("--on-crash open"), PortScan::start(&bed));
    daemon.stop(Signal::SIGKILL);
    wait_until("a scan attempt", || bed.server.tcp_segments() > 2);
    assert!(scan.finish().1 > 0);
}

pub(crate) fn a_crashed_forwarder_is_replaced_and_connections_survive(setup: Setup) {
    let (bed, before) = stable_testbed(setup);
    let (mut daemon, service) = (bed.daemon(), bed.service("serve [::]:80"));
    let (_peer, scan) = (
        bed.kernel_service(&bed.client, "[::]:22"),
        PortScan::start(&bed),
    );
    let streams = [
        open_echo(&bed.client, at(SERVER[0], 80)),
        open_echo(&bed.server, at(CLIENT[1], 22)),
    ];
    for signal in [Signal::SIGABRT, Signal::SIGKILL, Signal::SIGSYS] {
        streams.iter().for_each(ping);
        crash_forwarder(&bed, signal);
    }
    streams
        .iter()
        .for_each(|stream| finish_echo(stream, 100_000));
    echo(&bed.client, at(SERVER[1], 80), 1000);
    assert_eq!(scan.finish().1, 0);
    assert_has(
        &daemon.stderr(),
        &["the forwarder failed (signal: 6", "starting another"],
    );
    drop(service);
    assert!(daemon.stop(Signal::SIGTERM).success());
    assert_unchanged(&bed, &before);
}

pub(crate) fn a_forwarder_that_hangs_is_replaced() {
    let bed = Testbed::new(Setup::PACKET);
    let (mut daemon, _service) = (bed.daemon(), bed.service("serve [::]:80"));
    let stream = open_echo(&bed.client, at(SERVER[0], 80));
    crash_forwarder(&bed, Signal::SIGSTOP);
    daemon.wait_for_text("the forwarder gave no answer");
    finish_echo(&stream, 1000);
}

pub(crate) fn closed_keeps_the_interface_shut_until_a_start_or_a_release(setup: Setup) {
    let (bed, _) = stable_testbed(setup);
    fs::create_dir(bed.socket().parent().unwrap()).unwrap();
    let (before, _sshd) = (snapshot(&bed), bed.kernel_service(&bed.server, "[::]:22"));
    let caveat = "can only do --on-crash closed";
    let mut daemon = bed.daemon();
    assert_eq!(
        daemon.stderr().contains(caveat),
        setup.always_fails_closed()
    );
    daemon.stop(Signal::SIGTERM);
    let flags = "--on-crash closed --allow-kernel tcp:22";
    let mut daemon = bed.daemon_with(flags);
    assert!(!daemon.stderr().contains(caveat));

    let (login, scan) = (
        open_echo(&bed.client, at(SERVER[0], 22)),
        PortScan::start(&bed),
    );
    for signal in [Signal::SIGUSR2, Signal::SIGKILL] {
        ping(&login);
        daemon.stop(signal);
        let tries = || bed.client.counter("TcpActiveOpens");
        let goal = tries() + 20;
        wait_until("scan attempts", || tries() >= goal);
        let mut doctor = bed.start("usnetctl", "doctor --interface wire");
        assert_eq!(doctor.wait().code(), Some(1));
        assert_has(&doctor.stdout(), &["left it closed", "usnetd --release"]);
        daemon = bed.daemon_with(flags);
    }
    ping(&login);
    daemon.stop(Signal::SIGUSR2);
    let mut failed_start = bed.start("usnetd", "--interface wire --interface eth9");
    assert_eq!(failed_start.wait().code(), Some(75));
    assert_has(&failed_start.stderr(), &["eth9", "wire stays shut"]);
    assert_eq!(scan.finish().1, 0);

    bed.start("usnetd", "--release").success();
    finish_echo(&login, 1000);
    assert_unchanged(&bed, &before);
    assert_eq!(
        fs::read_dir(bed.socket().parent().unwrap())
            .unwrap()
            .count(),
        0
    );
}

pub(crate) fn a_restart_with_a_bad_file_keeps_the_earlier_settings() {
    let bed = Testbed::new(Setup::PACKET);
    let (file, _sshd) = (
        bed.directory.path().join("a.toml"),
        bed.kernel_service(&bed.server, "[::]:22"),
    );
    let start = |text: &str| {
        fs::write(&file, text).unwrap();
        let mut daemon = bed.start(
            "usnetd",
            &format!("{} --on-crash closed --backend packet", file.display()),
        );
        daemon.wait_for_text("forwarding;");
        daemon
    };
    let disk = bed.directory.path().join("disk");
    fs::create_dir(&disk).unwrap();
    let good = format!(
        "interfaces = 'wire'\nallow_kernel = 'tcp:22'\npcap = {:?}",
        disk.join("a")
    );
    let mut daemon = start(&good);
    fs::remove_dir_all(disk).unwrap();
    let scan = PortScan::start(&bed);
    for (text, error_text) in [
        (&*good, "going on without that capture"),
        ("interfaces = wire", "a.toml:1"),
        ("interfaces = 'wier'", "wier"),
    ] {
        daemon.stop(Signal::SIGUSR2);
        daemon = start(text);
        assert_has(
            &daemon.stderr(),
            &[error_text, "the earlier settings stay in force"],
        );
        echo(&bed.client, at(SERVER[0], 22), 1000);
    }
    assert_eq!(scan.finish().1, 0);

    // An interface that the file no longer names is released.
    bed.server
        .run("ip link add spare up type veth peer name spare-peer");
    daemon.stop(Signal::SIGKILL);
    let _daemon = start("interfaces = 'spare'");
    echo(&bed.client, at(SERVER[0], 22), 1000);
}

pub(crate) fn a_forwarder_that_cannot_start_again_ends_the_daemon_with_the_interface_shut() {
    let bed = Testbed::new(Setup::PACKET);
    let mut daemon = bed.daemon_with("--on-crash closed");
    let forwarder = bed.control().status().unwrap().forwarder;
    bed.server
        .run(&format!("prlimit --pid {} --nofile=3", daemon.id()));
    kill(Pid::from_raw(forwarder as i32), Signal::SIGKILL).unwrap();
    assert_eq!(daemon.wait().code(), Some(75));
    assert_eq!(daemon.stderr().matches("trying again").count(), 4);
    let ping = bed
        .client
        .start(&format!("ping -c1 -W0.3 {}", SERVER[0]))
        .wait();
    assert!(!ping.success());
}
