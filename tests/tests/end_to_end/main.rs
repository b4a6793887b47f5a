//! The real programs and real clients, in network namespaces of their own.

#![forbid(unsafe_code)]

mod control;
mod costs;
mod daemon;
mod firewall;
mod restarts;
mod sockets;
mod traffic;

use std::io::{Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpStream};

use usnet_tests::harness::Suite;
use usnet_tests::pattern::{check_echo, pattern};
use usnet_tests::privileged;
use usnet_tests::rig::{Host, Setup};

const BACKENDS: [Setup; 2] = [Setup::PACKET, Setup::XDP];
const WITH_FOUR_QUEUES: [Setup; 4] = [
    Setup::PACKET,
    Setup::XDP,
    Setup {
        queues: 4,
        ..Setup::PACKET
    },
    Setup {
        queues: 4,
        ..Setup::XDP
    },
];

fn main() {
    let mut suite = Suite::default();
    // First, because it takes a minute.
    privileged!(
        suite,
        restarts::sockets_fail_once_the_daemon_has_been_gone_for_a_minute
    );
    privileged!(suite, for WITH_FOUR_QUEUES =>
        traffic::twenty_megabytes_are_echoed_and_the_kernel_sees_no_segment,
        traffic::many_connections_at_once_are_all_served,
        firewall::the_kernel_connects_out,
    );
    privileged!(suite, for BACKENDS =>
        traffic::curl_is_answered_on_both_addresses,
        traffic::the_library_connects_out,
        traffic::a_peer_behind_a_router_is_served,
        firewall::the_kernels_ports_cannot_be_reached,
        costs::an_idle_daemon_and_service_use_under_one_percent_of_a_core,
        costs::a_lone_request_waits_for_no_later_packet,
        costs::the_switch_makes_far_fewer_system_calls_than_it_moves_frames,
        daemon::a_signal_hands_the_interface_back_as_it_was,
        daemon::a_killed_daemon_leaves_the_host_reachable_and_the_next_cleans_up,
        restarts::a_killed_service_gets_its_port_back_at_once,
        restarts::a_service_outlives_its_daemon,
    );
    privileged!(
        suite,
        firewall::a_tagged_frame_does_not_pass_for_an_untagged_one,
        daemon::auto_says_why_it_takes_packet_on_veth,
        daemon::the_forwarder_has_no_privileges,
        daemon::a_dead_forwarder_ends_the_daemon_cleanly,
        daemon::a_start_that_cannot_work_says_why_in_one_line_and_changes_nothing,
        daemon::a_second_daemon_is_turned_away,
        daemon::the_operators_own_qdisc_and_filters_stay,
        control::usnetctl_shows_status_and_ports,
        control::only_root_and_the_allowed_group_get_in,
        control::bad_requests_are_refused_with_the_reason,
        control::a_long_list_of_ports_comes_whole,
        control::a_client_that_never_reads_holds_nobody_up,
        control::an_endpoint_that_corrupts_its_ring_is_detached_alone,
        restarts::a_dead_holder_never_blocks_a_claim,
        sockets::addresses_are_those_that_std_reports,
        sockets::a_bind_takes_only_its_own_addresses,
        sockets::local_peers_work_in_both_directions,
        sockets::errors_are_those_that_std_reports,
        sockets::without_a_daemon_only_local_sockets_work,
        sockets::a_connection_outlives_its_listener_and_the_port_is_free,
        sockets::an_address_that_is_added_later_is_served,
        sockets::each_interface_is_served_by_its_own_stack,
    );
    suite.run()
}

fn at(address: IpAddr, port: u16) -> SocketAddr {
    SocketAddr::new(address, port)
}

/// A connection on which the test service echoes.
fn open_echo(from: &Host, to: SocketAddr) -> TcpStream {
    let mut stream = from.connect(to).unwrap();
    stream.write_all(b"E").unwrap();
    stream
}

fn finish_echo(stream: &TcpStream, len: usize) {
    check_echo(stream, len, |stream| {
        stream.shutdown(Shutdown::Write).unwrap()
    });
}

fn echo(from: &Host, to: SocketAddr, len: usize) {
    finish_echo(&open_echo(from, to), len);
}

/// One short exchange that leaves the connection open.
fn ping(mut stream: &TcpStream) {
    let (sent, mut received) = (pattern(100), [0; 100]);
    stream.write_all(&sent).unwrap();
    stream.read_exact(&mut received).unwrap();
    assert_eq!(sent, received);
}
