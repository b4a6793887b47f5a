//! Starting, stopping and failing to start.

use std::fs;

use nix::sys::signal::Signal;
use usnet_tests::rig::{SERVER, Setup, Testbed, has_tcx, wait_until};

use crate::support::{assert_unchanged, at, echo, snapshot, stable_testbed};

fn assert_one_line(error: &str, words: &[&str]) {
    assert!(
        error.lines().count() == 1 && words.iter().all(|word| error.contains(word)),
        "{error}"
    );
}

pub(crate) fn a_signal_hands_the_interface_back_as_it_was(setup: Setup) {
    let (bed, before) = stable_testbed(setup);
    let _sshd = bed.kernel_service(&bed.server, "[::]:22");
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        let routes = bed.server.run("ip route show table all dev wire");
        let mut daemon = bed.daemon();
        let forwarder = bed.control().status().unwrap().forwarder;
        assert!(
            setup.backend == "macvtap"
                || bed.server.run("ip route show table all dev wire") == routes
        );
        assert!(
            bed.server
                .run("ethtool -k wire")
                .contains("generic-receive-offload: off")
        );
        assert!(daemon.stop(signal).success());
        assert!(!fs::exists(format!("/proc/{forwarder}")).unwrap());
        assert_unchanged(&bed, &before);
        for address in SERVER {
            echo(&bed.client, at(address, 22), 100_000);
        }
    }
}

pub(crate) fn with_open_a_killed_daemon_leaves_the_host_reachable_and_the_next_cleans_up(
    setup: Setup,
) {
    let (bed, before) = stable_testbed(setup);
    let _sshd = bed.kernel_service(&bed.server, "[::]:22");
    bed.daemon_with("--on-crash open").stop(Signal::SIGKILL);
    // With macvtap the addresses stay on the TAP, so the host is unreachable.
    if setup.backend != "macvtap" {
        echo(&bed.client, at(SERVER[0], 22), 100_000);
    }
    bed.daemon().stop(Signal::SIGKILL);
    assert!(bed.daemon().stop(Signal::SIGTERM).success());
    // Only the first daemon knew that it had created the socket's directory.
    fs::remove_dir(bed.socket().parent().unwrap()).unwrap();
    assert_unchanged(&bed, &before);
}

pub(crate) fn auto_logs_why_it_chooses_packet() {
    let bed = Testbed::new(Setup::PACKET);
    let mut daemon = bed.start("usnetd", "--interface wire");
    daemon.wait_for_text("wire: backend packet: it is safe on every NIC");
    assert_eq!(bed.status().backend, "packet");
}

pub(crate) fn the_forwarder_has_no_privileges() {
    let bed = Testbed::new(Setup::XDP);
    let daemon = bed.daemon();
    let status = bed.control().status().unwrap();
    assert_eq!(status.supervisor, daemon.id());
    let threads = fs::read_dir(format!("/proc/{}/task", status.forwarder)).unwrap();
    let threads: Vec<_> = threads
        .filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("status")).ok())
        .collect();
    assert!(threads.len() >= 2);
    for thread in threads {
        let field = |name: &str| {
            thread
                .lines()
                .find_map(|line| line.strip_prefix(name))
                .unwrap()
                .trim()
        };
        assert_eq!(
            [field("Uid:"), field("Gid:")],
            ["65534\t65534\t65534\t65534"; 2]
        );
        assert_eq!(
            ["CapPrm:", "CapEff:", "CapInh:", "CapAmb:"].map(field),
            ["0000000000000000"; 4]
        );
        assert_eq!(
            ["Groups:", "NoNewPrivs:", "Seccomp:"].map(field),
            ["", "1", "2"]
        );
    }
    let report = bed.start("usnetctl", "status").success();
    assert!(
        report.contains("as nobody")
            && report.contains("no capabilities, no new privileges, seccomp, "),
        "{report}"
    );
    // The guest's Debian kernel has Landlock.
    assert!(status.confinement.landlock.is_some() || !usnet_tests::rig::in_guest());
}

pub(crate) fn a_start_that_cannot_work_says_why_in_one_line_and_changes_nothing() {
    let (bed, _) = stable_testbed(Setup::PACKET);
    let mut unprivileged = bed.command_as((65_534, 65_534), "usnetd", "--interface wire");
    let file = bed.directory.path().join("notes");
    fs::write(&file, "keep me").unwrap();
    let before = snapshot(&bed);

    assert_one_line(
        &bed.server.spawn(&mut unprivileged).failure(),
        &["missing privileges", "CAP_NET_ADMIN", "root"],
    );
    for (arguments, words) in [
        ("--interface eth9", &["eth9", "no such interface"][..]),
        (
            "--interface wire --interface eth9",
            &["eth9", "no such interface"],
        ),
        ("--interface wire --interface wire", &["wire", "twice"]),
        ("--interface lo", &["lo", "not an Ethernet interface"]),
        (
            "--interface wire --allow-group no-such",
            &["no-such", "no such group"],
        ),
        ("--interface wire --user root", &["--user root"]),
        (
            "--interface wire --backend xdp --xdp-zero-copy",
            &["wire", "zero-copy", "not supported"],
        ),
        (
            &format!("--interface wire --control-socket {}", file.display()),
            &["notes", "not a socket"],
        ),
    ] {
        assert_one_line(&bed.start("usnetd", arguments).failure(), words);
        assert_unchanged(&bed, &before);
    }
    assert_eq!(fs::read_to_string(file).unwrap(), "keep me");
}

pub(crate) fn a_second_daemon_is_refused() {
    let (bed, _) = stable_testbed(Setup::PACKET);
    bed.server
        .run("ip link add spare type veth peer name spare-peer");
    let (_daemon, _service) = (bed.daemon(), bed.service("serve [::]:80"));
    wait_until("the TAP", || {
        !bed.server.run("ip link").contains("NO-CARRIER")
    });
    let before = snapshot(&bed);

    let elsewhere = format!(
        "--interface wire --control-socket {}/other/control",
        bed.directory.path().display()
    );
    assert_one_line(
        &bed.start("usnetd", &elsewhere).failure(),
        &["wire", "another usnetd"],
    );
    let socket = bed.socket().display().to_string();
    assert_one_line(
        &bed.start("usnetd", "--interface spare").failure(),
        &[&socket, "another usnetd"],
    );
    assert_unchanged(&bed, &before);
    echo(&bed.client, at(SERVER[0], 80), 1000);
    assert_eq!(bed.status().endpoints, 1);
}

pub(crate) fn the_operators_own_qdisc_and_filters_stay() {
    let (bed, _) = stable_testbed(Setup::PACKET);
    // Only without tcx does the daemon attach as a tc filter, and so conflict with these.
    let start_and_stop = |obstacle: Option<&str>| {
        let before = snapshot(&bed);
        match obstacle.filter(|_| !has_tcx()) {
            Some(words) => assert_one_line(
                &bed.start("usnetd", "--interface wire --backend packet")
                    .failure(),
                &["wire", words],
            ),
            None => assert!(bed.daemon().stop(Signal::SIGTERM).success()),
        }
        assert_unchanged(&bed, &before);
    };
    bed.server.run("tc qdisc add dev wire ingress");
    start_and_stop(Some("`ingress` qdisc"));

    bed.server.run("tc qdisc del dev wire ingress");
    bed.server.run("tc qdisc add dev wire clsact");
    bed.server
        .run("tc filter add dev wire egress priority 5 u32 match u32 0 0 classid 1:1");
    start_and_stop(None);

    bed.server
        .run("tc filter add dev wire egress priority 1 u32 match u32 0 0 classid 1:1");
    start_and_stop(Some("priority 1"));
}

pub(crate) fn xdp_works_and_auto_takes_packet_on_an_emulated_nic() {
    for (backend, expected) in [("auto", "packet"), ("xdp", "xdp")] {
        let bed = Testbed::on_emulated_nics(Setup {
            backend,
            ..Setup::PACKET
        });
        let (_daemon, _service) = (bed.daemon(), bed.service("serve [::]:80"));
        assert_eq!(bed.status().backend, expected);
        for address in SERVER {
            echo(&bed.client, at(address, 80), 1_000_000);
        }
        assert_eq!(bed.server.tcp_segments(), 0);
    }
}
