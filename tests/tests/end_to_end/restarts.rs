//! Either side dies, and the other carries on.

use std::io::{Read, Write};
use std::net::TcpStream;

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use usnet_devices::control::{Claim, Protocol};
use usnet_tests::rig::{SERVER, Setup, Testbed, wait_until};

use crate::{assert_reset, at, echo, finish_echo, open_echo, ping};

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

/// The claim and the news of the holder's death race, and the claim is heard first in a tie.
pub(crate) fn a_dead_holder_never_blocks_a_claim() {
    let bed = Testbed::new(Setup::PACKET);
    let _daemon = bed.daemon();
    let claim = Claim::port(Protocol::TCP, SERVER[0], 80);
    let mut clients: Vec<_> = (0..50).map(|_| bed.control()).collect();
    clients
        .iter_mut()
        .for_each(|client| drop(client.attach("wire", &[]).unwrap()));
    // The daemon looks at older connections first.
    while let Some(mut client) = clients.pop() {
        client.claim(claim, None).unwrap();
        // Not left to the close, which a child that another test is starting could delay.
        client.hang_up();
    }
}

pub(crate) fn a_service_outlives_its_daemon(setup: Setup) {
    let bed = Testbed::new(setup);
    let (mut daemon, _service) = (bed.daemon(), bed.service("serve [::]:80"));
    let streams = SERVER.map(|address| open_echo(&bed.client, at(address, 80)));
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        streams.iter().for_each(ping);
        daemon.stop(signal);
        if (setup.backend, signal) == ("macvtap", Signal::SIGKILL) {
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

        daemon = bed.daemon();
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
    let start = Instant::now();
    daemon.stop(Signal::SIGTERM);
    assert_eq!(service.wait().code(), Some(1));
    assert!(start.elapsed() >= Duration::from_secs(60));
    let error = service.stderr();
    assert!(
        error.contains("NetworkDown") && error.contains("cannot reach usnetd"),
        "{error}"
    );
}
