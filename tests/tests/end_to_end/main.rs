//! End-to-end tests: the real programs and real clients, in network namespaces of their own.

#![forbid(unsafe_code)]

mod capture;
mod changes;
mod control;
mod costs;
mod crash;
mod crowds;
mod daemon;
mod devices;
mod endings;
mod firewall;
mod foreign;
mod hooks;
mod host_firewall;
mod inspection;
mod installed;
mod kernel;
mod killed;
mod library;
mod macvtap;
mod names;
mod netmap;
mod parity;
mod paths;
mod programs;
mod prototype;
mod recovery;
mod restarts;
mod settings;
mod shield;
mod snapshot;
mod sockets;
mod stacks;
mod tenants;
mod traffic;
mod upkeep;
mod workers;

use std::io::{Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpStream};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use usnet_tests::harness::Suite;
use usnet_tests::pattern::{check_echo, pattern};
use usnet_tests::privileged;
use usnet_tests::rig::{Host, SERVER, Setup, Testbed, has_netmap, in_guest, wait_until};

/// Each backend with its default channel.
fn backends() -> Vec<Setup> {
    [Setup::PACKET, Setup::XDP, Setup::MACVTAP]
        .into_iter()
        .chain(has_netmap().then_some(Setup::NETMAP))
        .collect()
}

/// Each backend with each channel that goes with it.
fn pairings() -> Vec<Setup> {
    let netmap = ["--no-zero-copy", "--isolate"].map(|flag| Setup {
        flag,
        ..Setup::NETMAP
    });
    let sockets = backends().into_iter().map(|setup| Setup {
        channel: "socket",
        ..setup
    });
    backends()
        .into_iter()
        .chain(sockets)
        .chain(netmap.into_iter().filter(|_| has_netmap()))
        .collect()
}

fn with_four_queues_too() -> impl Iterator<Item = Setup> {
    pairings().into_iter().chain(
        backends()
            .into_iter()
            .map(|setup| Setup { queues: 4, ..setup }),
    )
}

/// Each backend with four queues and several workers. Where the numbers of queues, workers and
/// shards differ, most frames are handed from one worker to another.
fn with_workers() -> impl Iterator<Item = Setup> {
    let threads = [(4, 4), (3, 2), (2, 1), (3, 1)];
    backends()
        .into_iter()
        .zip(threads)
        .map(|(setup, threads)| Setup {
            queues: 4,
            threads,
            ..setup
        })
}

fn main() {
    let mut suite = Suite::default();
    // First, because they take up to a minute.
    privileged!(
        suite,
        restarts::sockets_fail_once_the_daemon_has_been_gone_for_a_minute,
        kernel::an_idle_socket_keeps_its_flow_when_others_have_expired,
        recovery::fifty_restarts_under_load_go_unnoticed,
        recovery::a_forwarder_that_hangs_is_replaced,
    );
    privileged!(suite, for with_four_queues_too() =>
        traffic::twenty_megabytes_are_echoed_and_the_kernel_sees_no_segment,
        traffic::many_connections_at_once_are_all_served,
    );
    privileged!(suite, for with_four_queues_too().filter(|setup| setup.channel.is_empty()) =>
        firewall::the_kernel_connects_out,
    );
    privileged!(suite, for pairings() =>
        traffic::curl_is_answered_on_both_addresses,
        traffic::the_library_connects_out,
        traffic::a_peer_behind_a_router_is_served,
        costs::an_idle_daemon_and_service_use_under_one_percent_of_a_core,
        costs::a_lone_request_waits_for_no_later_packet,
        restarts::a_killed_service_gets_its_port_back_at_once,
        restarts::a_service_outlives_its_daemon,
        killed::every_peer_is_reset,
        tenants::a_stopped_endpoint_and_a_flooding_one_harm_only_themselves,
    );
    privileged!(suite, for backends() =>
        firewall::the_kernels_ports_cannot_be_reached,
        recovery::a_crashed_forwarder_is_replaced_and_connections_live,
        recovery::closed_keeps_the_interface_shut_until_a_start_or_a_release,
        daemon::a_signal_hands_the_interface_back_as_it_was,
        crash::the_shield_keeps_open_what_was_open_and_nothing_else,
        hooks::one_that_another_program_puts_first_does_not_stay_there,
        daemon::with_open_a_killed_daemon_leaves_the_host_reachable_and_the_next_cleans_up,
        devices::an_address_of_ones_own_works_through_the_daemon,
        foreign::the_python_example_is_a_stack,
        foreign::a_static_socket_keeps_its_ports_from_one_program_to_the_next,
        foreign::without_host_rings_a_service_answers_for_the_host,
        prototype::a_stack_written_for_it_works,
        shield::no_unsolicited_frame_reaches_prerouting,
        kernel::connections_from_before_the_start_carry_on,
        kernel::long_datagrams_cross_both_ways,
        kernel::the_switch_answers_pings_closed_ports_and_a_dead_service,
        upkeep::a_dhcp_client_gets_the_first_address_and_renews_it,
        upkeep::slaac_and_dhcpv6_give_addresses,
        upkeep::groups_reach_those_who_joined_and_the_kernel_answers_queries,
        tenants::stacks_with_their_own_addresses_meet_within_the_switch,
        changes::connections_outlast_a_link_that_goes_down_and_a_new_ethernet_address,
        changes::an_interface_disappears_and_comes_back,
    );
    privileged!(suite, for with_workers() =>
        workers::all_take_part_and_each_flow_keeps_its_order,
        workers::the_kernels_flows_are_spread_and_listed_whole,
        traffic::twenty_megabytes_are_echoed_and_the_kernel_sees_no_segment,
        traffic::many_connections_at_once_are_all_served,
        traffic::the_library_connects_out,
        costs::an_idle_daemon_and_service_use_under_one_percent_of_a_core,
        restarts::a_killed_service_gets_its_port_back_at_once,
        recovery::a_crashed_forwarder_is_replaced_and_connections_live,
        shield::no_unsolicited_frame_reaches_prerouting,
        kernel::connections_from_before_the_start_carry_on,
        kernel::long_datagrams_cross_both_ways,
        upkeep::a_dhcp_client_gets_the_first_address_and_renews_it,
        upkeep::groups_reach_those_who_joined_and_the_kernel_answers_queries,
    );
    privileged!(suite, for pairings().into_iter().chain(with_workers().take(2)) =>
        host_firewall::input::nftables_decides_as_for_the_kernels_sockets,
        host_firewall::output::nftables_decides_as_for_the_kernels_sockets,
    );
    privileged!(suite, for [Setup::PACKET].into_iter().chain(with_workers().take(1)) =>
        host_firewall::input::a_redirected_connection_carries_bulk_and_outlives_the_daemon,
        host_firewall::output::nat_applies_to_what_a_service_dials,
        host_firewall::input::a_flood_of_syns_leaves_conntrack_nearly_empty,
    );
    privileged!(suite, for ["iptables-nft", "iptables-legacy"] =>
        host_firewall::tools::the_first_rule_holds_without_a_reload_and_spares_open_connections,
    );
    privileged!(
        suite,
        host_firewall::tools::ufw_decides_as_for_the_kernels_sockets,
        host_firewall::tools::fail2ban_bans_and_unbans,
        host_firewall::input::groups_and_pings_are_subject_too,
        host_firewall::input::a_limit_on_connections_counts_those_of_services,
        host_firewall::input::explain_counters_and_captures_name_it,
        host_firewall::output::a_datagram_leaves_though_its_socket_has_closed_meanwhile,
        host_firewall::input::no_kernel_socket_gets_a_probe_on_a_host_with_nat,
        host_firewall::input::a_redirect_opens_no_further_port_to_the_kernel,
        host_firewall::routes::while_the_kernel_cannot_be_asked_the_answer_is_no,
        host_firewall::routes::a_blackhole_bans_a_peer,
        host_firewall::routes::what_ipsec_covers_never_travels_in_the_clear,
        killed::idle_peers_are_reset_even_after_a_restart_of_the_daemon,
        crash::the_shield_lets_in_answers_and_follows_the_rules,
        crash::the_shield_stands_before_the_first_start,
        settings::a_bare_port_number_is_refused,
        settings::ten_thousand_ranges_load,
    );
    // netmap allows neither change, and the guest's Linux 6.1 no jumbo frames on AF_XDP.
    let changeable = || {
        pairings()
            .into_iter()
            .filter(|setup| setup.backend != "netmap")
    };
    privileged!(suite, for changeable().filter(|setup| !in_guest() || setup.backend != "xdp") =>
        changes::the_mtu_rises_to_9000_and_falls,
    );
    privileged!(suite, for changeable().filter(|setup| setup.channel.is_empty()) =>
        changes::new_queues_are_served,
    );
    privileged!(suite, for [Setup::PACKET, Setup::XDP] =>
        costs::the_switch_makes_far_fewer_system_calls_than_it_moves_frames,
    );
    privileged!(suite, for [Setup::XDP, Setup::MACVTAP] => recovery::each_kind_of_restart_goes_unnoticed);
    privileged!(suite, for parity::cases(pairings()) => parity::results_equal_the_kernels);
    privileged!(suite, for ["macvtap:wire,mac=random", "usnetd:wire,mac=random", "usnetd:wire"] =>
        stacks::udp_and_groups_work_on_addresses_of_ones_own,
    );
    privileged!(suite, for ["macvtap", "usnetd"] => devices::dhcp_gives_an_address_and_renews_it);
    if in_guest() {
        // Not every kernel that the tests run on has VLAN devices.
        privileged!(suite, for [Setup::PACKET, Setup::XDP] =>
            changes::a_vlan_is_switched_while_the_host_is_on_it,
        );
        privileged!(suite, for backends().split_off(2) =>
            changes::a_vlan_is_no_way_round_a_backend_that_cannot_switch_it,
        );
        privileged!(
            suite,
            daemon::auto_takes_the_best_backend_on_an_emulated_nic
        );
    } else {
        privileged!(
            suite,
            installed::the_package_runs_under_systemd_from_install_to_removal,
            installed::the_package_shields_at_boot_and_when_an_interface_comes_late,
            installed::what_cargo_installs_does_the_main_job,
        );
    }
    if has_netmap() {
        privileged!(
            suite,
            netmap::auto_prefers_it_and_only_trusted_users_get_pipes,
            netmap::the_operators_qdiscs_come_back,
            netmap::a_pipe_whose_endpoint_is_still_there_is_not_handed_out_again,
            netmap::static_pipes_have_several_claims_and_count_down,
            netmap::the_library_takes_a_nic_or_a_queue_without_the_daemon,
            netmap::two_programs_meet_on_a_vale_switch,
            prototype::its_pipe_comes_with_the_kernels_nmreq,
            netmap::when_pipes_run_out_the_next_endpoint_gets_a_ring,
        );
        if std::env::var_os("PKT_GEN").is_some_and(|path| !path.is_empty()) {
            privileged!(suite, netmap::pkt_gen_is_an_endpoint);
        } else {
            eprintln!("Leaving out the test with pkt-gen: PKT_GEN names none.");
        }
    } else {
        eprintln!(
            "Leaving out the tests that need netmap's module. scripts/test-netmap runs them."
        );
        privileged!(
            suite,
            netmap::without_the_module_the_error_says_so,
            daemon::auto_says_why_it_takes_packet_on_veth
        );
    }
    privileged!(
        suite,
        kernel::a_containers_translated_connections_are_adopted_from_conntrack,
        kernel::a_long_ipv6_answer_reaches_a_container_through_nat,
        kernel::the_kernel_learns_of_a_narrow_path_and_of_a_closed_port,
        kernel::a_lossy_connection_stays_within_its_tracked_windows,
        kernel::one_tuple_serves_connection_after_connection,
        kernel::ports_are_opened_by_range_and_source,
        tenants::low_ports_need_what_the_kernel_would_ask,
        tenants::nobody_takes_the_port_of_another_users_kernel_socket,
        tenants::an_address_of_ones_own_needs_leave,
        tenants::processes_share_a_listening_port_and_keep_their_connections,
        changes::a_hold_that_is_taken_away_is_renewed_and_a_new_name_changes_nothing,
        changes::connections_follow_the_routes_from_one_interface_to_another,
        macvtap::addresses_and_routes_come_back_however_the_daemon_ends,
        foreign::the_prototypes_file_configures_the_daemon,
        prototype::bad_requests_get_er_or_are_counted_and_claim_nothing,
        prototype::a_client_that_never_reads_holds_nobody_up,
        prototype::a_dead_client_is_noticed_and_only_root_claims_a_protocol,
        devices::a_passthru_macvtap_takes_the_nic_and_is_removed_even_after_a_kill,
        devices::a_bridge_macvtap_has_addresses_of_its_own_beside_the_kernel,
        devices::a_macvtap_that_exists_is_used_and_left,
        devices::several_taps_lead_to_the_kernel_and_through_it,
        devices::only_the_named_interface_is_attached_to,
        devices::the_tuning_variables_take_effect,
        devices::a_device_that_cannot_be_had_is_an_error_that_names_the_variable,
        control::a_descriptor_that_is_slow_to_close_holds_nobody_up,
        daemon::the_forwarder_has_no_privileges,
        daemon::a_start_that_cannot_work_says_why_in_one_line_and_changes_nothing,
        daemon::a_second_daemon_is_turned_away,
        daemon::the_operators_own_qdisc_and_filters_stay,
        recovery::the_probe_is_seen_where_the_kernel_gets_the_interface_back,
        recovery::a_restart_with_a_bad_file_keeps_the_earlier_settings,
        recovery::a_forwarder_that_cannot_start_again_ends_the_daemon_with_the_interface_shut,
        workers::they_follow_the_queues_and_can_be_pinned_and_made_to_poll,
        settings::check_names_faults_and_touches_nothing,
        settings::the_start_names_each_listener_that_it_cuts_off,
        settings::a_reload_applies_changes_and_drops_no_connection,
        settings::a_reload_that_cannot_work_leaves_the_old_settings,
        settings::what_is_allowed_lasts_until_the_daemon_is_stopped,
        settings::ports_are_allowed_to_an_endpoint,
        settings::only_root_changes_the_firewall_captures_or_sees_others_flows,
        inspection::endpoints_are_listed_with_their_names_escaped,
        inspection::a_long_list_of_flows_comes_whole_and_a_closed_pipe_is_quiet,
        inspection::explain_names_the_rule,
        inspection::doctor_says_what_to_fix,
        inspection::prometheus_reads_the_metrics,
        capture::each_frame_has_its_link_direction_and_verdict,
        capture::filters_choose_and_a_pipe_leads_to_tcpdump,
        capture::the_daemons_file_is_rotated_and_outlasts_a_forwarder,
        capture::a_slow_reader_and_a_full_disk_lose_only_captured_frames,
        control::usnetctl_shows_status_and_ports,
        control::only_root_and_the_allowed_group_get_in,
        control::bad_requests_are_refused_with_the_reason,
        control::a_long_list_of_ports_comes_whole,
        control::a_client_that_never_reads_holds_nobody_up,
        control::an_endpoint_that_corrupts_its_ring_is_detached_alone,
        restarts::a_dead_holder_never_blocks_a_claim,
        restarts::a_bind_and_a_connect_wait_for_the_next_daemon,
        restarts::a_port_that_another_took_meanwhile_fails_until_it_is_free,
        restarts::a_daemon_without_one_of_a_services_interfaces_serves_the_other,
        paths::streams_cross_a_lossy_link_whatever_options_linux_has,
        paths::a_narrow_link_is_found_with_icmp_and_without,
        paths::a_host_that_is_down_is_unreachable,
        paths::a_neighbour_that_changes_its_ethernet_address_is_followed,
        crowds::five_hundred_connects_wait_for_a_slow_acceptor,
        crowds::clients_are_served_through_a_flood_of_syns,
        crowds::health_checks_leave_no_trace,
        crowds::an_idle_connection_is_small_after_it_has_carried_megabytes,
        endings::what_was_written_arrives_however_the_process_ends,
        endings::an_exit_waits_a_bounded_time_and_only_for_data,
        endings::children_leave_the_parents_sockets_alone,
        endings::keep_alive_finds_a_peer_that_is_gone,
        sockets::addresses_are_those_that_std_reports,
        sockets::a_bind_takes_only_its_own_addresses,
        sockets::local_peers_work_in_both_directions,
        sockets::errors_are_those_that_std_reports,
        sockets::without_a_daemon_only_local_sockets_work,
        sockets::a_connection_outlives_its_listener_and_the_port_is_free,
        sockets::an_address_that_is_added_later_is_served,
        sockets::each_interface_is_served_by_its_own_stack,
        stacks::two_in_one_process_serve_and_each_gives_its_device_back,
        stacks::a_connected_udp_socket_outlives_its_daemon,
        stacks::a_datagram_that_is_sent_just_before_the_exit_arrives,
        names::they_come_from_the_hosts_file_and_then_from_the_servers,
        names::without_the_feature_the_system_resolves_them,
        stacks::a_port_is_shared_between_endpoints_and_taken_over_from_the_kernel,
        names::no_server_is_built_in,
        programs::axum_knows_the_peer_and_echoes_on_a_websocket,
        programs::rustls_serves_http_2_and_http_1,
        programs::tonic_serves_and_calls_grpc,
        programs::hypers_client_fetches,
        programs::tiny_http_and_rouille_serve_with_only_the_imports_swapped,
        programs::projects_outside_the_checkout_serve,
        programs::the_feature_host_changes_only_the_default_and_says_so,
    );
    library::add_to(&mut suite);
    suite.run()
}

fn at(address: IpAddr, port: u16) -> SocketAddr {
    SocketAddr::new(address, port)
}

/// Opens a connection in the test service's echo mode.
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

/// Asserts that the peer is gone. A late ACK of ours may have triggered the RST before this writes.
fn assert_reset(mut stream: &TcpStream) {
    let outcome = stream
        .write_all(b"still there?")
        .and_then(|()| stream.read(&mut [0]));
    assert_eq!(
        outcome.unwrap_err().kind(),
        std::io::ErrorKind::ConnectionReset
    );
}

/// Whether the switch lets a connection to this port of the server through.
fn is_open(bed: &Testbed, port: u16) -> bool {
    match bed.client.connect(at(SERVER[0], port)) {
        Ok(_) => true,
        Err(error) if error.kind() == std::io::ErrorKind::ConnectionRefused => false,
        Err(error) => panic!("port {port}: {error}"),
    }
}

/// Kills the forwarder, and waits for the next.
fn crash_forwarder(bed: &Testbed, signal: Signal) {
    let before = bed.control().status().unwrap();
    kill(Pid::from_raw(before.forwarder as i32), signal).unwrap();
    wait_until("another forwarder", || {
        (bed.control().status()).is_ok_and(|now| now.crashes == before.crashes + 1)
    });
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    let missing = parts.iter().find(|part| !text.contains(**part));
    assert!(missing.is_none(), "no {missing:?} in:\n{text}");
}
