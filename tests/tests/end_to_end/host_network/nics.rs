//! What usnetd does to the devices that it holds, and what it says of those that it cannot serve.

use nix::sys::signal::Signal;
use usnet_tests::rig::{Host, Process, SERVER, Setup, Testbed, wait_until};

use super::site::{default_testbed, sh};
use crate::support::{assert_has, assert_unchanged, at, echo, stable_testbed};

/// Waits for a text in the daemon's log, and finds it in `doctor`'s report too.
#[track_caller]
fn assert_reported(bed: &Testbed, daemon: &mut Process, text: &str) {
    daemon.wait_for_text(text);
    let mut doctor = bed.start("usnetctl", "doctor");
    doctor.wait();
    assert_has(&doctor.stdout(), &[text]);
}

pub(super) fn a_bridges_port_is_refused_and_the_bridge_is_named(setup: Setup) {
    let bed = Testbed::new(setup);
    sh(
        &bed.server,
        "ip link add br0 up type bridge; ip link set wire master br0",
    );
    let remedy = "it is part of br0, which has its traffic; use --interface br0 instead";
    let line = format!("--interface wire --backend {}", setup.backend);
    assert_has(&bed.start("usnetd", &line).failure(), &[remedy]);
    assert!(!bed.server.run("ip link").contains("usnet"));
    let mut doctor = bed.start("usnetctl", "doctor --interface wire");
    assert_eq!(doctor.wait().code(), Some(1));
    assert_has(&doctor.stdout(), &[remedy]);
}

pub(super) fn a_bonds_member_is_refused_and_the_bond_is_named() {
    let bed = default_testbed();
    let enslave =
        "ip link add bond0 type bond; ip link set wire down; ip link set wire master bond0";
    sh(&bed.server, enslave);
    let error = bed.start("usnetd", "--interface wire").failure();
    assert_has(&error, &["use --interface bond0 instead"]);
}

pub(super) fn merging_is_off_below_the_interface_until_the_stop() {
    let host = Host::default();
    let bed = default_testbed();
    let has_gro = |name: &str| {
        let features = bed.server.run(&format!("ethtool -k {name}"));
        features.contains("generic-receive-offload: on")
    };
    let join = |name: &str, gro: &str| {
        bed.server.add_veth(&host, name, 1);
        sh(
            &bed.server,
            &format!("ethtool -K {name} gro {gro}; ip link set {name} master br0"),
        );
    };
    bed.server.run("ip link add br0 up type bridge");
    join("early", "on");
    join("plain", "off");
    let mut daemon = bed.daemon_with("--interface br0");
    assert_eq!(["br0", "early", "plain"].map(has_gro), [false; 3]);
    // More come and go than the record has room for.
    for name in (0..12).map(|number| format!("brief{number}")) {
        join(&name, "on");
        wait_until("GRO to be off in the new port", || !has_gro(&name));
        bed.server.run(&format!("ip link delete {name}"));
    }
    join("late", "on");
    wait_until("GRO to be off in the new port", || !has_gro("late"));

    // The record outlives the daemon.
    daemon.stop(Signal::SIGKILL);
    bed.daemon_with("--interface br0").stop(Signal::SIGTERM);
    assert_eq!(
        ["br0", "early", "plain", "late"].map(has_gro),
        [true, true, false, true]
    );
}

pub(super) fn xdp_stays_attached_across_a_restart() {
    let (bed, before) = stable_testbed(Setup::XDP);
    let (mut daemon, _service) = (bed.daemon(), bed.service("serve [::]:80"));
    // veth turns its peer's TSO off while it has a program, and announces each change.
    let mut peer = bed.client.start("ip monitor link");
    wait_until("the monitor", || {
        sh(&bed.client, "ip link set lo down; ip link set lo up");
        peer.stdout().contains("lo:")
    });
    for signal in [Signal::SIGUSR2, Signal::SIGKILL] {
        daemon.stop(signal);
        assert_has(&bed.server.run("ip link show wire"), &["prog/xdp"]);
        daemon = bed.daemon();
        echo(&bed.client, at(SERVER[0], 80), 100_000);
    }
    assert!(!peer.stdout().contains("wire"), "{}", peer.stdout());
    daemon.stop(Signal::SIGTERM);
    peer.wait_for_text("wire");
    // Only the daemon that made the socket's directory removes it.
    std::fs::remove_dir_all(bed.socket().parent().unwrap()).unwrap();
    assert_unchanged(&bed, &before);
}

pub(super) fn what_services_cannot_follow_is_logged_and_doctor_says_it() {
    let bed = default_testbed();
    let mut daemon = bed.daemon();
    assert_has(
        &bed.ctl("doctor"),
        &["services can follow all routes and rules"],
    );
    bed.server.run("ip rule add fwmark 7 lookup 100");
    assert_reported(&bed, &mut daemon, "a routing rule selects the mark 0x7");
    (bed.server).run("ip link add shim link wire type macvlan mode bridge");
    assert_reported(&bed, &mut daemon, "on other macvlans through shim");
    bed.server.run("ip link delete shim");
    sh(
        &bed.server,
        "ip link add br0 up type bridge; ip link set wire master br0",
    );
    assert_reported(&bed, &mut daemon, "use --interface br0 instead");
    assert_eq!(daemon.stderr().matches("selects the mark").count(), 1);

    bed.server
        .run("ip xfrm policy add dst 203.0.113.0/24 dir out tmpl proto esp");
    let mut doctor = bed.start("usnetctl", "doctor");
    doctor.wait();
    assert_has(
        &doctor.stdout(),
        &["cannot carry the traffic that the host's policies cover"],
    );
}

pub(super) fn a_vrf_and_an_encapsulating_route_are_reported() {
    let bed = default_testbed();
    let mut daemon = bed.daemon();
    let segments = "encap seg6 mode encap segs 2001:db8::2 dev wire";
    bed.server
        .run(&format!("ip route add 2001:db8:5::/64 {segments}"));
    assert_reported(
        &bed,
        &mut daemon,
        "the route to 2001:db8:5::/64 adds a header",
    );
    sh(
        &bed.server,
        "ip link add blue up type vrf table 9; ip link set wire master blue",
    );
    assert_reported(&bed, &mut daemon, "it is in the VRF blue");
}
