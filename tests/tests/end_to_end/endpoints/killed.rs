//! What the peers of a service see when it is killed.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};

use nix::sys::signal::Signal;
use usnet_tests::rig::{CLIENT, SERVER, Setup, TIMEOUT, Testbed, wait_until};

use crate::support::{at, open_echo, ping};

/// Reads to the end, without sending anything that could itself trigger a RST.
#[track_caller]
fn assert_ends_in_reset(mut stream: &TcpStream) {
    let end = io::copy(&mut stream, &mut io::sink());
    assert_eq!(end.unwrap_err().kind(), ErrorKind::ConnectionReset);
}

pub(crate) fn every_peer_of_a_killed_service_is_reset(setup: Setup) {
    let bed = Testbed::new(setup);
    let (_daemon, mut service) = (bed.daemon_with("--silent"), bed.service("serve [::]:80"));
    let idle = Vec::from_iter((0..100).map(|it| open_echo(&bed.client, at(SERVER[it % 2], 80))));
    idle.iter().for_each(ping);
    let mut stalled = bed.client.connect(at(SERVER[0], 80)).unwrap();
    stalled.write_all(b"O").unwrap();
    wait_until("a closed window", || {
        bed.client.counter("TcpExtTCPToZeroWindowAdv") > 0
    });

    let database = bed
        .client
        .inside(|| TcpListener::bind("[::]:5432"))
        .unwrap();
    let mut connector = bed.start(
        "service_usnet",
        &format!("addresses {}", at(CLIENT[1], 5432)),
    );
    let (mut outgoing, _) = database.accept().unwrap();
    outgoing.set_read_timeout(Some(TIMEOUT)).unwrap();
    outgoing.read_exact(&mut [0]).unwrap();

    service.stop(Signal::SIGKILL);
    connector.stop(Signal::SIGKILL);
    // Do not read yet: the window update would itself trigger a RST.
    wait_until("the reset", || stalled.peer_addr().is_err());
    (idle.iter().chain([&stalled, &outgoing])).for_each(assert_ends_in_reset);
}

pub(crate) fn idle_peers_are_reset_even_after_a_restart_of_the_daemon() {
    let bed = Testbed::new(Setup::PACKET);
    let (mut daemon, mut service) = (bed.daemon(), bed.service("serve [::]:80"));
    let idle = SERVER.map(|server| open_echo(&bed.client, at(server, 80)));
    idle.iter().for_each(ping);
    daemon.stop(Signal::SIGKILL);
    let (before, _daemon) = (bed.client.tcp_segments(), bed.daemon());
    wait_until("the keep-alives", || {
        bed.client.tcp_segments() >= before + 2
    });
    assert_eq!(bed.control().status().unwrap().connections, 2);
    service.stop(Signal::SIGKILL);
    idle.iter().for_each(assert_ends_in_reset);
}
