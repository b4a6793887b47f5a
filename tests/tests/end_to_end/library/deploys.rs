//! The ways to replace a service that `docs/guides/deploy.md` describes.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener};
use std::os::fd::OwnedFd;

use nix::sys::signal::Signal;
use usnet_tests::deploys::{self, Order, request};
use usnet_tests::rig::{Process, SERVER, Setup, Testbed, program, wait_until};

use crate::support::{at, build_stack, is_open, open_echo, ping};

/// The numbers of deploys and of clients.
const LOAD: (usize, usize) = (10, 32);

fn deploy(bed: &Testbed, devices: &str) -> Process {
    let mut command = bed.command("examples/deploy", "[::]:80");
    bed.server.spawn(command.env("USNET_SOCKETS", devices))
}

/// Starts the example as systemd would, with `listener` as its fd 3.
fn activate(bed: &Testbed, listener: &TcpListener, devices: &str) -> Process {
    let mut command = bed.command("/bin/sh", "");
    command
        .args([
            "-c",
            r#"LISTEN_PID=$$ LISTEN_FDS=1 exec "$0" 3<&0 </dev/null"#,
        ])
        .arg(program("examples/deploy"))
        .env("USNET_SOCKETS", devices);
    let listener = OwnedFd::from(listener.try_clone().unwrap());
    bed.server.spawn_with_input(&mut command, listener.into())
}

pub(crate) fn no_request_fails_while_processes_join_and_leave_a_shared_port(setup: Setup) {
    let bed = Testbed::new(setup);
    let _daemon = bed.daemon();
    let outcome = deploys::run(&bed.client, LOAD, Order::StartFirst, |_| {
        deploy(&bed, "usnetd")
    });
    assert_eq!((outcome.failures, bed.server.tcp_segments()), (vec![], 0));
}

pub(crate) fn no_request_fails_while_an_inherited_listener_passes_from_process_to_process(
    setup: Setup,
) {
    let bed = Testbed::new(setup);
    let _daemon = bed.daemon();
    let listener = bed.server.inside(|| TcpListener::bind("[::]:80")).unwrap();
    for order in [Order::StopFirst, Order::StartFirst] {
        let outcome = deploys::run(&bed.client, LOAD, order, |_| {
            activate(&bed, &listener, "usnetd")
        });
        assert_eq!((outcome.failures, bed.server.tcp_segments()), (vec![], 0));
    }
}

pub(crate) fn a_port_moves_from_the_kernel_and_back_with_no_gap(setup: Setup) {
    let bed = Testbed::new(setup);
    let _daemon = bed.daemon_with("--allow-kernel tcp:80");
    let listener = bed.server.inside(|| TcpListener::bind("[::]:80")).unwrap();
    let check = |order, start: &dyn Fn(&str) -> Process| {
        let deploy = |devices: [&str; 2]| {
            deploys::run(&bed.client, (1, LOAD.1), order, |number| {
                start(devices[number])
            })
            .failures
        };
        assert_eq!(deploy(["host", "usnetd"]), []);
        // What our stack has not given to the program cannot move to the kernel.
        let failures = deploy(["usnetd", "host"]);
        let is_reset = |&kind| kind == ErrorKind::ConnectionReset;
        assert!(
            failures.len() <= LOAD.1 && failures.iter().all(is_reset),
            "{failures:?}"
        );
    };
    for order in [Order::StopFirst, Order::StartFirst] {
        check(order, &|devices| activate(&bed, &listener, devices));
    }
    drop(listener);
    // Without this, the kernel resets what waits for a listener of its own that closes.
    bed.server.sysctl("ipv4/tcp_migrate_req", "1");
    check(Order::StartFirst, &|devices| deploy(&bed, devices));
}

pub(crate) fn the_kernel_finishes_its_connections_on_a_port_that_has_moved() {
    let bed = Testbed::new(Setup::PACKET);
    let _daemon = bed.daemon_with("--allow-kernel tcp:80");
    let mut old = bed.start("service_kernel", "hold [::]:80");
    old.wait_for_text("listening");
    let kernels = SERVER.map(|address| open_echo(&bed.client, at(address, 80)));
    kernels
        .iter()
        .for_each(|mut it| it.read_exact(&mut [0]).unwrap());
    let mut new = deploy(&bed, "usnetd");
    new.wait_for_text("listening");
    wait_until("its claims", || {
        bed.ctl("ports").contains(&new.id().to_string())
    });
    old.signal(Signal::SIGUSR1);
    old.wait_for_text("dropped");
    for (address, kernels) in SERVER.into_iter().zip(&kernels) {
        let before = bed.server.counter("TcpPassiveOpens");
        let answer = bed.client.connect(at(address, 80)).and_then(request);
        assert_eq!(answer.unwrap(), new.id());
        assert_eq!(bed.server.counter("TcpPassiveOpens"), before);
        ping(kernels);
    }
}

pub(crate) fn systemd_starts_a_service_for_its_first_connection() {
    let bed = Testbed::new(Setup::PACKET);
    let _daemon = bed.daemon_with("--allow-kernel tcp:80");
    let (variable, example) = (usnet_control::SOCKET_VARIABLE, program("examples/deploy"));
    let mut service = bed.shell(&format!(
        "exec systemd-socket-activate --listen 80 --setenv {variable} {}",
        example.display()
    ));
    service.wait_for_text("Listening on");
    for address in SERVER {
        let answer = bed.client.connect(at(address, 80)).and_then(request);
        assert_eq!(answer.unwrap(), service.id());
        assert_eq!(bed.server.counter("TcpPassiveOpens"), 1);
    }
}

pub(crate) fn a_leavers_backlog_goes_to_the_other_listener_with_its_data(setup: Setup) {
    let bed = Testbed::new(setup);
    let _daemon = bed.daemon();
    let leaver = bed.server.inside(|| {
        let socket = build_stack(&bed, "usnetd").tcp_v6().unwrap();
        socket.set_reuse_port(true).unwrap();
        socket.bind("[::]:80".parse().unwrap()).unwrap();
        socket.listen(4096).unwrap()
    });
    let waiting = Vec::from_iter((0..600).map(|index| {
        let mut stream = bed.client.connect(at(SERVER[index % 2], 80)).unwrap();
        let sent = vec![index as u8; if index < 4 { 20_000 } else { index }];
        stream.write_all(&sent).unwrap();
        stream.shutdown(Shutdown::Write).unwrap();
        (stream, sent)
    }));
    let mut heir = bed.service("hold [::]:80");
    drop(leaver);
    for (mut stream, sent) in waiting {
        let mut echoed = Vec::new();
        stream.read_to_end(&mut echoed).unwrap();
        assert_eq!(echoed, sent);
    }

    // The last listener has nobody to hand over to. What it has accepted lives on.
    let mut accepted = open_echo(&bed.client, at(SERVER[0], 80));
    accepted.read_exact(&mut [0]).unwrap();
    heir.signal(Signal::SIGUSR1);
    wait_until("the port to close", || bed.status().claims == 0);
    assert!(!is_open(&bed, 80));
    ping(&accepted);
}

pub(crate) fn the_last_listeners_backlog_is_reset() {
    let bed = Testbed::new(Setup::PACKET);
    let _daemon = bed.daemon();
    let stack = bed.server.inside(|| build_stack(&bed, "usnetd"));
    let listener = bed.server.inside(|| stack.listen("[::]:80")).unwrap();
    let mut waiting = bed.client.connect(at(SERVER[0], 80)).unwrap();
    drop(listener);
    let outcome = waiting
        .write_all(b"?")
        .and_then(|()| waiting.read(&mut [0]));
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::ConnectionReset);
}
