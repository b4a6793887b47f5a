//! The relay, with unchanged programs on the kernel's sockets behind it.

mod attacks;
mod lifecycle;
mod operating;
mod programs;
mod site;
mod transparency;

use usnet_tests::harness::Suite;
use usnet_tests::privileged;
use usnet_tests::rig::{Setup, in_guest};

use crate::setups::{backends, with_workers};

pub(crate) fn add_to(suite: &mut Suite) {
    use self as relay;
    privileged!(suite, for backends().into_iter().chain(with_workers().take(2)).chain(in_guest().then_some(Setup::VIRTIO)) =>
        relay::transparency::streams_cross_both_ways_and_the_kernel_sees_only_the_relays_segments,
        relay::lifecycle::no_kind_of_restart_loses_a_connection,
        relay::lifecycle::a_dead_relays_connections_are_reset_at_both_ends_and_another_starts,
    );
    privileged!(
        suite,
        relay::transparency::the_hosts_rules_refuse_filter_and_see_the_peer,
        relay::transparency::half_closes_and_resets_cross,
        relay::transparency::what_a_program_wrote_before_it_closed_is_delivered,
        relay::transparency::a_slow_reader_holds_the_writer_back,
        relay::transparency::keep_alive_finds_a_dead_peer_and_keeps_a_living_one,
        relay::transparency::outgoing_connections_fail_as_without_the_relay,
        relay::transparency::connections_from_before_the_rule_are_left_alone,
        relay::transparency::a_container_is_served_and_calls_through_nat,
        relay::transparency::a_lossy_and_narrow_path_is_the_relays_problem,
        relay::transparency::one_tuple_is_used_again_and_again,
        relay::attacks::the_known_attacks_reach_an_open_port_and_not_a_relayed_one,
        relay::attacks::a_syn_flood_gets_cookies_and_stays_away_from_the_kernel,
        relay::operating::the_more_specific_rule_wins_and_a_services_claim_wins_over_both,
        relay::operating::rules_change_in_place_and_the_relay_runs_only_while_it_is_needed,
        relay::operating::usnetctl_knows_the_relay,
        relay::operating::a_rule_that_cannot_be_relayed_is_refused,
        relay::lifecycle::a_hung_forwarder_costs_no_connection_and_a_hung_relay_is_replaced,
        relay::lifecycle::a_program_is_reset_if_its_relay_dies_while_no_daemon_runs,
        relay::lifecycle::a_closed_connection_gets_no_flow_past_the_relay,
        relay::lifecycle::the_relay_has_no_privileges,
        relay::lifecycle::the_shield_keeps_a_relayed_port_from_the_kernel,
        relay::lifecycle::a_stop_resets_both_ends_and_ends_the_relay,
    );
    if !in_guest() {
        privileged!(
            suite,
            relay::programs::openssh_logs_in_and_copies_a_large_file,
            relay::programs::nginx_serves_with_sendfile_and_tls,
            relay::programs::redis_answers_its_client,
            relay::programs::curl_and_reqwest_call_out,
        );
    }
}
