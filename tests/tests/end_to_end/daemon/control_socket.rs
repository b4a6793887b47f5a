//! The control socket, and usnetctl on it.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{setsockopt, sockopt};
use nix::unistd::Pid;
use serde_json::{Value, json};
use usnet_control::{Claim, Protocol};
use usnet_sys::Seqpacket;
use usnet_tests::rig::{SERVER, Setup, TIMEOUT, Testbed, wait_until};

use crate::support::{at, echo};

fn raw(bed: &Testbed) -> Seqpacket {
    Seqpacket::connect(&bed.socket(), TIMEOUT).unwrap()
}

fn ask(socket: &Seqpacket, request: Value) -> (Value, Vec<OwnedFd>) {
    socket.send(&request).unwrap();
    socket.receive().unwrap()
}

pub(crate) fn usnetctl_shows_status_and_ports() {
    let bed = Testbed::new(Setup::XDP);
    let error = bed.start("usnetctl", "status").failure();
    assert!(
        error.contains(&format!(
            "cannot reach usnetd at {}",
            bed.socket().display()
        )),
        "{error}"
    );

    let (_daemon, service) = (bed.daemon(), bed.service("serve [::]:80"));
    echo(&bed.client, at(SERVER[0], 80), 1000);
    let status = bed.start("usnetctl", "status").success();
    assert!(
        status.contains("wire: backend xdp, queues 1, MTU 1500, endpoints 1, claims 2"),
        "{status}"
    );
    let status: Value =
        serde_json::from_str(&bed.start("usnetctl", "status --json").success()).unwrap();
    assert!(
        status["interfaces"][0]["frames"]["endpoints"]["sent"].as_u64() > Some(2),
        "{status}"
    );

    let (ports, id) = (
        bed.start("usnetctl", "ports").success(),
        service.id().to_string(),
    );
    let rows: Vec<Vec<_>> = ports
        .lines()
        .map(|line| line.split_whitespace().collect())
        .collect();
    assert_eq!(
        rows[1..],
        ["0.0.0.0:80", "[::]:80"].map(|local| [
            "wire",
            "tcp",
            local,
            "*",
            "0",
            "ring",
            &id,
            "root",
            "-",
            "reading",
            "service_usnet"
        ])
    );
    let ports: Value =
        serde_json::from_str(&bed.start("usnetctl", "--json ports").success()).unwrap();
    let expected = json!({"interface": "wire", "protocol": "tcp", "port": 80, "address": "::", "endpoint": 0, "channel": "ring", "process": service.id(), "user": 0, "program": "service_usnet", "state": "reading"});
    assert_eq!(ports[1], expected);
}

pub(crate) fn only_root_and_the_allowed_group_can_connect() {
    const MEMBER: (u32, u32) = (4001, 4000);
    const STRANGER: (u32, u32) = (4002, 4002);
    let bed = Testbed::new(Setup::PACKET);
    let serve = |account| {
        bed.server
            .spawn(&mut bed.command_as(account, "service_usnet", "serve [::]:8080"))
    };
    let assert_refused = |account| {
        let error = serve(account).failure();
        assert!(
            error.contains("PermissionDenied") && error.contains("--allow-group"),
            "{error}"
        );
    };
    let daemon = bed.daemon();
    assert_refused(MEMBER);
    drop(daemon);

    let _daemon = bed.daemon_with("--allow-group 4000");
    assert_refused(STRANGER);
    let mut service = serve(MEMBER);
    service.wait_for_text("listening");
    echo(&bed.client, at(SERVER[1], 8080), 100_000);
    assert_eq!(bed.control().ports("wire").unwrap()[0].user, MEMBER.0);
}

pub(crate) fn bad_requests_are_refused_with_the_reason() {
    let bed = Testbed::new(Setup::PACKET);
    let (_daemon, _service) = (bed.daemon(), bed.service("serve 0.0.0.0:80"));
    let socket = raw(&bed);
    let claim = |port: u32| json!({"version": 1, "request": "claim", "protocol": "tcp", "address": "198.51.100.1", "port": port});
    let attach = |name: &str| json!({"version": 1, "request": "attach", "interface": name});
    let assert_refused = |request, code: &str, word: &str| {
        let (reply, _) = ask(&socket, request);
        assert!(
            reply["code"] == code && reply["message"].as_str().unwrap().contains(word),
            "{reply}"
        );
    };
    assert_refused(json!("status"), "version", "1");
    assert_refused(json!({"version": 2, "request": "status"}), "version", "1");
    assert_refused(
        json!({"version": 1, "request": "dance"}),
        "invalid",
        "dance",
    );
    assert_refused(claim(81), "invalid", "attach first");
    assert_refused(attach(&"\u{7}".repeat(10_000)), "not_found", "no interface");
    assert_eq!(ask(&socket, attach("wire")).1.len(), 3);
    assert_refused(attach("wire"), "invalid", "already");
    assert_refused(claim(70_000), "invalid", "70000");
    assert_refused(claim(80), "in_use", "endpoint 0");
    let mut release = claim(80);
    release["request"] = "release".into();
    assert_refused(release, "not_found", "does not hold");

    for (bytes, word) in [
        (vec![0xff; 10], "expected"),
        (vec![b' '; 70_000], "longer than"),
    ] {
        nix::unistd::write(&socket, &bytes).unwrap();
        let (reply, _): (Value, _) = socket.receive().unwrap();
        assert!(reply["message"].as_str().unwrap().contains(word), "{reply}");
    }
    socket
        .send_with_fds(&claim(81), &[File::open("/dev/null").unwrap()])
        .unwrap();
    assert_eq!(socket.receive::<Value>().unwrap().0["code"], "failed");
    assert_eq!(ask(&socket, claim(81)).0["reply"], "done");
    echo(&bed.client, at(SERVER[0], 80), 1000);
}

pub(crate) fn a_long_list_of_ports_is_complete() {
    let bed = Testbed::new(Setup::PACKET);
    let _daemon = bed.daemon();
    let mut endpoint = bed.control();
    let _channel = endpoint.attach("wire", &[]).unwrap();
    let address = "2001:db8:ffff:ffff:ffff:ffff:ffff:ffff".parse().unwrap();
    let remote = Some(usnet_control::Remote {
        address: std::net::IpAddr::into(address),
        port: Some(65_535),
    });
    let claims: Vec<_> = (60_000..61_000)
        .map(|port| Claim {
            protocol: Protocol::UDP,
            port: Some(port),
            address,
            remote,
        })
        .collect();
    claims
        .iter()
        .for_each(|&claim| endpoint.claim(claim, None).unwrap());
    let listed: Vec<_> = bed
        .control()
        .ports("wire")
        .unwrap()
        .iter()
        .map(|port| port.claim)
        .collect();
    assert_eq!(listed, claims);
}

pub(crate) fn a_client_that_never_reads_blocks_nobody() {
    let bed = Testbed::new(Setup::PACKET);
    let (_daemon, socket) = (bed.daemon(), raw(&bed));
    let request = json!({"version": 1, "request": "status"});
    let error = (0..100_000)
        .find_map(|_| socket.send(&request).err())
        .unwrap();
    assert!(
        matches!(
            error.kind(),
            ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
        ),
        "{error}"
    );
    let _service = bed.service("serve [::]:80");
    echo(&bed.client, at(SERVER[0], 80), 1000);
}

pub(crate) fn an_fd_that_lingers_on_close_blocks_nobody() {
    let bed = Testbed::new(Setup::PACKET);
    let (_daemon, socket) = (bed.daemon(), raw(&bed));
    let listener = bed
        .client
        .inside(|| TcpListener::bind("127.0.0.1:0"))
        .unwrap();
    let lingering = || {
        let mut unread = bed.client.connect(listener.local_addr().unwrap()).unwrap();
        unread.set_nonblocking(true).unwrap();
        while unread.write(&[0; 65_536]).is_ok() {}
        let linger = nix::libc::linger {
            l_onoff: 1,
            l_linger: 3600,
        };
        setsockopt(&unread, sockopt::Linger, &linger).unwrap();
        unread
    };
    let attach =
        json!({"version": 1, "request": "attach", "interface": "wire", "channels": ["socket"]});
    let channel = Seqpacket::from(ask(&socket, attach).1.remove(0));
    // Stop the forwarder, so that its copy of each fd is the last and its close would linger.
    let forwarder = Pid::from_raw(bed.control().status().unwrap().forwarder as i32);
    kill(forwarder, Signal::SIGSTOP).unwrap();
    socket
        .send_with_fds(&json!({"version": 1, "request": "status"}), &[lingering()])
        .unwrap();
    channel
        .send_with_fds(&"not a frame", &[lingering()])
        .unwrap();
    kill(forwarder, Signal::SIGCONT).unwrap();
    assert_eq!(socket.receive::<Value>().unwrap().0["reply"], "status");
    // No thread stays blocked in either close.
    wait_until("the closes", || {
        std::fs::read_dir(format!("/proc/{forwarder}/task"))
            .unwrap()
            .count()
            == 2
    });
    let _service = bed.service("serve [::]:80");
    echo(&bed.client, at(SERVER[0], 80), 1000);
}

pub(crate) fn an_endpoint_that_corrupts_its_ring_is_detached_alone() {
    let bed = Testbed::new(Setup::PACKET);
    let (mut daemon, _service, socket) = (bed.daemon(), bed.service("serve [::]:80"), raw(&bed));
    let (reply, descriptors) = ask(
        &socket,
        json!({"version": 1, "request": "attach", "interface": "wire"}),
    );
    let [memory, _, doorbell]: [OwnedFd; 3] = descriptors.try_into().unwrap();
    let second_ring = 65_536 + reply["channel"]["ring_bytes"].as_u64().unwrap();
    File::from(memory)
        .write_all_at(&[0x7f; 4], second_ring)
        .unwrap();
    nix::unistd::write(&doorbell, &1_u64.to_ne_bytes()).unwrap();

    assert_eq!(
        socket.receive::<Value>().unwrap_err().kind(),
        ErrorKind::UnexpectedEof
    );
    daemon.wait_for_text("the shared ring is corrupt");
    wait_until("its removal", || bed.status().endpoints == 1);
    echo(&bed.client, at(SERVER[0], 80), 1000);
}
