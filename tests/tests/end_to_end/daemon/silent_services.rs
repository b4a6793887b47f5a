//! `usnetctl` and services that do not answer: stopped, exhausted, hostile, or too old to be asked.

use std::os::fd::{AsFd, OwnedFd};

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use usnet_control::{Query, Report};
use usnet_sys::Seqpacket;
use usnet_tests::rig::{SERVER, Setup, TIMEOUT, Testbed, wait_until};

use super::connections::{open, sockets};
use crate::support::{assert_has, at, echo, ping};

/// Runs a command that must fail, and returns its standard output and error.
fn incomplete(bed: &Testbed, line: &str) -> (String, String) {
    let mut command = bed.start("usnetctl", line);
    assert_eq!(command.wait().code(), Some(1), "{line}");
    (command.stdout(), command.stderr())
}

/// Attaches this process, with further members in the request.
fn attach(bed: &Testbed, members: &str) -> (Seqpacket, Vec<OwnedFd>) {
    let control = Seqpacket::connect(&bed.socket(), TIMEOUT).unwrap();
    let request = format!(r#"{{"version":1,"request":"attach","interface":"wire"{members}}}"#);
    control
        .send(&serde_json::from_str::<Value>(&request).unwrap())
        .unwrap();
    let (reply, channel) = control.receive::<Value>().unwrap();
    assert_eq!(reply["reply"], "attached");
    (control, channel)
}

pub(crate) fn a_stopped_service_is_named_and_takes_no_harm() {
    let bed = Testbed::new(Setup::PACKET);
    let _daemon = bed.daemon();
    let (mut stopped, _other) = (bed.service("serve [::]:80"), bed.service("serve [::]:81"));
    let stream = open(&bed, 0, 80);
    wait_until("its counters", || {
        bed.json("endpoints")[0]["counters"]["TcpPassiveOpens"] == 1
    });
    stopped.signal(Signal::SIGSTOP);

    // A `kill` that has been given up must not take effect later.
    let (mut control, endpoints) = (bed.control(), bed.control().endpoints().unwrap());
    control
        .inspect(&endpoints[0])
        .unwrap()
        .send(&Query::Kill(Default::default()))
        .unwrap();
    let name = format!("service_usnet (pid {}, endpoint 0)", stopped.id());
    let (table, errors) = incomplete(&bed, "connections");
    assert_has(&table, &["[::]:81"]);
    assert_has(
        &errors,
        &[&format!("{name} is not answering: it is stopped")],
    );

    // Without a bound, these would fill its control connection.
    let passed = (0..1000)
        .filter(|_| control.inspect(&endpoints[0]).is_ok())
        .count();
    assert_eq!(passed, 6);
    let states = bed.json("endpoints");
    assert_eq!(
        [&states[0]["state"], &states[1]["state"]],
        ["stopped", "reading"]
    );
    assert_has(&bed.ctl("ports"), &["stopped  service_usnet"]);
    assert_has(
        &bed.ctl("explain tcp 198.51.100.2 198.51.100.1:80"),
        &[&name, "but service_usnet is stopped"],
    );
    assert_has(
        &bed.ctl("metrics"),
        &[&format!(
            "TcpPassiveOpens_total{{program=\"service_usnet\",pid=\"{}\",user=\"0\",endpoint=\"0\"}} 1",
            stopped.id()
        )],
    );

    stopped.signal(Signal::SIGCONT);
    wait_until("an answer", || {
        bed.start("usnetctl", "connections").wait().success()
    });
    assert_eq!(sockets(&bed, "--port 80").len(), 2);
    ping(&stream);
}

pub(crate) fn a_service_without_free_descriptors_survives_a_listing() {
    let bed = Testbed::new(Setup::PACKET);
    let (_daemon, service) = (bed.daemon(), bed.service("serve [::]:80"));
    let stream = open(&bed, 0, 80);
    let limit = |count| {
        bed.server
            .run(&format!("prlimit --pid {} --nofile={count}:", service.id()))
    };
    limit(3);
    for _ in 0..10 {
        assert_has(&incomplete(&bed, "connections").1, &["out of descriptors"]);
    }
    ping(&stream);
    limit(1024);
    assert_eq!(sockets(&bed, "").len(), 2);
}

pub(crate) fn a_hostile_service_is_reported_and_the_others_are_listed() {
    let bed = Testbed::new(Setup::PACKET);
    let _daemon = bed.daemon();
    let (control, _channel) = attach(&bed, r#","stack":1,"inspectable":true"#);
    let _service = bed.service("serve [::]:80");
    let report = |read: u8| {
        let counters = json!({"TcpInSegs": 7, "x} 1\nforged": 1});
        control.send(&json!({"version": 1, "request": "report", "inspections_read": read, "counters": counters})).unwrap();
    };
    let next_question = || loop {
        if let Some(socket) = control
            .receive::<Value>()
            .unwrap()
            .1
            .pop()
            .map(Seqpacket::from)
        {
            report(1);
            break (socket.receive::<Query>().unwrap().0, socket);
        }
    };
    let row = json!({"protocol": "tcp", "state": "listen", "local": "0.0.0.0:1", "remote": null, "recv_queue": 0, "send_queue": 0});
    type Misbehaviour<'a> = &'a dyn Fn(&Seqpacket);
    let misbehaviours: [(Misbehaviour, &str); 4] = [
        (&|_| {}, "has not answered in time"),
        (
            &|socket| socket.send(&json!({"\x1b[2J": 1})).unwrap(),
            "malformed",
        ),
        (
            &|socket| {
                socket
                    .send_with_fds(&Report::End, &[socket.as_fd()])
                    .unwrap()
            },
            "malformed",
        ),
        (
            &|socket| {
                socket
                    .send(&json!({"sockets": [row]}))
                    .map(|()| socket.hang_up())
                    .unwrap()
            },
            "hung up",
        ),
    ];
    for (misbehave, error) in misbehaviours {
        let mut listing = bed.start("usnetctl", "connections");
        let (query, socket) = next_question();
        assert_eq!(query, Query::Ping);
        socket.send(&Report::End).unwrap();
        let (_, socket) = next_question();
        misbehave(&socket);
        assert_eq!(listing.wait().code(), Some(1));
        assert_has(&listing.stdout(), &["[::]:80"]);
        assert_has(&listing.stderr(), &["endpoint 0) is not answering", error]);
        assert!(!listing.stderr().contains('\x1b'));
    }
    assert_eq!(bed.json("endpoints")[0]["state"], "not-reading");
    let metrics = bed.ctl("metrics");
    assert!(
        metrics.contains("endpoint=\"0\"} 7\n") && !metrics.contains("forged"),
        "{metrics}"
    );
}

pub(crate) fn an_older_service_gets_no_message_and_its_pool_is_one_row() {
    let bed = Testbed::new(Setup::PACKET);
    let _daemon = bed.daemon();
    let (control, _channel) = attach(&bed, "");
    for port in (40_000..40_300).step_by(3).chain([80, 81, 82, 83]) {
        control.send(&json!({"version": 1, "request": "claim", "protocol": "tcp", "address": "0.0.0.0", "port": port})).unwrap();
        assert_eq!(control.receive::<Value>().unwrap().0["reply"], "done");
    }
    let _service = bed.service("serve 0.0.0.0:8080");
    echo(&bed.client, at(SERVER[0], 8080), 1);

    let mut listing = bed.start("usnetctl", "connections");
    assert_has(&listing.success(), &["0.0.0.0:8080"]);
    assert_has(&listing.stderr(), &["endpoint 0) is left out"]);
    assert_eq!(bed.json("endpoints")[0]["state"], Value::Null);
    let refusal = bed
        .control()
        .inspect(&bed.control().endpoints().unwrap()[0])
        .unwrap_err();
    assert_has(&refusal.to_string(), &["cannot be inspected"]);

    let table = bed.ctl("ports");
    assert_has(&table, &["0.0.0.0:40000-40297(100) ", "0.0.0.0:83 "]);
    assert_eq!(
        [
            table.lines().count(),
            bed.ctl("ports --all").lines().count()
        ],
        [7, 106]
    );
    assert_eq!(bed.json("ports").as_array().unwrap().len(), 105);
    assert!(!control.is_readable());
}
