//! The list of tests for how a service ends, how much memory it takes and what its TCP accepts.

mod cgroup;
mod reattaching;
mod signals;
mod timestamps;

use usnet_tests::harness::Suite;
use usnet_tests::privileged;

pub(crate) fn add_to(suite: &mut Suite) {
    privileged!(
        suite,
        signals::what_was_written_is_delivered_and_then_the_signal_kills,
        signals::a_second_signal_ends_the_wait,
        signals::two_signals_at_once_are_one_request,
        signals::the_programs_own_handlers_and_ignored_signals_are_left_alone,
        signals::a_forked_child_dies_alone,
        signals::a_lock_that_is_never_released_does_not_keep_the_process_alive,
        timestamps::linux_agrees_to_them_and_its_bare_reset_ends_a_dialled_connection,
        reattaching::a_group_that_was_joined_before_usnetd_took_its_interface_is_heard,
        reattaching::a_pool_port_that_another_endpoint_has_taken_is_not_dialled_from,
    );
    if cgroup::parent().is_some() {
        privileged!(suite, for cgroup::LOADS => cgroup::a_service_in_256_mb_lives_and_serves);
    } else {
        eprintln!("Leaving out the tests that need the memory controller of cgroups.");
    }
}
