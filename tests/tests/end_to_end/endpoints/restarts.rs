//! A service or the daemon dies, and the other carries on.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use usnet_control::{Claim, Protocol};
use usnet_tests::rig::{CLIENT, SERVER, Setup, Testbed, wait_until};

use crate::support::{
    assert_has, assert_reset, at, build_stack, echo, finish_echo, is_open, open_echo, ping,
};

pub(crate) fn a_killed_service_gets_its_port_back_at_once(setup: Setup) {
    let bed = Testbed::new(setup);
    let _daemon = bed.daemon();
    let mut old: Option<TcpStream> = None;
    for _ in 0..10 {
        let mut service = bed.service("serve [::]:80");
        old.iter().for_each(assert_reset);
        let stream = open_echo(&bed.client, at(SERVER[0], 80));
        ping(&stream);
        old = Some(stream);
        service.stop(Signal::SIGKILL);
    }
    wait_until("its claims to end", || bed.status().claims == 0);
}

/// A new claim races with the previous holder's disconnect. The daemon may see the claim first.
pub(crate) fn a_dead_holder_never_blocks_a_claim() {
    let bed = Testbed::new(Setup::PACKET);
    let _daemon = bed.daemon();
    let claim = Claim::port(Protocol::TCP, SERVER[0], 80);
    let mut clients: Vec<_> = (0..50).map(|_| bed.control()).collect();
    clients
        .iter_mut()
        .for_each(|client| drop(client.attach("wire", &[]).unwrap()));
    // The daemon serves older connections first, so go from the newest to the oldest.
    while let Some(mut client) = clients.pop() {
        client.claim(claim, None).unwrap();
        // Shut down explicitly: a child that another test is forking could delay a plain close.
        client.hang_up();
    }
}

pub(crate) fn a_service_outlives_its_daemon(setup: Setup) {
    let bed = Testbed::new(setup);
    let start = || bed.daemon_with("--on-crash open");
    let (mut daemon, _service) = (start(), bed.service("serve [::]:80"));
    let streams = SERVER.map(|address| open_echo(&bed.client, at(address, 80)));
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        streams.iter().for_each(ping);
        daemon.stop(signal);
        if setup.always_fails_closed() && signal == Signal::SIGKILL {
            bed.start("usnetd", "--release").success();
        }

        // The kernel has the interface now, and neither serves the port nor resets its peers.
        let before = bed.server.tcp_segments();
        let mut early = bed
            .client
            .start(&format!("curl --silent --noproxy * http://{}/", SERVER[0]));
        wait_until("a repeated SYN", || bed.server.tcp_segments() >= before + 2);
        assert!(early.is_running());
        streams
            .iter()
            .for_each(|mut stream| stream.write_all(b"?").unwrap());
        wait_until("the segments", || bed.server.tcp_segments() >= before + 4);
        echo(&bed.server, at(SERVER[0], 80), 100);

        daemon = start();
        wait_until("the claims", || bed.status().claims == 2);
        assert_eq!(early.success(), "Hello, world\n");
        streams
            .iter()
            .for_each(|mut stream| stream.read_exact(&mut [0]).unwrap());
    }
    streams
        .iter()
        .for_each(|stream| finish_echo(stream, 1_000_000));
}

pub(crate) fn sockets_fail_once_the_daemon_has_been_gone_for_a_minute() {
    let bed = Testbed::new(Setup::PACKET);
    let (mut daemon, mut service) = (bed.daemon(), bed.service("serve [::]:80"));
    bed.server.inside(|| {
        let stack = build_stack(&bed, "usnetd");
        let (listener, start) = (stack.listen("0.0.0.0:81").unwrap(), Instant::now());
        daemon.stop(Signal::SIGTERM);
        assert_eq!(service.wait().code(), Some(1));
        assert!(start.elapsed() >= Duration::from_secs(60));
        assert_has(&service.stderr(), &["NetworkDown", "cannot reach usnetd"]);
        assert_eq!(
            listener.accept().unwrap_err().kind(),
            ErrorKind::NetworkDown
        );
        let refusal = stack.connect(at(CLIENT[0], 80)).unwrap_err();
        assert_has(&refusal.to_string(), &["cannot reach usnetd"]);

        // A program that survives the error, as axum does, serves again.
        let _daemon = bed.daemon();
        wait_until("the claim", || bed.status().claims == 1);
        let theirs = bed.client.connect(at(SERVER[0], 81)).unwrap();
        assert_eq!(listener.accept().unwrap().1, theirs.local_addr().unwrap());
    });
}

pub(crate) fn a_bind_and_a_connect_wait_for_the_next_daemon() {
    let bed = Testbed::new(Setup::PACKET);
    let start = || bed.daemon_with("--on-crash closed");
    let (mut daemon, _peer) = (start(), bed.kernel_service(&bed.client, "[::]:80"));
    bed.server.inside(|| {
        let (stack, begun) = (build_stack(&bed, "usnetd"), Barrier::new(3));
        daemon.stop(Signal::SIGUSR2);
        thread::scope(|scope| {
            let listener = scope.spawn(|| (begun.wait(), stack.listen("0.0.0.0:80")).1);
            let stream = scope.spawn(|| (begun.wait(), stack.connect(at(CLIENT[0], 80))).1);
            begun.wait();
            daemon = start();
            let mut stream = stream.join().unwrap().unwrap();
            stream.write_all(b"E?").unwrap();
            stream.read_exact(&mut [0]).unwrap();
            let _listener = listener.join().unwrap().unwrap();
            assert!(is_open(&bed, 80));
        });
    });
    assert_eq!(bed.server.tcp_segments(), 0);
}

pub(crate) fn a_port_that_another_took_meanwhile_fails_until_it_is_free() {
    let bed = Testbed::new(Setup::PACKET);
    let mut daemon = bed.daemon();
    let mut services = ["serve 0.0.0.0:80", "axum [::]:81"].map(|it| bed.service(it));
    services
        .iter_mut()
        .for_each(|it| it.signal(Signal::SIGSTOP));
    daemon.stop(Signal::SIGTERM);
    let (_daemon, mut rival) = (bed.daemon(), bed.control());
    let _queues = rival.attach("wire", &[]).unwrap();
    for port in [80, 81] {
        let claim = Claim::port(Protocol::TCP, [0; 4].into(), port);
        rival.claim(claim, None).unwrap();
    }
    services
        .iter_mut()
        .for_each(|it| it.signal(Signal::SIGCONT));
    assert_eq!(services[0].wait().code(), Some(1));
    assert_has(&services[0].stderr(), &["AddrInUse", "is held by"]);
    wait_until("its claim for IPv6", || bed.status().claims == 3);
    rival.hang_up();
    let curl = format!("curl --silent --noproxy * http://{}:81/", SERVER[0]);
    wait_until("an answer", || bed.client.start(&curl).wait().success());
}

pub(crate) fn a_daemon_without_one_of_a_services_interfaces_serves_the_other() {
    let bed = Testbed::new(Setup::PACKET);
    bed.server.add_veth(&bed.client, "second", 1);
    let mut daemon = bed.daemon_with("--interface second");
    let mut command = bed.command("service_usnet", "serve [::]:80");
    command.env("USNET_SOCKETS", "usnetd:second usnetd:wire");
    let mut service = bed.server.spawn(&mut command);
    service.wait_for_text("listening");
    daemon.stop(Signal::SIGTERM);
    let _daemon = bed.daemon();
    wait_until("the claims", || bed.status().claims == 2);
    echo(&bed.client, at(SERVER[0], 80), 1000);
}
