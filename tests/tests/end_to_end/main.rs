//! End-to-end tests: the real programs and real clients, in network namespaces of their own.
//!
//! A test runs only if it is listed in `main`, which also says on which setups.

#![forbid(unsafe_code)]

mod backends;
mod daemon;
mod endpoints;
mod firewall;
mod host_firewall;
mod host_network;
mod library;
mod relay;
mod setups;
mod support;

use usnet_tests::harness::Suite;
use usnet_tests::privileged;
use usnet_tests::rig::{Setup, has_netmap, in_guest};

use crate::setups::{backends, pairings, with_four_queues_too, with_workers};

fn main() {
    let mut suite = Suite::default();
    // First, because they take up to a minute.
    privileged!(
        suite,
        endpoints::restarts::sockets_fail_once_the_daemon_has_been_gone_for_a_minute,
        firewall::kernel_traffic::an_idle_socket_keeps_its_flow_when_others_have_expired,
        daemon::recovery::fifty_restarts_under_load_go_unnoticed,
        daemon::recovery::a_forwarder_that_hangs_is_replaced,
    );
    privileged!(suite, for with_four_queues_too() =>
        library::traffic::twenty_megabytes_are_echoed_and_the_kernel_sees_no_segment,
        library::traffic::many_connections_at_once_are_all_served,
    );
    privileged!(suite, for with_four_queues_too().filter(|setup| setup.channel.is_empty()) =>
        firewall::policy::the_kernel_connects_out,
    );
    privileged!(suite, for pairings() =>
        library::traffic::curl_is_answered_on_both_addresses,
        library::traffic::the_library_connects_out,
        library::traffic::a_peer_behind_a_router_is_served,
        daemon::efficiency::an_idle_daemon_and_service_use_under_one_percent_of_a_core,
        daemon::efficiency::a_single_request_is_forwarded_without_waiting_for_another_packet,
        endpoints::restarts::a_killed_service_gets_its_port_back_at_once,
        endpoints::restarts::a_service_outlives_its_daemon,
        endpoints::killed::every_peer_of_a_killed_service_is_reset,
        endpoints::isolation::a_stopped_endpoint_and_a_flooding_one_harm_only_themselves,
    );
    privileged!(suite, for backends() =>
        firewall::policy::the_kernels_ports_cannot_be_reached,
        library::quic::streams_arrive_intact_whichever_side_connects,
        daemon::recovery::a_crashed_forwarder_is_replaced_and_connections_survive,
        daemon::recovery::closed_keeps_the_interface_shut_until_a_start_or_a_release,
        daemon::lifecycle::a_signal_hands_the_interface_back_as_it_was,
        firewall::shield::the_shield_keeps_open_what_was_open_and_nothing_else,
        backends::hooks::our_hook_moves_back_in_front_of_another_programs,
        daemon::lifecycle::with_open_a_killed_daemon_leaves_the_host_reachable_and_the_next_cleans_up,
        library::devices::a_services_own_address_works_through_the_daemon,
        endpoints::third_party::the_python_example_works_as_an_endpoint,
        endpoints::third_party::a_static_socket_keeps_its_ports_from_one_program_to_the_next,
        endpoints::third_party::without_host_rings_a_service_answers_for_the_host,
        endpoints::prototype::a_stack_written_for_the_prototype_works,
        firewall::unsolicited::no_unsolicited_frame_reaches_prerouting,
        firewall::kernel_traffic::connections_from_before_the_start_carry_on,
        firewall::kernel_traffic::fragmented_datagrams_pass_in_both_directions,
        firewall::kernel_traffic::the_switch_answers_pings_closed_ports_and_a_dead_service,
        firewall::link_control::a_dhcp_client_gets_the_first_address_and_renews_it,
        firewall::link_control::slaac_and_dhcpv6_give_addresses,
        firewall::link_control::multicast_reaches_the_members_and_the_kernel_answers_queries,
        endpoints::isolation::stacks_with_their_own_addresses_reach_each_other_inside_the_switch,
        daemon::interface_changes::connections_outlast_a_link_that_goes_down_and_a_new_ethernet_address,
        daemon::interface_changes::an_interface_disappears_and_comes_back,
    );
    privileged!(suite, for with_workers() =>
        daemon::workers::every_worker_is_used_and_each_flow_keeps_its_order,
        daemon::workers::the_kernels_flows_are_spread_over_workers_and_all_listed,
        library::traffic::twenty_megabytes_are_echoed_and_the_kernel_sees_no_segment,
        library::traffic::many_connections_at_once_are_all_served,
        library::traffic::the_library_connects_out,
        daemon::efficiency::an_idle_daemon_and_service_use_under_one_percent_of_a_core,
        endpoints::restarts::a_killed_service_gets_its_port_back_at_once,
        daemon::recovery::a_crashed_forwarder_is_replaced_and_connections_survive,
        firewall::unsolicited::no_unsolicited_frame_reaches_prerouting,
        firewall::kernel_traffic::connections_from_before_the_start_carry_on,
        firewall::kernel_traffic::fragmented_datagrams_pass_in_both_directions,
        firewall::link_control::a_dhcp_client_gets_the_first_address_and_renews_it,
        firewall::link_control::multicast_reaches_the_members_and_the_kernel_answers_queries,
    );
    privileged!(suite, for pairings().into_iter().chain(with_workers().take(2)) =>
        host_firewall::input::nftables_decides_as_for_the_kernels_sockets,
        host_firewall::output::nftables_decides_as_for_the_kernels_sockets,
    );
    privileged!(suite, for [Setup::PACKET].into_iter().chain(with_workers().take(1)) =>
        host_firewall::input::a_redirected_connection_carries_bulk_and_outlives_the_daemon,
        host_firewall::output::nat_applies_to_a_services_outgoing_connections,
        host_firewall::input::a_flood_of_syns_leaves_conntrack_nearly_empty,
        daemon::connections::a_listing_misses_no_connection_while_others_come_and_go,
    );
    privileged!(suite, for ["iptables-nft", "iptables-legacy"] =>
        host_firewall::tools::the_first_rule_applies_without_a_reload_and_spares_open_connections,
    );
    privileged!(
        suite,
        host_firewall::tools::ufw_decides_as_for_the_kernels_sockets,
        host_firewall::tools::fail2ban_bans_and_unbans,
        host_firewall::input::rules_apply_to_multicast_broadcast_and_pings,
        host_firewall::input::a_limit_on_connections_counts_those_of_services,
        host_firewall::input::explain_counters_and_captures_name_the_host_firewall,
        host_firewall::output::a_datagram_leaves_though_its_socket_has_closed_meanwhile,
        host_firewall::input::no_kernel_socket_gets_a_probe_on_a_host_with_nat,
        host_firewall::input::a_redirect_opens_no_further_port_to_the_kernel,
        host_firewall::routes::new_connections_are_dropped_while_the_supervisor_is_stopped,
        host_firewall::routes::a_blackhole_bans_a_peer,
        host_firewall::routes::what_ipsec_covers_never_travels_in_the_clear,
        endpoints::killed::idle_peers_are_reset_even_after_a_restart_of_the_daemon,
        firewall::shield::the_shield_passes_replies_and_follows_the_rules,
        firewall::shield::the_shield_protects_the_host_until_the_first_start,
        daemon::settings::a_bare_port_number_is_refused,
        daemon::settings::ten_thousand_ranges_load,
    );
    // netmap allows neither change, and the guest's Linux 6.1 no jumbo frames on AF_XDP.
    let changeable = || {
        pairings()
            .into_iter()
            .filter(|setup| setup.backend != "netmap")
    };
    privileged!(suite, for changeable().filter(|setup| !in_guest() || setup.backend != "xdp") =>
        daemon::interface_changes::the_mtu_rises_to_9000_and_falls,
    );
    privileged!(suite, for changeable().filter(|setup| setup.channel.is_empty()) =>
        daemon::interface_changes::new_queues_are_served,
    );
    privileged!(suite, for [Setup::PACKET, Setup::XDP] =>
        daemon::efficiency::the_switch_makes_far_fewer_system_calls_than_it_moves_frames,
    );
    privileged!(suite, for [Setup::XDP, Setup::MACVTAP] => daemon::recovery::each_kind_of_restart_goes_unnoticed);
    privileged!(suite, for library::parity::cases(pairings()) => library::parity::results_equal_the_kernels);
    privileged!(suite, for ["macvtap:wire,mac=random", "usnetd:wire,mac=random", "usnetd:wire"] =>
        library::stacks::udp_and_multicast_work_on_a_stacks_own_addresses,
    );
    privileged!(suite, for ["macvtap", "usnetd"] => library::devices::dhcp_gives_an_address_and_renews_it);
    if in_guest() {
        backends::virtio::add_to(&mut suite);
        // Not every kernel that the tests run on has VLAN devices.
        privileged!(suite, for [Setup::PACKET, Setup::XDP] =>
            daemon::interface_changes::a_vlan_is_switched_while_the_host_is_on_it,
        );
        privileged!(suite, for backends().split_off(2) =>
            daemon::interface_changes::a_vlan_does_not_bypass_a_backend_that_cannot_switch_it,
        );
        privileged!(
            suite,
            daemon::lifecycle::xdp_works_and_auto_takes_packet_on_an_emulated_nic
        );
    } else {
        privileged!(
            suite,
            daemon::installation::the_package_runs_under_systemd_from_install_to_removal,
            daemon::installation::the_package_shields_at_boot_and_when_an_interface_comes_late,
            daemon::installation::the_programs_from_cargo_install_switch_traffic,
            library::databases::tokio_postgres_queries_postgresql,
            library::databases::redis_stores_and_fetches_a_value,
        );
    }
    if has_netmap() {
        privileged!(
            suite,
            backends::netmap::auto_prefers_netmap_and_only_trusted_users_get_pipes,
            backends::netmap::the_operators_qdiscs_are_restored,
            backends::netmap::a_pipe_whose_endpoint_is_still_there_is_not_handed_out_again,
            backends::netmap::static_pipes_have_several_claims_and_count_down,
            backends::netmap::the_library_takes_a_nic_or_a_queue_without_the_daemon,
            backends::netmap::two_programs_connect_over_a_vale_switch,
            endpoints::prototype::a_pipe_comes_with_the_kernels_nmreq,
            backends::netmap::when_pipes_run_out_the_next_endpoint_gets_a_ring,
        );
        if std::env::var_os("PKT_GEN").is_some_and(|path| !path.is_empty()) {
            privileged!(suite, backends::netmap::pkt_gen_is_an_endpoint);
        } else {
            eprintln!("Leaving out the test with pkt-gen: PKT_GEN names none.");
        }
    } else {
        eprintln!(
            "Leaving out the tests that need netmap's module. scripts/test-netmap runs them."
        );
        privileged!(
            suite,
            backends::netmap::without_the_module_the_error_says_so,
            daemon::lifecycle::auto_logs_why_it_chooses_packet
        );
    }
    privileged!(
        suite,
        firewall::kernel_traffic::a_containers_translated_connections_are_adopted_from_conntrack,
        firewall::kernel_traffic::a_fragmented_ipv6_reply_reaches_a_container_through_nat,
        firewall::kernel_traffic::the_kernel_gets_icmp_errors_for_a_small_mtu_and_a_closed_port,
        firewall::kernel_traffic::a_lossy_connection_stays_within_its_tracked_windows,
        firewall::kernel_traffic::one_tuple_can_be_reused_for_successive_connections,
        firewall::kernel_traffic::ports_are_opened_by_range_and_source,
        endpoints::isolation::low_ports_need_the_same_privilege_as_in_the_kernel,
        endpoints::isolation::nobody_takes_the_port_of_another_users_kernel_socket,
        endpoints::isolation::a_services_own_address_needs_allow_address,
        endpoints::isolation::processes_share_a_listening_port_and_keep_their_connections,
        daemon::interface_changes::a_broken_takeover_is_repaired_and_a_renamed_interface_stays_switched,
        daemon::interface_changes::connections_follow_the_routes_from_one_interface_to_another,
        backends::macvtap::addresses_and_routes_come_back_however_the_daemon_ends,
        endpoints::third_party::the_prototypes_file_configures_the_daemon,
        endpoints::prototype::bad_requests_get_er_or_are_counted_and_claim_nothing,
        endpoints::prototype::a_client_that_never_reads_blocks_nobody,
        endpoints::prototype::a_dead_client_is_noticed_and_only_root_claims_a_protocol,
        library::devices::a_passthru_macvtap_takes_the_nic_and_is_removed_even_after_a_kill,
        library::devices::a_bridge_macvtap_has_addresses_of_its_own_beside_the_kernel,
        library::devices::an_existing_macvtap_is_used_and_not_removed,
        library::devices::taps_reach_the_kernel_and_the_hosts_that_it_routes_to,
        library::devices::only_the_named_interface_is_attached_to,
        library::devices::the_tuning_variables_take_effect,
        library::devices::an_unavailable_device_is_an_error_that_names_the_variable,
        daemon::control_socket::an_fd_that_lingers_on_close_blocks_nobody,
        daemon::lifecycle::the_forwarder_has_no_privileges,
        daemon::lifecycle::a_start_that_cannot_work_says_why_in_one_line_and_changes_nothing,
        daemon::lifecycle::a_second_daemon_is_refused,
        daemon::lifecycle::the_operators_own_qdisc_and_filters_stay,
        daemon::recovery::the_port_scan_reaches_the_kernel_after_a_crash_with_open,
        daemon::recovery::a_restart_with_a_bad_file_keeps_the_earlier_settings,
        daemon::recovery::a_forwarder_that_cannot_start_again_ends_the_daemon_with_the_interface_shut,
        daemon::workers::workers_match_the_queues_and_can_be_pinned_and_busy_poll,
        daemon::settings::check_reports_errors_and_changes_nothing,
        daemon::settings::the_start_names_each_listener_that_it_cuts_off,
        daemon::settings::a_reload_applies_changes_and_drops_no_connection,
        daemon::settings::a_reload_that_cannot_work_leaves_the_old_settings,
        daemon::settings::what_is_allowed_lasts_until_the_daemon_is_stopped,
        daemon::settings::ports_are_allowed_to_an_endpoint,
        daemon::settings::only_root_changes_the_firewall_captures_or_sees_others_flows,
        daemon::inspection::endpoints_are_listed_with_their_names_escaped,
        daemon::inspection::a_long_list_of_flows_is_complete_and_a_closed_pipe_is_no_error,
        daemon::inspection::explain_names_the_rule,
        daemon::inspection::explain_names_a_cut_off_listener_and_the_command_that_opens_it,
        daemon::inspection::allow_and_revoke_apply_a_whole_list_or_none_of_it,
        daemon::connections::every_kind_of_socket_is_listed_once_and_filters_select,
        daemon::connections::kill_resets_the_matching_connections_and_no_others,
        daemon::connections::a_user_sees_and_kills_only_their_own_connections,
        daemon::connections::the_metrics_count_what_a_service_does,
        daemon::connections::a_stream_has_the_same_figures_on_both_stacks,
        daemon::silent_services::a_stopped_service_is_named_and_takes_no_harm,
        daemon::silent_services::a_service_without_free_descriptors_survives_a_listing,
        daemon::silent_services::a_hostile_service_is_reported_and_the_others_are_listed,
        daemon::silent_services::an_older_service_gets_no_message_and_its_pool_is_one_row,
        daemon::inspection::doctor_says_what_to_fix,
        daemon::inspection::prometheus_reads_the_metrics,
        daemon::capture::each_frame_has_its_link_direction_and_verdict,
        daemon::capture::filters_select_frames_and_tcpdump_reads_from_a_pipe,
        daemon::capture::the_daemons_file_is_rotated_and_outlasts_a_forwarder,
        daemon::capture::a_slow_reader_and_a_full_disk_lose_only_captured_frames,
        daemon::control_socket::usnetctl_shows_status_and_ports,
        daemon::control_socket::only_root_and_the_allowed_group_can_connect,
        daemon::control_socket::bad_requests_are_refused_with_the_reason,
        daemon::control_socket::a_long_list_of_ports_is_complete,
        daemon::control_socket::a_client_that_never_reads_blocks_nobody,
        daemon::control_socket::an_endpoint_that_corrupts_its_ring_is_detached_alone,
        endpoints::restarts::a_dead_holder_never_blocks_a_claim,
        endpoints::restarts::a_bind_and_a_connect_wait_for_the_next_daemon,
        endpoints::restarts::a_port_that_another_took_meanwhile_fails_until_it_is_free,
        endpoints::restarts::a_daemon_without_one_of_a_services_interfaces_serves_the_other,
        library::network_paths::streams_cross_a_lossy_link_whatever_options_linux_has,
        library::network_paths::the_path_mtu_is_found_with_and_without_icmp,
        library::network_paths::ecn_marks_are_echoed_and_heeded_in_both_directions,
        library::network_paths::a_host_that_is_down_is_unreachable,
        library::network_paths::a_neighbour_that_changes_its_ethernet_address_is_followed,
        library::many_connections::five_hundred_connects_wait_for_a_slow_acceptor,
        library::many_connections::clients_are_served_through_a_flood_of_syns,
        library::many_connections::health_check_connections_leak_no_memory,
        library::many_connections::an_idle_connection_is_small_after_it_has_carried_megabytes,
        library::process_exit::what_was_written_arrives_however_the_process_ends,
        library::process_exit::an_exit_waits_a_bounded_time_and_only_for_data,
        library::process_exit::children_leave_the_parents_sockets_alone,
        library::process_exit::keep_alive_finds_a_peer_that_is_gone,
        library::sockets::addresses_are_those_that_std_reports,
        library::sockets::a_bind_takes_only_its_own_addresses,
        library::sockets::local_peers_work_in_both_directions,
        library::sockets::errors_are_those_that_std_reports,
        library::sockets::without_a_daemon_only_local_sockets_work,
        library::sockets::a_connection_outlives_its_listener_and_the_port_is_free,
        library::sockets::an_address_that_is_added_later_is_served,
        library::sockets::each_interface_is_served_by_its_own_stack,
        library::stacks::two_stacks_in_one_process_serve_and_each_releases_its_device,
        library::stacks::a_connected_udp_socket_outlives_its_daemon,
        library::stacks::a_datagram_that_is_sent_just_before_the_exit_arrives,
        library::dns::names_come_from_the_hosts_file_and_then_from_dns,
        library::dns::without_the_resolver_feature_the_system_resolves_names,
        library::stacks::a_port_is_shared_between_endpoints_and_taken_over_from_the_kernel,
        library::dns::no_name_server_is_built_in,
        library::frameworks::axum_knows_the_peer_and_echoes_on_a_websocket,
        library::frameworks::rustls_serves_http_2_and_http_1,
        library::frameworks::tonic_serves_and_calls_grpc,
        library::frameworks::hypers_client_fetches,
        library::frameworks::actix_web_knows_the_peer_and_echoes_a_body,
        library::connector::a_dead_first_address_is_passed_over,
        library::connector::failures_are_those_of_hyper_util,
        library::connector::local_addresses_and_options_are_applied,
        library::connector::keep_alive_ends_a_connection_to_a_peer_that_is_gone,
        library::connector::ss_lists_only_the_connections_that_are_the_kernels,
        library::quic::one_endpoint_serves_local_and_remote_peers_across_a_restart,
        library::quic::quinn_finds_the_path_mtu_and_slows_down_for_ecn_marks,
        library::quic::h3_serves_and_fetches,
        library::quinn_socket::segments_ecn_addresses_and_the_mtu_are_as_on_the_kernel,
        library::quinn_socket::a_full_ring_blocks_every_sender_and_then_wakes_them_all,
        library::frameworks::tiny_http_and_rouille_serve_with_only_the_imports_swapped,
        library::frameworks::projects_outside_the_checkout_serve,
        library::frameworks::the_feature_host_changes_only_the_default_and_says_so,
    );
    privileged!(
        suite,
        library::signals::what_was_written_is_delivered_and_then_the_signal_kills,
        library::signals::a_second_signal_ends_the_wait,
        library::signals::two_simultaneous_signals_count_as_one,
        library::signals::the_programs_own_handlers_and_ignored_signals_are_left_alone,
        library::signals::a_signal_in_a_forked_child_does_not_affect_the_parent,
        library::signals::a_lock_that_is_never_released_does_not_keep_the_process_alive,
        library::timestamps::linux_negotiates_timestamps_and_its_rst_without_ack_ends_an_outgoing_connection,
        library::reattaching::a_multicast_group_joined_before_the_takeover_still_receives,
    );
    privileged!(suite, for [Setup::PACKET].into_iter().chain(with_workers().skip(1).take(1)) =>
        library::deploys::no_request_fails_while_processes_join_and_leave_a_shared_port,
        library::deploys::no_request_fails_while_an_inherited_listener_passes_from_process_to_process,
        library::deploys::a_port_moves_from_the_kernel_and_back_with_no_gap,
        library::deploys::a_leavers_backlog_goes_to_the_other_listener_with_its_data,
        library::ownership::thousands_of_connections_to_one_backend_need_no_claim,
        library::ownership::a_restart_of_the_daemon_keeps_every_kind_of_connection,
        library::ownership::each_question_can_have_a_udp_socket_of_its_own,
    );
    privileged!(
        suite,
        library::deploys::the_kernel_finishes_its_connections_on_a_port_that_has_moved,
        library::deploys::systemd_starts_a_service_for_its_first_connection,
        library::deploys::the_last_listeners_backlog_is_reset,
        library::ownership::processes_and_the_kernel_share_a_small_port_range,
        library::ownership::a_connect_from_a_bound_port_fails_at_once_if_its_tuple_is_taken,
        library::ownership::a_forked_child_does_not_keep_a_killed_parents_port,
        library::ownership::one_user_runs_a_hundred_services,
        library::ownership::tokio_and_mio_go_on_while_the_daemon_does_not_answer,
    );
    host_network::add_to(&mut suite);
    relay::add_to(&mut suite);
    if library::cgroup::parent().is_some() {
        privileged!(suite, for library::cgroup::LOADS => library::cgroup::a_service_limited_to_256_mb_keeps_serving);
    } else {
        eprintln!("Leaving out the tests that need the memory controller of cgroups.");
    }
    suite.run()
}
