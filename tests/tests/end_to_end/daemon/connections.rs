//! `usnetctl connections` and `kill`, the services' counters, and `tcp_info`.

use std::collections::BTreeSet;
use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};
use usnet_control::COUNTERS;
use usnet_sockets::{TcpInfo, TcpState};
use usnet_tests::rig::{CLIENT, SERVER, Setup, Testbed, number_after, wait_for, wait_until};

use crate::support::{assert_has, assert_reset, at, build_stack, echo, open_echo, ping};

pub(super) fn sockets(bed: &Testbed, filters: &str) -> Vec<Value> {
    serde_json::from_value(bed.json(&format!("connections {filters}"))).unwrap()
}

/// Opens a connection to the test service, and waits until that has it.
pub(super) fn open(bed: &Testbed, version: usize, port: u16) -> TcpStream {
    let stream = open_echo(&bed.client, at(SERVER[version], port));
    ping(&stream);
    stream
}

pub(crate) fn every_kind_of_socket_is_listed_once_and_filters_select() {
    let bed = Testbed::new(Setup::PACKET);
    // Each service then has two endpoints.
    bed.server.add_veth(&bed.client, "other", 1);
    let _daemon = bed.daemon_with("--interface other");
    let (web, _udp) = (
        bed.service("serve [::]:80"),
        bed.service("udp-echo 0.0.0.0:53"),
    );
    let _slow = bed.service("serve-later 0.0.0.0:81 /nonexistent");
    let (v4, _v6) = (open(&bed, 0, 80), open(&bed, 1, 80));
    let mut waiting = bed.client.connect(at(SERVER[0], 81)).unwrap();
    waiting
        .write_all(b"unread")
        .and_then(|()| waiting.shutdown(Shutdown::Write))
        .unwrap();
    let mut finished = bed.client.connect(at(SERVER[0], 80)).unwrap();
    finished
        .write_all(b"A")
        .and_then(|()| finished.read_to_end(&mut Vec::new()))
        .unwrap();
    drop(finished);

    let summary = |it: &Value| {
        format!(
            "{} {} {} {}",
            it["protocol"], it["state"], it["local"], it["recv_queue"]
        )
        .replace('"', "")
    };
    let expected = [
        "tcp listen [::]:80 0",
        "tcp established 198.51.100.1:80 0",
        "tcp established [2001:db8::1]:80 0",
        "tcp time-wait 198.51.100.1:80 0",
        "udp unconnected 0.0.0.0:53 0",
        "tcp listen 0.0.0.0:81 1",
        "tcp close-wait 198.51.100.1:81 6",
    ];
    wait_until("the last ACKs", || {
        let all = sockets(&bed, "");
        all.iter().all(|it| it["send_queue"] == 0)
            && BTreeSet::from_iter(all.iter().map(summary)) == expected.map(String::from).into()
    });

    let peer = v4.local_addr().unwrap();
    let row = &sockets(
        &bed,
        &format!("--remote-port {} --remote {}", peer.port(), peer.ip()),
    )[0];
    assert_eq!(
        json!([
            row["program"],
            row["process"],
            row["remote"],
            row["tcp"]["bytes_received"],
            row["tcp"]["bytes_acked"]
        ]),
        json!(["service_usnet", web.id(), peer, 101, 100])
    );
    assert!(
        ["rtt_us", "cwnd", "mss", "snd_wnd", "age_ms"]
            .iter()
            .all(|key| row["tcp"][key].as_u64() > Some(0)),
        "{row}"
    );
    for (filters, count) in [
        ("", 7),
        ("--protocol udp", 1),
        ("--state listen,close-wait", 3),
        ("--state established --local 2001:db8::/64", 1),
        ("--remote 198.51.100.0/24", 3),
        ("--port 53 --port 81", 3),
        ("--remote-port 80", 0),
        (&format!("--pid {} --local-port 80,81", web.id()), 4),
        ("--program service_usnet --user root", 7),
        ("--program nginx", 0),
    ] {
        assert_eq!(sockets(&bed, filters).len(), count, "{filters}");
    }
    let table = bed.ctl("connections");
    assert_has(
        &table,
        &[
            "RECV-Q",
            "1/4096",
            &peer.to_string(),
            "ms ",
            &format!("{}  service_usnet\n", web.id()),
        ],
    );
    assert_eq!(table.lines().count(), 8);
}

pub(crate) fn a_listing_misses_no_connection_while_others_come_and_go(setup: Setup) {
    const COUNT: usize = 500;
    let bed = Testbed::new(setup);
    let (_daemon, _services) = (bed.daemon(), bed.service("serve [::]:80"));
    let streams = Vec::from_iter((0..COUNT).map(|_| open(&bed, 1, 80)));
    let peers = BTreeSet::from_iter(
        streams
            .iter()
            .map(|it| it.local_addr().unwrap().to_string()),
    );
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let churn = (0..20_000).take_while(|_| !is_done.load(Ordering::SeqCst));
        scope.spawn(|| churn.for_each(|_| echo(&bed.client, at(SERVER[0], 80), 1)));
        for _ in 0..10 {
            let listed = sockets(&bed, "--remote 2001:db8::2");
            assert_eq!(listed.len(), COUNT);
            assert_eq!(
                BTreeSet::from_iter(
                    listed
                        .iter()
                        .map(|it| it["remote"].as_str().unwrap().into())
                ),
                peers
            );
        }
        is_done.store(true, Ordering::SeqCst);
    });
}

pub(crate) fn kill_resets_the_matching_connections_and_no_others() {
    let bed = Testbed::new(Setup::PACKET);
    let _daemon = bed.daemon();
    let (_service, _peer) = (
        bed.service("serve [::]:80"),
        bed.kernel_service(&bed.client, "[::]:7"),
    );
    let (v4, v6) = (open(&bed, 0, 80), open(&bed, 1, 80));
    // Without a background thread, it answers from within its blocked `read`.
    let mut reader = bed.command("service_usnet", "keep-alive 198.51.100.2:7");
    let mut reader = bed
        .server
        .spawn(reader.env("USNET_SOCKETS_THREAD", "false"));
    reader.wait_for_text("connected");
    for (line, error) in [
        ("kill", "--all"),
        ("kill --protocol tcp", "--all"),
        ("kill --all --protocol udp", "only TCP"),
    ] {
        assert_has(&bed.start("usnetctl", line).failure(), &[error]);
    }
    let mut nothing = bed.start("usnetctl", "kill --state listen");
    assert_eq!(nothing.wait().code(), Some(1));
    assert_has(&nothing.stderr(), &["no connection matches"]);

    let killed = bed.json("kill --remote 198.51.100.2 --local-port 80");
    assert_eq!(
        json!([killed[0]["remote"], killed[1]]),
        json!([v4.local_addr().unwrap(), null])
    );
    assert_eq!(
        (&v4).read(&mut [0]).unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
    ping(&v6);
    assert!(reader.is_running());
    bed.ctl("kill --all");
    assert_has(&reader.failure(), &["ConnectionAborted"]);
    assert_reset(&v6);
    echo(&bed.client, at(SERVER[0], 80), 1000);
}

pub(crate) fn a_user_sees_and_kills_only_their_own_connections() {
    const USERS: [(u32, u32); 2] = [(4001, 4000), (4002, 4000)];
    let bed = Testbed::new(Setup::PACKET);
    let _daemon = bed.daemon_with("--allow-group 4000");
    let run = |user, name, line: &str| bed.server.spawn(&mut bed.command_as(user, name, line));
    let services = USERS.map(|user| {
        let mut service = run(user, "service_usnet", &format!("serve [::]:{}", user.0));
        service.wait_for_text("listening");
        service
    });
    let [own, foreign] = USERS.map(|user| open(&bed, 0, user.0 as u16));
    assert_eq!(sockets(&bed, "").len(), 4);
    let table = run(USERS[0], "usnetctl", "connections").success();
    assert_eq!(
        (table.matches(":4001 ").count(), table.lines().count()),
        (2, 3)
    );

    // The daemon enforces it too.
    let script = r#"
import json, socket, sys
control = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
control.connect(sys.argv[1])
request = {"version": 1, "request": "inspect", "endpoint": 1, "process": int(sys.argv[2])}
ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
socket.send_fds(control, [json.dumps(request).encode()], [theirs.fileno()])
print(control.recv(1000).decode())"#;
    let mut python = std::process::Command::new("setpriv");
    python.args([
        "--reuid=4001",
        "--regid=4000",
        "--clear-groups",
        "/usr/bin/python3",
        "-I",
        "-c",
        script,
    ]);
    python.arg(bed.socket()).arg(services[1].id().to_string());
    assert_has(
        &bed.server.spawn(&mut python).success(),
        &["\"denied\"", "only root"],
    );

    run(USERS[0], "usnetctl", "kill --all").success();
    assert_reset(&own);
    ping(&foreign);
}

/// Drops what the server sends on `port`, until `nft flush ruleset`.
fn drop_at_client(bed: &Testbed, port: u16) {
    let chain = "add chain inet loss in { type filter hook input priority 0; }";
    bed.client.run(&format!(
        "nft add table inet loss; {chain}; add rule inet loss in tcp dport {port} drop"
    ));
}

pub(crate) fn the_metrics_count_what_a_service_does() {
    let bed = Testbed::new(Setup::PACKET);
    let (_daemon, _peer) = (bed.daemon(), bed.kernel_service(&bed.client, "[::]:7"));
    bed.server.inside(|| {
        let stack = build_stack(&bed, "usnetd");
        let value = |name: &str| {
            let metrics = bed.ctl("metrics");
            let line = metrics
                .lines()
                .find(|it| it.starts_with(&format!("usnetd_service_{name}_total{{")));
            line.map_or(0, |line| number_after::<u64>("} ", line))
        };
        let expect = |name: &str, least| wait_until(name, || value(name) >= least);

        stack.connect(at(CLIENT[0], 9)).unwrap_err();
        let mut stream = stack.connect(at(CLIENT[0], 7)).unwrap();
        drop_at_client(&bed, 7);
        stream.write_all(b"I").unwrap();
        ["TcpRetransSegs", "TcpExtTCPTimeouts"]
            .iter()
            .for_each(|name| expect(name, 1));
        bed.client.run("nft flush ruleset");
        assert!(sockets(&bed, "--port 7")[0]["tcp"]["retrans"].as_u64() > Some(0));
        bed.ctl("kill --port 7");

        let listener = stack.tcp_v4().unwrap();
        listener.bind(at(SERVER[0], 80)).unwrap();
        let _listener = listener.listen(0).unwrap();
        let _queued = bed.client.connect(at(SERVER[0], 80)).unwrap();
        let _dropped = bed
            .client
            .start("curl --silent --noproxy * http://198.51.100.1/");

        let (ours, theirs) = (
            stack.bind_udp(at(SERVER[0], 53)).unwrap(),
            bed.client.udp(at(CLIENT[0], 53)),
        );
        ours.set_recv_buffer_size(1).unwrap();
        ours.send_to(b"", at(CLIENT[0], 53)).unwrap();
        (0..10).for_each(|_| _ = theirs.send_to(&[0; 1400], at(SERVER[0], 53)).unwrap());
        wait_until("the datagrams", || {
            value("UdpInDatagrams") + value("UdpRcvbufErrors") == 10
        });
        [
            "TcpOutRsts",
            "TcpExtListenOverflows",
            "TcpExtListenDrops",
            "UdpRcvbufErrors",
        ]
        .iter()
        .for_each(|name| expect(name, 1));
        ["TcpInSegs", "TcpOutSegs"]
            .iter()
            .for_each(|name| expect(name, 5));
        let exact = [
            "TcpActiveOpens",
            "TcpAttemptFails",
            "TcpEstabResets",
            "TcpPassiveOpens",
            "UdpOutDatagrams",
        ];
        assert_eq!(exact.map(value), [2, 1, 1, 1, 1]);
        assert_eq!(
            sockets(&bed, "--protocol udp")[0]["drops"],
            value("UdpRcvbufErrors")
        );

        assert_has(
            &bed.ctl("explain tcp 198.51.100.2 198.51.100.1:80"),
            &["is not accepting: its backlog is full"],
        );
        assert_has(
            &bed.ctl("explain udp 198.51.100.2 198.51.100.1:53"),
            &["the receive buffer is full"],
        );
        let reader = concat!(env!("CARGO_MANIFEST_DIR"), "/clients/metrics.py");
        let samples = bed
            .shell(&format!("usnetctl metrics | /usr/bin/python3 {reader}"))
            .success();
        for (name, _) in COUNTERS {
            assert_has(
                &samples,
                &[&format!(
                    "counter usnetd_service_{name}_total program=end_to_end"
                )],
            );
        }
    });
}

pub(crate) fn a_stream_has_the_same_figures_on_both_stacks() {
    let bed = Testbed::new(Setup::PACKET);
    let _daemon = bed.daemon();
    let listener = bed.client.inside(|| TcpListener::bind("[::]:7")).unwrap();
    for devices in ["usnetd", "host"] {
        bed.server.inside(|| {
            let stack = build_stack(&bed, devices);
            let (mut ours, mut theirs) = (
                stack.connect(at(CLIENT[0], 7)).unwrap(),
                listener.accept().unwrap().0,
            );
            let info_when = |ours: &usnet_sockets::TcpStream, condition: fn(&TcpInfo) -> bool| {
                wait_for("the figures", || {
                    Some(ours.tcp_info().unwrap()).filter(condition)
                })
            };
            ours.write_all(&[0; 3000])
                .and_then(|()| theirs.write_all(&[0; 500]))
                .unwrap();
            ours.read_exact(&mut [0; 200]).unwrap();
            let info = info_when(&ours, |it| it.send_queue == 0);
            // The kernel counts its SYN.
            let is_kernel = devices == "host";
            assert_eq!(
                (info.state, info.recv_queue, info.mss),
                (TcpState::Established, 300, 1448)
            );
            assert_eq!(
                (info.bytes_acked, info.bytes_received),
                (3000 + u64::from(is_kernel), 500)
            );
            assert!(
                info.rtt
                    .is_some_and(|rtt| rtt + std::time::Duration::from_millis(190) < info.rto),
                "{info:?}"
            );
            assert!(
                info.congestion_window >= 10
                    && info.peer_window > 10_000
                    && info.age.is_none() == is_kernel,
                "{info:?}"
            );

            drop_at_client(&bed, 7);
            ours.write_all(&[0; 70]).unwrap();
            assert_eq!(info_when(&ours, |it| it.retransmissions > 0).send_queue, 70);
            bed.client.run("nft flush ruleset");
            ours.shutdown(Shutdown::Write).unwrap();
            info_when(&ours, |it| it.state == TcpState::FinWait2);

            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_io()
                .build()
                .unwrap();
            let _entered = runtime.enter();
            let ours = usnet_sockets::tokio::TcpStream::from_std(ours).unwrap();
            assert_eq!(ours.tcp_info().unwrap().recv_queue, 300);
        });
    }
}
