//! Helpers that tests in several folders share.

mod attempt;
mod devices;
mod processes;
mod router;
mod snapshot;
mod tcp;
mod udp;

pub(crate) use attempt::{Attempt, Observed, check};
pub(crate) use devices::{assert_both_directions, build_stack, serve_on, start_on};
pub(crate) use processes::{
    assert_has, crash_forwarder, curl, thread_status, threads_named, wait_for_polling,
};
pub(crate) use router::add_host_behind_router;
pub(crate) use snapshot::{assert_unchanged, snapshot, stable_testbed};
pub(crate) use tcp::{
    WRITE_LEN, assert_reset, at, echo, finish_echo, is_open, open_echo, ping, small_buffer_listener,
};
pub(crate) use udp::{
    UdpEchoServer, echo_frame, expect_hello, next_frame, send_hello, wait_for_neighbour,
};
