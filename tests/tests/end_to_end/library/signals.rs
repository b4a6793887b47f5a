//! What happens to written data when a signal or an abort ends the process.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::ExitStatusExt;

use nix::sys::signal::Signal::{self, SIGABRT, SIGHUP, SIGINT, SIGTERM};
use usnet_tests::pattern::pattern;
use usnet_tests::rig::{CLIENT, Process, Setup, TIMEOUT, Testbed, wait_until};

use crate::support::{WRITE_LEN, at, small_buffer_listener, threads_named};

struct Fixture {
    _daemon: Process,
    listener: TcpListener,
    bed: Testbed,
}

impl Fixture {
    fn new() -> Self {
        let bed = Testbed::new(Setup::PACKET);
        Self {
            _daemon: bed.daemon(),
            listener: small_buffer_listener(&bed.client),
            bed,
        }
    }

    /// Starts `write-and-end` under `env` with these arguments, and returns once it has written.
    fn start_writer(&self, environment: &str, how: &str) -> (Process, TcpStream) {
        // The test runner may have SIGINT or SIGHUP ignored, which children inherit.
        let env = format!("env --default-signal {environment} USNET_SOCKETS_LINGER=3600");
        let peer = at(CLIENT[0], 80);
        let line =
            format!("ulimit -c 0; exec {env} service_usnet write-and-end {peer} {WRITE_LEN} {how}");
        let mut program = self.bed.shell(&line);
        program.wait_for_text("written");
        let stream = self.listener.accept().unwrap().0;
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        (program, stream)
    }
}

fn wait_for_cleanup(program: &mut Process) {
    wait_until("the cleanup to begin", || {
        assert!(program.is_running(), "it has died at once");
        !threads_named(program.id(), "usnet-watchdog").is_empty()
    });
}

#[track_caller]
fn assert_delivered(mut stream: TcpStream) {
    let mut received = Vec::new();
    stream.read_to_end(&mut received).unwrap();
    assert!(received == pattern(WRITE_LEN), "{} bytes", received.len());
}

#[track_caller]
fn assert_dies_of(program: &mut Process, signal: Signal) {
    assert_eq!(program.wait().signal(), Some(signal as i32));
}

pub(crate) fn what_was_written_is_delivered_and_then_the_signal_kills() {
    let fixture = Fixture::new();
    for thread in ["USNET_SOCKETS_THREAD=true", "USNET_SOCKETS_THREAD=false"] {
        for (how, signal) in [
            ("read", SIGTERM),
            ("read", SIGINT),
            ("read", SIGHUP),
            ("exit", SIGTERM),
            ("abort", SIGABRT),
            ("overflow", SIGABRT),
        ] {
            let (mut program, stream) = fixture.start_writer(thread, how);
            if signal != SIGABRT {
                program.signal(signal);
            }
            wait_for_cleanup(&mut program);
            assert_delivered(stream);
            assert_dies_of(&mut program, signal);
        }
    }
}

pub(crate) fn a_second_signal_ends_the_wait() {
    let fixture = Fixture::new();
    for how in ["read", "abort"] {
        let (mut program, _stream) = fixture.start_writer("", how);
        if how == "read" {
            program.signal(SIGTERM);
        }
        wait_for_cleanup(&mut program);
        // A signal that came sooner would count as part of the first.
        std::thread::sleep(std::time::Duration::from_millis(60));
        program.signal(SIGTERM);
        assert_dies_of(&mut program, SIGTERM);
    }
}

pub(crate) fn two_simultaneous_signals_count_as_one() {
    let fixture = Fixture::new();
    let (mut program, stream) = fixture.start_writer("", "read");
    program.signal(Signal::SIGSTOP);
    let status = format!("/proc/{}/status", program.id());
    wait_until("the stop", || {
        fs::read_to_string(&status).unwrap().contains("(stopped)")
    });
    for signal in [SIGTERM, SIGHUP, Signal::SIGCONT] {
        program.signal(signal);
    }
    wait_for_cleanup(&mut program);
    assert_delivered(stream);
}

pub(crate) fn the_programs_own_handlers_and_ignored_signals_are_left_alone() {
    let fixture = Fixture::new();
    for (environment, how) in [
        ("", "handler-first"),
        ("", "handler-later"),
        ("--ignore-signal=TERM", "read"),
    ] {
        let (mut program, mut stream) = fixture.start_writer(environment, how);
        for count in 1..=2 {
            program.signal(SIGTERM);
            if how != "read" {
                program.wait_for_text(&format!("handled {count}"));
            }
        }
        stream.write_all(b"x").unwrap();
        assert_delivered(stream);
        program.success();
    }
}

pub(crate) fn a_signal_in_a_forked_child_does_not_affect_the_parent() {
    let fixture = Fixture::new();
    let (mut program, mut stream) = fixture.start_writer("", "fork");
    program.wait_for_text("SIGTERM");
    stream.write_all(b"x").unwrap();
    assert_delivered(stream);
    program.success();
}

pub(crate) fn a_lock_that_is_never_released_does_not_keep_the_process_alive() {
    let fixture = Fixture::new();
    let (mut aborting, mut first) = fixture.start_writer("", "abort-locked");
    let (mut hanging, mut second) = fixture.start_writer("", "hang-locked");
    first.write_all(b"x").unwrap();
    second.write_all(b"x").unwrap();
    hanging.wait_for_text("locked");
    hanging.signal(SIGTERM);
    assert_dies_of(&mut aborting, SIGABRT);
    assert_dies_of(&mut hanging, SIGTERM);
}
