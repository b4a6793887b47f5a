//! Source ports and connections, which need no claims: how many there can be, what a restart of the
//! daemon does to them, and what happens while the daemon does not answer.

use std::io::{ErrorKind, Read, Write};
use std::net::SocketAddr;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use socket2::{Domain, Socket, Type};
use usnet_tests::rig::{CLIENT, Process, SERVER, Setup, Testbed, number_after, wait_until};

use crate::support::{UdpEchoServer, at, build_stack, crash_forwarder, echo, open_echo, ping};

fn backend(bed: &Testbed) -> Process {
    let mut backend = bed
        .client
        .spawn(&mut bed.command("service_kernel", "hold [::]:80"));
    backend.wait_for_text("listening");
    backend
}

fn dial(bed: &Testbed, to: SocketAddr, count: usize) -> Process {
    let mut dialler = bed.start("service_usnet", &format!("dial {to} {count}"));
    dialler.wait_for_text("connected");
    dialler
}

fn check_round(dialler: &mut Process, round: usize) {
    dialler.signal(Signal::SIGUSR1);
    dialler.wait_for_text(&format!("round {round} answered"));
}

pub(crate) fn thousands_of_connections_to_one_backend_need_no_claim(setup: Setup) {
    let bed = Testbed::new(setup);
    let (_daemon, _backend) = (bed.daemon(), backend(&bed));
    let mut dialler = dial(&bed, at(CLIENT[0], 80), 3000);
    check_round(&mut dialler, 1);
    assert_eq!((bed.status().claims, bed.server.tcp_segments()), (0, 0));
}

pub(crate) fn processes_and_the_kernel_share_a_small_port_range() {
    let bed = Testbed::new(Setup::PACKET);
    bed.server.sysctl("ipv4/ip_local_port_range", "40000 40159");
    let (_daemon, _backend, to) = (bed.daemon(), backend(&bed), at(CLIENT[0], 80));
    let connect_kernel = || {
        let mut stream = open_echo(&bed.server, to);
        stream.read_exact(&mut [0]).unwrap();
        stream
    };
    // Services can use 140 of the 160 ports, so these three meet each other's tuples often.
    let before = Vec::from_iter((0..10).map(|_| connect_kernel()));
    let mut diallers = [40; 3].map(|count| dial(&bed, to, count));
    let after = Vec::from_iter((0..10).map(|_| connect_kernel()));
    let error = bed
        .start("service_usnet", &format!("dial {to} 30"))
        .failure();
    assert!(error.contains("AddrNotAvailable"), "{error}");
    before.iter().chain(&after).for_each(ping);
    diallers.iter_mut().for_each(|it| check_round(it, 1));
}

pub(crate) fn a_connect_from_a_bound_port_fails_at_once_if_its_tuple_is_taken() {
    let bed = Testbed::new(Setup::PACKET);
    let (_daemon, _backend) = (bed.daemon(), backend(&bed));
    let connect = |port| {
        let socket = build_stack(&bed, "usnetd").tcp_v4()?;
        socket.set_reuse_address(true)?;
        socket.bind(at(SERVER[0], port))?;
        socket.connect(at(CLIENT[0], 80))
    };
    for port in [5000, 40_000] {
        let _first = bed.server.inside(|| connect(port)).unwrap();
        let error = bed.server.inside(|| connect(port)).unwrap_err().kind();
        assert!(
            matches!(error, ErrorKind::AddrInUse | ErrorKind::AddrNotAvailable),
            "{error}"
        );
    }
    let kernels = bed.server.inside(|| {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        socket.bind(&at(SERVER[0], 5001).into())?;
        socket.connect(&at(CLIENT[0], 80).into()).map(|()| socket)
    });
    let error = bed.server.inside(|| connect(5001)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::AddrNotAvailable);
    ping(&kernels.unwrap().into());
}

pub(crate) fn a_restart_of_the_daemon_keeps_every_kind_of_connection(setup: Setup) {
    let bed = Testbed::new(setup);
    let (mut daemon, _backend) = (bed.daemon(), backend(&bed));
    let _sharers = [(); 2].map(|()| bed.service("hold [::]:80"));
    let mut drained = bed.service("hold [::]:81");
    wait_until("the claims", || bed.status().claims == 4);
    let accepted = Vec::from_iter((0..100).map(|index| {
        let mut stream = open_echo(
            &bed.client,
            at(SERVER[index % 2], 80 + u16::from(index < 20)),
        );
        stream.read_exact(&mut [0]).unwrap();
        stream
    }));
    drained.signal(Signal::SIGUSR1);
    let mut diallers = CLIENT.map(|peer| dial(&bed, at(peer, 80), 250));
    for (round, signal) in (1..).zip([Some(Signal::SIGUSR2), Some(Signal::SIGKILL), None]) {
        match signal {
            Some(signal) => _ = daemon.stop(signal),
            None => crash_forwarder(&bed, Signal::SIGKILL),
        }
        // The peers speak first, before any service has attached again.
        accepted
            .iter()
            .for_each(|mut it| it.write_all(b"?").unwrap());
        if signal.is_some() {
            daemon = bed.daemon();
        }
        accepted
            .iter()
            .for_each(|mut it| it.read_exact(&mut [0]).unwrap());
        diallers.iter_mut().for_each(|it| check_round(it, round));
    }
}

pub(crate) fn each_question_can_have_a_udp_socket_of_its_own(setup: Setup) {
    let bed = Testbed::new(setup);
    let (_daemon, _server) = (bed.daemon(), UdpEchoServer::on(&bed.client, 53));
    for peer in CLIENT {
        bed.start("service_usnet", &format!("ask {} 1000", at(peer, 53)))
            .success();
    }
    assert_eq!(bed.server.counter("UdpInDatagrams"), 0);
    wait_until("the claims to end", || bed.status().claims == 0);
}

pub(crate) fn a_forked_child_does_not_keep_a_killed_parents_port() {
    let bed = Testbed::new(Setup::PACKET);
    let _daemon = bed.daemon();
    let mut parent = bed.start("service_usnet", "listen-and-fork [::]:80");
    parent.wait_for_text("lives on");
    let child = Pid::from_raw(number_after("child", &parent.stdout()));
    parent.stop(Signal::SIGKILL);
    let _next = bed.service("serve [::]:80");
    echo(&bed.client, at(SERVER[0], 80), 100);
    kill(child, Signal::SIGKILL).unwrap();
}

pub(crate) fn one_user_runs_a_hundred_services() {
    let bed = Testbed::new(Setup::PACKET);
    let _daemon = bed.daemon_with("--allow-group 1000");
    let ports = 8000..8100;
    let mut services = Vec::from_iter(ports.clone().map(|port| {
        let arguments = format!("serve [::]:{port}");
        bed.server
            .spawn(&mut bed.command_as((1000, 1000), "service_usnet", &arguments))
    }));
    services
        .iter_mut()
        .for_each(|it| it.wait_for_text("listening"));
    ports.for_each(|port| echo(&bed.client, at(SERVER[0], port), 100));
}

/// The daemon is stopped as a whole, so a call that waited for it would hang its runtime for 10 s, and
/// then fail.
pub(crate) fn tokio_and_mio_go_on_while_the_daemon_does_not_answer() {
    let bed = Testbed::new(Setup::PACKET);
    let (_daemon, _backend) = (bed.daemon(), backend(&bed));
    let forwarder = Pid::from_raw(bed.control().status().unwrap().forwarder as i32);
    kill(forwarder, Signal::SIGSTOP).unwrap();
    let mut service = bed.start("service_usnet", &format!("impatient {}", at(CLIENT[0], 80)));
    service.wait_for_text("still running");
    kill(forwarder, Signal::SIGCONT).unwrap();
    service.wait_for_text("all ready");
    for port in 80..83 {
        bed.client.connect(at(SERVER[0], port)).unwrap();
    }
}
