//! What `usnetctl` reports about the daemon and the host.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use nix::sys::signal::Signal;
use serde_json::json;
use usnet_tests::rig::{CLIENT, SERVER, Setup, Testbed, wait_until};

use crate::support::{assert_has, at, echo, is_open};

pub(crate) fn endpoints_are_listed_with_their_names_escaped() {
    let bed = Testbed::new(Setup::PACKET);
    let _daemon = bed.daemon();
    let name = r"$'\e[2J\n\xc2\x9b'";
    let mut service = bed.shell(&format!(
        "ln -s $(command -v service_usnet) {name}; exec ./{name} serve [::]:80"
    ));
    service.wait_for_text("listening");
    echo(&bed.client, at(SERVER[0], 80), 100_000);

    let (table, id) = (bed.ctl("endpoints"), service.id().to_string());
    let lines = Vec::from_iter(table.lines());
    let cells = Vec::from_iter(lines[1].split_whitespace());
    assert_eq!(
        cells[..7],
        ["0", "wire", "ring", &id, r"\u{1b}[2J\n\u{9b}", "root", "2"]
    );
    assert_eq!(lines[0].find("USER"), lines[1].find("root"));
    assert!(bed.ctl("endpoints --json").is_ascii());
    let endpoint = &bed.json("endpoints")[0];
    assert_eq!(endpoint["program"], "\x1b[2J\n\u{9b}");
    assert!(
        ["received", "sent"]
            .iter()
            .all(|way| endpoint["frames"][way].as_u64() > Some(2))
    );

    let mut spoofer = bed.start("bare_endpoint", "flood 0.0.0.0:7 198.51.100.2:7 60 10");
    spoofer.wait_for_text("flooding");
    wait_until("its refused frames", || {
        bed.json("endpoints")[1]["dropped"]["received"].as_u64() > Some(0)
    });
    assert_eq!(bed.json("endpoints")[0]["dropped"]["received"], 0);
}

pub(crate) fn a_long_list_of_flows_is_complete_and_a_closed_pipe_is_no_error() {
    const FLOWS: u16 = 25_000;
    let bed = Testbed::new(Setup::PACKET);
    let (_daemon, _peer) = (bed.daemon(), bed.kernel_service(&bed.client, "[::]:80"));
    echo(&bed.server, at(CLIENT[0], 80), 10);
    let socket = bed.server.udp(at(SERVER[0], 7));
    let flows = || bed.control().status().unwrap().flows;
    for port in 1..=FLOWS {
        socket.send_to(b"", at(CLIENT[0], port)).unwrap();
        if port % 200 == 0 {
            wait_until("the flows", || flows() > usize::from(port));
        }
    }
    let listed = bed.json("flows");
    let udp = listed
        .as_array()
        .unwrap()
        .iter()
        .filter(|flow| flow["protocol"] == "udp");
    let remote = |flow: &serde_json::Value| {
        flow["remote"]
            .as_str()
            .unwrap()
            .parse::<SocketAddr>()
            .unwrap()
    };
    assert_eq!(
        BTreeSet::from_iter(udp.map(remote)).len(),
        usize::from(FLOWS)
    );

    for command in ["flows", "flows --json"] {
        let mut head = bed.shell(&format!("usnetctl {command} | head -2"));
        assert_has(&head.success(), &["tcp", "198.51.100.2:80", "kernel"]);
        assert_eq!(head.stderr(), "");
    }
}

pub(crate) fn explain_names_the_rule() {
    let bed = Testbed::new(Setup::PACKET);
    let _daemon = bed.daemon_with("--allow-kernel tcp:22@198.51.100.0/24");
    let _service = bed.service("serve [::]:80");
    bed.ctl("allow udp:53");
    for (question, expected) in [
        (
            "tcp 198.51.100.2 198.51.100.1:22",
            [
                "forward",
                "kernel",
                "the configuration allows tcp 0.0.0.0:22 from 198.51.100.0/24",
            ],
        ),
        (
            "TCP 203.0.113.9:1 198.51.100.1:22",
            ["refuse", "unsolicited", "no flow and no claim"],
        ),
        (
            "tcp [2001:db8::2]:1 [2001:db8::1]:80",
            [
                "forward",
                "endpoint 0",
                "service_usnet has claimed tcp [::]:80",
            ],
        ),
        (
            "udp 203.0.113.9 198.51.100.1:53",
            ["forward", "kernel", "usnetctl has allowed"],
        ),
        (
            "udp 198.51.100.1:9 203.0.113.9:9",
            ["forward", "wire", "starts a flow"],
        ),
        ("icmp 2001:db8::2 2001:db8::1", ["answer", "wire", "pings"]),
        (
            "gre 127.0.0.1 198.51.100.1",
            ["drop", "martian", "no packet from the wire"],
        ),
    ] {
        assert_has(&bed.ctl(&format!("explain {question}")), &expected);
    }
    assert_eq!(
        bed.json("explain tcp 203.0.113.9 198.51.100.1:80")[0]["to"],
        json!(["endpoint 0"])
    );
    for (question, error_text) in [
        ("tcp ::1 ::2", "port"),
        ("gre ::1 198.51.100.1", "IP versions"),
    ] {
        assert_has(
            &bed.start("usnetctl", &format!("explain {question}"))
                .failure(),
            &[error_text],
        );
    }
}

pub(crate) fn doctor_says_what_to_fix() {
    let bed = Testbed::new(Setup::PACKET);
    let healthy = [
        "not running",
        "usnetd can take it",
        "the host has no rules",
        "backend xdp",
    ];
    assert_has(&bed.ctl("doctor"), &healthy);
    let mut unprivileged =
        bed.server
            .spawn(&mut bed.command_as((4001, 4001), "usnetctl", "doctor"));
    assert_has(&unprivileged.success(), &["CAP_NET_ADMIN", "as root"]);

    bed.server.run("tc qdisc add dev wire ingress");
    let mut doctor = bed.start("usnetctl", "doctor --interface wire,eth9");
    assert_eq!(doctor.wait().code(), Some(1));
    assert_has(&doctor.stdout(), &["no such interface"]);
    // An `ingress` qdisc is an obstacle only without tcx.
    let is_in_the_way = !usnet_tests::rig::has_tcx();
    assert_eq!(doctor.stdout().contains("`ingress` qdisc"), is_in_the_way);
    let count = format!("problems to fix: {}", 1 + u8::from(is_in_the_way));
    assert_has(&doctor.stderr(), &[&count]);
    bed.server.run("tc qdisc del dev wire ingress");

    let (_daemon, _sshd) = (bed.daemon(), bed.kernel_service(&bed.server, "[::]:22"));
    assert_has(
        &bed.ctl("doctor"),
        &["switched", "seccomp", "NEW SSH LOGINS FAIL"],
    );
    bed.server.run("ethtool -K wire gro on");
    bed.server.run("nft add table inet wall; add chain inet wall in { type filter hook input priority 0; policy drop; }; add rule inet wall in tcp dport 22 accept");
    let wall = "the host's rules apply to services too";
    assert_has(&bed.ctl("doctor"), &[wall, "ethtool -K wire gro off"]);
    assert_eq!(bed.json("doctor")[0]["subject"], "kernel");
}

pub(crate) fn prometheus_reads_the_metrics() {
    let bed = Testbed::new(Setup::PACKET);
    let (mut daemon, _service) = (bed.daemon(), bed.service("serve [::]:80"));
    assert!(!is_open(&bed, 23));
    let reader = concat!(env!("CARGO_MANIFEST_DIR"), "/clients/metrics.py");
    let samples = bed
        .shell(&format!("usnetctl metrics | /usr/bin/python3 {reader}"))
        .success();
    let dropped = format!(
        "counter usnetd_dropped_frames_total interface=wire reason=unsolicited {}\n",
        bed.status().dropped["unsolicited"]
    );
    assert_has(
        &samples,
        &[
            &dropped,
            "gauge usnetd_up 1",
            "gauge usnetd_claims interface=wire 2",
            "endpoint=0",
        ],
    );
    assert!(samples.lines().all(|line| line.contains(" usnetd_")));
    assert_eq!(
        (bed.server.run("ss -Hlntu").lines())
            .filter(|line| !line.contains("127.0.0.1:") && !line.contains("[::1]:"))
            .count(),
        1,
        "only the service's shadow socket"
    );

    daemon.stop(Signal::SIGTERM);
    bed.start("usnetctl", "metrics").failure();
    let file = format!("usnetctl metrics -w a.prom; /usr/bin/python3 {reader} <a.prom");
    assert_eq!(bed.shell(&file).success(), "gauge usnetd_up 0\n");
}

pub(crate) fn explain_names_a_cut_off_listener_and_the_command_that_opens_it() {
    let bed = Testbed::new(Setup::PACKET);
    let _daemon = bed.daemon_with("--allow-kernel tcp:9100@203.0.113.0/24");
    let listener = bed.kernel_service(&bed.server, "0.0.0.0:9100");
    let _local = bed.kernel_service(&bed.server, "127.0.0.1:9101");
    let why = bed.ctl("explain tcp 198.51.100.2 198.51.100.1:9100");
    assert_has(
        &why,
        &[&format!(
            "service_kernel (process {}) listens",
            listener.id()
        )],
    );
    for unheard in [
        "tcp 198.51.100.2 198.51.100.1:9101",
        "tcp 198.51.100.2 198.51.100.9:9100",
        "udp 198.51.100.2 198.51.100.1:9100",
        "tcp 2001:db8::2 [2001:db8::1]:9100",
    ] {
        assert!(
            !bed.ctl(&format!("explain {unheard}")).contains("listens"),
            "{unheard}"
        );
    }
    assert!(!is_open(&bed, 9100));
    bed.ctl(
        why.split('`')
            .nth(1)
            .unwrap()
            .strip_prefix("sudo usnetctl")
            .unwrap(),
    );
    assert!(is_open(&bed, 9100));
}

pub(crate) fn allow_and_revoke_apply_a_whole_list_or_none_of_it() {
    let bed = Testbed::new(Setup::PACKET);
    let _daemon = bed.daemon();
    let _listeners =
        [22, 23, 24].map(|port| bed.kernel_service(&bed.server, &format!("[::]:{port}")));
    let open = || [22, 23, 24].map(|port| is_open(&bed, port));
    bed.ctl("allow tcp:22,tcp:23@198.51.100.0/24,tcp:24@203.0.113.0/24 udp:53");
    assert_eq!(open(), [true, true, false]);
    assert_has(&bed.ctl("ports"), &["[::]:53"]);
    assert_has(
        &bed.start("usnetctl", "allow tcp:24,25").failure(),
        &["write tcp:25"],
    );
    assert_has(
        &bed.start("usnetctl", "revoke tcp:22,tcp:99").failure(),
        &["tcp:99"],
    );
    assert_eq!(open(), [true, true, false]);
    bed.ctl("revoke tcp:22,tcp:23@198.51.100.0/24");
    assert_eq!(open(), [false; 3]);
}
