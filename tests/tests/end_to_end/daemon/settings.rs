//! The configuration file, reloads, and `usnetctl allow` and `revoke`.

use std::fs;
use std::path::PathBuf;

use nix::sys::signal::Signal;
use serde_json::json;
use usnet_control::{Claim, Protocol, Remote};
use usnet_tests::port_scan::PortScan;
use usnet_tests::rig::{CLIENT, Process, SERVER, Setup, Testbed, wait_until};

use crate::support::{
    assert_has, assert_unchanged, at, crash_forwarder, echo, finish_echo, is_open, open_echo, ping,
    snapshot, stable_testbed,
};

fn write(bed: &Testbed, text: &str) -> PathBuf {
    let path = bed.directory.path().join("usnetd.toml");
    fs::write(&path, text).unwrap();
    path
}

fn start(bed: &Testbed, text: &str) -> Process {
    let mut daemon = bed.start("usnetd", write(bed, text).to_str().unwrap());
    daemon.wait_for_text("forwarding;");
    daemon
}

fn kernel_services<const N: usize>(bed: &Testbed, ports: [u16; N]) -> [Process; N] {
    ports.map(|port| bed.kernel_service(&bed.server, &format!("[::]:{port}")))
}

pub(crate) fn check_reports_errors_and_changes_nothing() {
    let (bed, _) = stable_testbed(Setup::PACKET);
    let check = |text: &str| {
        let arguments = format!("--check {}", write(&bed, text).display());
        (bed.server).spawn(&mut bed.command_as((4001, 4001), "usnetd", &arguments))
    };
    let error_text = check("interfaces = 'wire'\n\nallow_kernel = 'ssh'").failure();
    assert_has(&error_text, &["usnetd.toml:3: allow_kernel: \"ssh\""]);
    let (before, _sshd) = (snapshot(&bed), kernel_services(&bed, [22]));
    let pcap = bed.directory.path().join("a.pcapng");
    let mut good = check(&format!("interfaces = ['wire', 'eth9']\npcap = {pcap:?}"));
    assert_eq!(good.success(), "the settings are valid\n");
    assert_has(
        &good.stderr(),
        &["usnetd.toml:1: interfaces: eth9", "NEW SSH LOGINS FAIL"],
    );
    assert_unchanged(&bed, &before);
}

pub(crate) fn the_start_names_each_listener_that_it_cuts_off() {
    let bed = Testbed::new(Setup::PACKET);
    let (mut earlier, _service) = (bed.daemon(), bed.service("serve [::]:80"));
    // Both services' shadow sockets have a socket filter. Only the stopped service, which never
    // claims its port again, gets a warning, and it comes last.
    let mut absent = bed.service("serve [::]:81");
    absent.signal(Signal::SIGSTOP);
    earlier.stop(Signal::SIGTERM);
    let [database, _allowed] = kernel_services(&bed, [3306, 443]);
    let _local = bed.kernel_service(&bed.server, "127.0.0.1:25");
    let _others = [53, 40_000].map(|port| bed.server.udp(at(SERVER[0], port)));
    let mut sshd =
        bed.shell("ln -s $(command -v service_kernel) sshd; exec ./sshd serve [::]:7022");
    sshd.wait_for_text("listening");

    let mut daemon = bed.daemon_with("--allow-kernel tcp:443");
    daemon.wait_for_text("breaks a VPN server: udp:40000 of end_to_end");
    daemon.wait_for_text("tcp:81");
    let log = daemon.stderr();
    let warnings = Vec::from_iter(
        log.lines()
            .filter(|line| line.contains("cannot be reached")),
    );
    assert_eq!(warnings.len(), 3, "{log}");
    assert!(!log.contains("tcp:80 "), "{log}");
    let ssh = format!(
        "NEW SSH LOGINS FAIL: sshd (process {}) listens on tcp:7022",
        sshd.id()
    );
    assert_has(
        warnings[0],
        &["WARN", &ssh, "through wire", "--allow-kernel"],
    );
    assert_has(
        warnings[1],
        &[
            &format!("service_kernel (process {})", database.id()),
            "tcp:3306",
        ],
    );
}

pub(crate) fn a_reload_applies_changes_and_drops_no_connection() {
    let (bed, _) = stable_testbed(Setup::PACKET);
    bed.server
        .run("ip link add spare up type veth peer name spare-peer");
    let _kernels = kernel_services(&bed, [22, 23]);
    let mut daemon = start(
        &bed,
        "interfaces = 'wire'\nbackend = 'packet'\nallow_kernel = 'tcp:22'",
    );
    let (_service, scan) = (bed.service("serve [::]:80"), PortScan::start(&bed));
    let streams = [80, 22].map(|port| open_echo(&bed.client, at(SERVER[0], port)));
    let status = || bed.control().status().unwrap();
    let first = status().forwarder;
    streams.iter().for_each(ping);

    let rules = "allow_kernel = 'tcp:23'\nallow_group = 4000\non_crash = 'closed'";
    write(
        &bed,
        &format!("interfaces = 'wire'\nbackend = 'packet'\n{rules}"),
    );
    daemon.signal(Signal::SIGHUP);
    daemon.wait_for_text("the settings are reloaded");
    daemon.wait_for_text("NEW SSH LOGINS FAIL");
    assert_eq!([22, 23].map(|port| is_open(&bed, port)), [false, true]);
    assert_eq!((status().forwarder, &*status().on_crash), (first, "closed"));
    (bed.server
        .spawn(&mut bed.command_as((4001, 4000), "usnetctl", "status")))
    .success();
    streams.iter().for_each(ping);

    for (forwarder_keys, backend, count) in [
        (
            "interfaces = ['spare', 'wire']\nbackend = 'xdp'\nuser = 'daemon'",
            "xdp",
            2,
        ),
        ("interfaces = 'wire'\nbackend = 'packet'", "packet", 1),
    ] {
        write(&bed, &format!("{forwarder_keys}\n{rules}"));
        bed.ctl("reload");
        assert_eq!(
            (&*bed.status().backend, status().interfaces.len()),
            (backend, count)
        );
        assert_eq!(status().user == 65_534, count == 1);
        streams.iter().for_each(ping);
    }
    assert_eq!(bed.server.run("tc filter show dev spare ingress"), "");
    streams
        .iter()
        .for_each(|stream| finish_echo(stream, 100_000));
    assert_eq!((scan.finish().1, status().crashes), (0, 0));
}

pub(crate) fn a_reload_that_cannot_work_leaves_the_old_settings() {
    let bed = Testbed::new(Setup::PACKET);
    let _kernels = kernel_services(&bed, [22, 23]);
    let _daemon = start(
        &bed,
        "interfaces = 'wire'\nbackend = 'packet'\nallow_kernel = 'tcp:22'",
    );
    let (_service, scan) = (bed.service("serve [::]:80"), PortScan::start(&bed));
    let stream = open_echo(&bed.client, at(SERVER[0], 80));
    for (text, error_text) in [
        ("interfaces = 'wire'\nsilent = 3", "usnetd.toml:3: silent"),
        ("interfaces = ['wire', 'eth9']", "eth9"),
        (
            "interfaces = 'wire'\npcap = '/proc/no/such'",
            "/proc/no/such",
        ),
        (
            "interfaces = 'wire'\nbackend = 'xdp'\nxdp_zero_copy = true",
            "zero-copy",
        ),
    ] {
        write(&bed, &format!("allow_kernel = 'tcp:23'\n{text}"));
        let error = bed.start("usnetctl", "reload").failure();
        assert_has(&error, &[error_text, "the old settings stay in force"]);
        ping(&stream);
    }
    // A service's port can be opened to the kernel too, but not one that has no kernel socket.
    let mut other = bed.control();
    let _queues = other.attach("wire", &[]).unwrap();
    other
        .claim(Claim::port(Protocol::TCP, [0; 4].into(), 79), None)
        .unwrap();
    write(
        &bed,
        "interfaces = 'wire'\nbackend = 'packet'\nallow_kernel = 'tcp:23-80'",
    );
    assert_has(
        &bed.start("usnetctl", "reload").failure(),
        &[":79 is held by endpoint"],
    );
    write(
        &bed,
        "interfaces = 'wire'\nbackend = 'xdp'\nallow_kernel = 'tcp:79'",
    );
    assert_has(
        &bed.start("usnetctl", "reload").failure(),
        &[":79 is held by endpoint"],
    );
    assert_eq!([22, 23].map(|port| is_open(&bed, port)), [true, false]);
    assert_eq!((&*bed.status().backend, scan.finish().1), ("packet", 0));
}

pub(crate) fn what_is_allowed_lasts_until_the_daemon_is_stopped() {
    let bed = Testbed::new(Setup::PACKET);
    let _kernels = kernel_services(&bed, [22, 23, 24, 25]);
    let file = "interfaces = 'wire'\nbackend = 'packet'\nallow_kernel = 'tcp:22'";
    let mut daemon = start(&bed, file);
    let login = open_echo(&bed.client, at(SERVER[0], 22));
    ping(&login);
    bed.ctl("allow TCP:23-24");
    bed.ctl(&format!("allow tcp:25 --from {}", CLIENT[1]));
    bed.ctl("revoke tcp:24");
    let mut revocation = bed.start("usnetctl", "revoke tcp:22");
    revocation.success();
    assert_has(&revocation.stderr(), &["NEW SSH LOGINS FAIL"]);
    assert_has(
        &bed.start("usnetctl", "revoke tcp:25").failure(),
        &["tcp:25 is not allowed"],
    );
    assert_has(
        &bed.start("usnetctl", "allow tcp:9 --interface eth9")
            .failure(),
        &["eth9"],
    );
    assert_eq!(
        [22, 23, 24, 25].map(|port| is_open(&bed, port)),
        [false, true, false, false]
    );
    ping(&login);

    let ports = bed.json("ports");
    assert_eq!(
        (ports.as_array().unwrap().len(), &ports[0]["granted_by"]),
        (3, &json!("usnetctl"))
    );
    let assert_lasts = || {
        assert_eq!(bed.json("ports"), ports);
        echo(&bed.client, at(SERVER[0], 23), 100);
        echo(&bed.client, at(SERVER[1], 25), 100);
    };
    bed.ctl("reload");
    assert_lasts();
    crash_forwarder(&bed, Signal::SIGKILL);
    assert_lasts();
    for signal in [Signal::SIGKILL, Signal::SIGUSR2] {
        daemon.stop(signal);
        daemon = start(&bed, file);
        assert_has(&daemon.stderr(), &["tcp:22 stays revoked"]);
        assert_lasts();
    }
    daemon.stop(Signal::SIGTERM);
    let _daemon = start(&bed, file);
    let ports = bed.json("ports");
    assert_eq!(
        (&ports[1]["port"], &ports[1]["granted_by"]),
        (&json!(22), &json!("configuration"))
    );
    assert!(ports[2].is_null());
}

pub(crate) fn ports_are_allowed_to_an_endpoint() {
    let bed = Testbed::new(Setup::PACKET);
    let static_socket = bed.directory.path().join("frames");
    let _daemon = bed.daemon_with(&format!(
        "--static-socket wire:udp:7@{}",
        static_socket.display()
    ));
    let service = bed.service("serve [::]:80");
    bed.ctl("allow udp:8 --to 0");
    bed.ctl("allow udp:9 --to 1");
    for (arguments, error_text) in [
        ("udp:9", "held by endpoint 1"),
        ("udp:10 --to 5", "endpoint 5"),
    ] {
        assert_has(
            &bed.start("usnetctl", &format!("allow {arguments}"))
                .failure(),
            &[error_text],
        );
    }
    let holder = |port| {
        let mut all = bed.control().ports("wire").unwrap().into_iter();
        all.find(|it| it.claim.port == Some(port))
            .map(|it| it.process)
    };
    crash_forwarder(&bed, Signal::SIGKILL);
    wait_until("the service", || {
        holder(9) == Some(Some(service.id() as i32))
    });
    assert_eq!(holder(8), Some(None));
    bed.client
        .udp(at(CLIENT[0], 0))
        .send_to(b"?", at(SERVER[0], 9))
        .unwrap();
    wait_until("the frame", || {
        bed.json("endpoints")[1]["frames"]["sent"].as_u64() > Some(0)
    });

    bed.ctl("revoke udp:7-9");
    assert_eq!([7, 8, 9].map(holder), [None; 3]);
    assert!(
        bed.start("usnetctl", "revoke tcp:80")
            .failure()
            .contains("is not allowed")
    );
    echo(&bed.client, at(SERVER[0], 80), 100);
}

pub(crate) fn only_root_changes_the_firewall_captures_or_sees_others_flows() {
    let bed = Testbed::new(Setup::PACKET);
    let _daemon = bed.daemon_with("--allow-group 4000");
    let member = |arguments: &str| {
        (bed.server).spawn(&mut bed.command_as((4001, 4000), "usnetctl", arguments))
    };
    for arguments in [
        "allow tcp:22",
        "revoke tcp:22",
        "reload",
        "capture -w /dev/null",
    ] {
        assert_has(&member(arguments).failure(), &["only root"]);
    }
    // Not even if the socket's mode has been changed.
    bed.shell("chmod 666 run/control.admin").success();
    assert_has(&member("allow tcp:22").failure(), &["only root"]);
    let (mut other, mut claim) = (bed.control(), Claim::port(Protocol::TCP, SERVER[0], 80));
    claim.remote = Some(Remote {
        address: CLIENT[0].into(),
        port: Some(9),
    });
    let _channel = other.attach("wire", &[]).unwrap();
    other.claim(claim, None).unwrap();
    assert_has(&bed.ctl("ports"), &["198.51.100.2:9"]);
    assert_eq!(member("--json ports").success().trim(), "[]");

    bed.server
        .udp(at(SERVER[0], 7))
        .send_to(b"?", at(CLIENT[0], 7))
        .unwrap();
    wait_until("the flow", || bed.ctl("flows").contains("198.51.100.2:7"));
    assert_eq!(member("flows").success().lines().count(), 1);
    let question = "explain udp 198.51.100.2:7 198.51.100.1:7";
    assert!(
        bed.ctl(question).contains("the flow") && !member(question).success().contains("the flow")
    );
}

pub(crate) fn a_bare_port_number_is_refused() {
    let bed = Testbed::new(Setup::PACKET);
    let file = bed.directory.path().join("a.toml");
    fs::write(&file, "interfaces = 'wire'\nallow_kernel = ['22', '47']").unwrap();
    let file = file.display();
    for arguments in [
        "--interface wire --allow-kernel 22",
        &format!("--check {file}"),
    ] {
        assert_has(&bed.start("usnetd", arguments).failure(), &["write tcp:22"]);
    }
    // The file of an earlier release still starts, and locks nobody out.
    let _sshd = bed.kernel_service(&bed.server, "[::]:22");
    bed.start("usnetd", &format!("--shield {file}")).success();
    echo(&bed.client, at(SERVER[0], 22), 1000);
    let mut daemon = bed.start("usnetd", &format!("{file} --backend packet"));
    daemon.wait_for_text("forwarding;");
    assert_has(&daemon.stderr(), &["a.toml:2", "write tcp:22"]);
    echo(&bed.client, at(SERVER[0], 22), 1000);

    assert_has(
        &bed.start("usnetctl", "allow 80").failure(),
        &["write tcp:80"],
    );
    for command in ["allow 112", "allow proto:80", "revoke 22", "revoke tcp:22"] {
        bed.ctl(command);
    }
    let ports = bed.control().ports("wire").unwrap();
    assert_eq!(
        Vec::from_iter(ports.iter().step_by(2).map(|it| it.claim.protocol.0)),
        [47, 80, 112]
    );
}

pub(crate) fn ten_thousand_ranges_load() {
    let bed = Testbed::new(Setup::PACKET);
    let rules = (0..10_000).map(|it| format!("'tcp:{}-65535@2001:db8:1::{it:x}',\n", 1 + it % 500));
    let file = bed.directory.path().join("a.toml");
    let rules = format!(
        "allow_kernel = [{}'tcp:1-65535@{}']",
        String::from_iter(rules),
        CLIENT[0]
    );
    fs::write(&file, rules).unwrap();
    bed.start(
        "usnetd",
        &format!("--check --interface wire {}", file.display()),
    )
    .success();
    let _sshd = bed.kernel_service(&bed.server, "[::]:22");
    let mut daemon = bed.daemon_with(&file.display().to_string());
    let ports = bed.control().ports("wire").unwrap();
    assert_eq!((ports.len(), ports[0].last_port), (10_001, Some(65_535)));
    echo(&bed.client, at(SERVER[0], 22), 1000);
    assert!(bed.client.connect(at(SERVER[1], 22)).is_err());
    daemon.stop(Signal::SIGKILL);
    echo(&bed.client, at(SERVER[0], 22), 1000);
}
