//! What restarts, crashes and stops do to the relay and its connections.

use std::fs;
use std::io::{ErrorKind, Read};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use usnet_tests::pattern::check_blocks;
use usnet_tests::rig::{CLIENT, SERVER, Setup, Testbed, wait_until};

use super::site::{Site, pair};
use crate::support::Observed::{Service, Silence};
use crate::support::{
    Attempt, assert_has, at, check, crash_forwarder, echo, finish_echo, open_echo, ping,
};

const RULES: &str = "--relay tcp:80 --relay-outgoing";

/// Stops a thread's work when a test ends, even by a panic.
struct Done<'a>(&'a AtomicBool);

impl Drop for Done<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

pub(super) fn no_kind_of_restart_loses_a_connection(setup: Setup) {
    let site = Site(Testbed::new(setup));
    let mut daemon = site.daemon_with(RULES);
    let _services = [&site.server, &site.client].map(|host| site.kernel_service(host, "[::]:80"));
    let (mut idle, is_done) = (Vec::new(), AtomicBool::new(false));
    let mut bulk = site.client.connect(at(SERVER[0], 80)).unwrap();
    std::io::Write::write_all(&mut bulk, b"P").unwrap();
    thread::scope(|scope| {
        let _done = Done(&is_done);
        let is_wanted = |_| {
            thread::sleep(std::time::Duration::from_millis(1));
            !is_done.load(Ordering::Relaxed)
        };
        scope.spawn(move || check_blocks(&bulk, is_wanted).unwrap());
        for signal in [Some(Signal::SIGUSR2), None, Some(Signal::SIGKILL)] {
            idle.push(open_echo(&site.client, at(SERVER[1], 80)));
            idle.push(open_echo(&site.server, at(CLIENT[0], 80)));
            idle.iter().for_each(ping);
            match signal {
                Some(signal) => {
                    daemon.stop(signal);
                    daemon = site.daemon_with(RULES);
                }
                None => crash_forwarder(&site, Signal::SIGKILL),
            }
        }
        echo(&site.client, at(SERVER[0], 80), 100_000);
        assert_eq!(site.relays().len(), 3);
        idle.iter().for_each(|stream| finish_echo(stream, 100_000));
    });
    wait_until("the old relays' exit", || site.relays().len() == 1);
    assert!(daemon.stop(Signal::SIGTERM).success());
}

fn assert_all_reset(site: &Site, cause: impl FnOnce()) {
    let ends = [
        pair(&site.client, &site.server, SERVER[0], 80),
        pair(&site.server, &site.client, CLIENT[1], 80),
    ];
    cause();
    for mut end in ends.into_iter().flatten() {
        assert_eq!(
            end.read(&mut [0]).unwrap_err().kind(),
            ErrorKind::ConnectionReset
        );
    }
}

pub(super) fn a_dead_relays_connections_are_reset_at_both_ends_and_another_starts(setup: Setup) {
    let site = Site(Testbed::new(setup));
    let mut daemon = site.daemon_with(RULES);
    assert_all_reset(&site, || site.kill_relays());
    daemon.wait_for_text("the relay has failed");
    let _service = site.kernel_service(&site.server, "[::]:80");
    let stream = open_echo(&site.client, at(SERVER[0], 80));
    ping(&stream);
    assert_eq!(site.relayed(), 1);
}

pub(super) fn a_hung_forwarder_costs_no_connection_and_a_hung_relay_is_replaced() {
    let (site, other) = (Site::default(), Site::default());
    let _daemons = [&site, &other].map(|it| it.daemon_with(RULES));
    let _service = site.kernel_service(&site.server, "[::]:80");
    let stream = open_echo(&site.client, at(SERVER[0], 80));
    ping(&stream);
    assert_all_reset(&other, || {
        kill(Pid::from_raw(other.relays()[0] as i32), Signal::SIGSTOP).unwrap();
        crash_forwarder(&site, Signal::SIGSTOP);
    });
    finish_echo(&stream, 100_000);
}

pub(super) fn a_program_is_reset_if_its_relay_dies_while_no_daemon_runs() {
    let site = Site::default();
    let mut daemon = site.daemon_with(RULES);
    let [mut ours, _peer] = pair(&site.server, &site.client, CLIENT[0], 80);
    daemon.stop(Signal::SIGKILL);
    site.kill_relays();
    let _daemon = site.daemon_with(RULES);
    assert_eq!(
        ours.read(&mut [0]).unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
}

pub(super) fn a_closed_connection_gets_no_flow_past_the_relay() {
    let site = Site::default();
    site.server.run(
        "nft add table inet host; add chain inet host in { type filter hook input priority 0; }; \
         add rule inet host in ct state invalid drop",
    );
    let mut daemon = site.daemon_with(RULES);
    let [mut peer, ours] = pair(&site.client, &site.server, SERVER[0], 80);
    drop(ours);
    assert_eq!(peer.read(&mut [0]).unwrap(), 0);
    drop(peer);
    wait_until("TIME-WAIT", || {
        site.server.run("ss -Hnta").contains("TIME-WAIT")
    });
    assert!(daemon.stop(Signal::SIGTERM).success());
    let _daemon = site.daemon_with(RULES);
    assert_eq!(site.json("flows"), serde_json::json!([]));
}

pub(super) fn a_stop_resets_both_ends_and_ends_the_relay() {
    let site = Site::default();
    let mut daemon = site.daemon_with(RULES);
    assert_all_reset(&site, || assert!(daemon.stop(Signal::SIGTERM).success()));
    assert!(site.relays().is_empty() && !site.socket().parent().unwrap().exists());
}

pub(super) fn the_relay_has_no_privileges() {
    let site = Site::default();
    let _daemon = site.daemon_with(RULES);
    let status = fs::read_to_string(format!("/proc/{}/status", site.relays()[0])).unwrap();
    let none = "0000000000000000";
    let expected = [
        "Uid:\t65534\t65534\t65534",
        "NoNewPrivs:\t1",
        "Seccomp:\t2",
        &format!("CapPrm:\t{none}"),
    ];
    assert_has(&status, &expected);
    assert_ne!(site.relays()[0], site.control().status().unwrap().forwarder);
}

pub(super) fn the_shield_keeps_a_relayed_port_from_the_kernel() {
    let site = Site::default();
    let _services = [22, 80].map(|port| site.kernel_service(&site.server, &format!("[::]:{port}")));
    let rules = format!(
        "--allow-kernel tcp:1-1000 --relay tcp:80 --allow-kernel tcp:80@{}",
        CLIENT[1]
    );
    let mut daemon = site.daemon_with(&rules);
    let stream = open_echo(&site.client, at(SERVER[0], 80));
    ping(&stream);
    daemon.stop(Signal::SIGKILL);
    let attempt = |version: usize, port| {
        Attempt::tcp(
            &site.client,
            at(CLIENT[version], 0),
            at(SERVER[version], port),
        )
    };
    check([
        (attempt(0, 80), Silence),
        (attempt(0, 22), Service),
        (attempt(1, 80), Service),
    ]);
    std::io::Write::write_all(&mut &stream, b"meanwhile").unwrap();
    let _daemon = site.daemon_with(&rules);
    (&stream).read_exact(&mut [0; 9]).unwrap();
}
