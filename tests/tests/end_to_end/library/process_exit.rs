//! What happens to connections when a process exits, has children, or loses its peer.

use std::io::{ErrorKind, Read};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use usnet_tests::pattern::pattern;
use usnet_tests::rig::{CLIENT, Process, SERVER, Setup, TIMEOUT, Testbed, wait_until};

use crate::support::{WRITE_LEN, at, echo, small_buffer_listener};

/// Starts a program that writes and exits, and returns once it has written.
fn start_writer(
    bed: &Testbed,
    listener: &TcpListener,
    command: &mut Command,
) -> (Process, TcpStream) {
    let mut program = bed.server.spawn(command);
    program.wait_for_text("written");
    let stream = listener.accept().unwrap().0;
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    (program, stream)
}

fn sender(bed: &Testbed, len: usize, how: &str) -> Command {
    bed.command(
        "service_usnet",
        &format!("send {} {len} {how}", at(CLIENT[0], 80)),
    )
}

pub(crate) fn what_was_written_arrives_however_the_process_ends() {
    let bed = Testbed::new(Setup::PACKET);
    let (_daemon, listener) = (bed.daemon(), small_buffer_listener(&bed.client));
    for how in ["return", "exit", "thread"] {
        let (mut program, mut stream) =
            start_writer(&bed, &listener, &mut sender(&bed, WRITE_LEN, how));
        let mut received = Vec::new();
        stream.read_to_end(&mut received).unwrap();
        assert!(
            received == pattern(WRITE_LEN),
            "{how}: {} bytes",
            received.len()
        );
        program.success();
        assert_eq!(program.stderr(), "");
    }
}

pub(crate) fn an_exit_waits_a_bounded_time_and_only_for_data() {
    let bed = Testbed::new(Setup::PACKET);
    let (_daemon, listener) = (bed.daemon(), small_buffer_listener(&bed.client));
    // A peer that never reads gets a RST, so that it knows that data is missing.
    let (mut program, mut stream) = start_writer(
        &bed,
        &listener,
        sender(&bed, WRITE_LEN, "return").env("USNET_SOCKETS_LINGER", "1"),
    );
    program.success();
    wait_until("the reset", || stream.peer_addr().is_err());
    assert_eq!(
        stream
            .read_to_end(&mut Vec::new())
            .map_err(|error| error.kind()),
        Err(ErrorKind::ConnectionReset)
    );

    // The exit does not wait for a peer that has all the data, even if the FIN never arrives.
    let chain = "add chain inet deaf in { type filter hook input priority 0; }";
    bed.client.run(&format!(
        "nft add table inet deaf; {chain}; add rule inet deaf in tcp flags & fin == fin meta length <= 52 drop"
    ));
    let (mut program, _stream) = start_writer(
        &bed,
        &listener,
        sender(&bed, 100, "return").env("USNET_SOCKETS_LINGER", "3600"),
    );
    program.success();
}

pub(crate) fn children_leave_the_parents_sockets_alone() {
    let bed = Testbed::new(Setup::PACKET);
    let (_daemon, mut service) = (bed.daemon(), bed.service("children [::]:80"));
    for address in SERVER {
        echo(&bed.client, at(address, 80), 100_000);
    }
    service.success();
}

pub(crate) fn keep_alive_finds_a_peer_that_is_gone() {
    let (bed, middle) = Testbed::bridged(Setup::PACKET);
    let (_daemon, _peer) = (bed.daemon(), bed.kernel_service(&bed.client, "[::]:80"));
    let _local = bed.kernel_service(&bed.server, "[::1]:80");
    let [mut remote, mut local] = [&at(CLIENT[0], 80).to_string(), "[::1]:80"].map(|peer| {
        let mut program = bed.start("service_usnet", &format!("keep-alive {peer}"));
        program.wait_for_text("connected");
        program
    });
    assert!(bed.server.run("ss --tcp --options").contains("keepalive"));
    // Wait for more probes than `TCP_KEEPCNT`, to show that answered ones do not count.
    let before = bed.client.tcp_segments();
    wait_until("the probes", || bed.client.tcp_segments() >= before + 4);
    assert!(remote.is_running() && local.is_running());
    middle.set_tcp_loss(1000);
    let error = remote.failure();
    assert!(error.contains("TimedOut"), "{error}");
}
