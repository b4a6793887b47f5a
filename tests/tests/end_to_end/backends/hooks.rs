//! Other programs' tc and tcx hooks on the same interface.

use nix::sys::signal::Signal;
use usnet_tests::port_scan::PortScan;
use usnet_tests::rig::{CLIENT, Process, SERVER, Setup, Testbed, has_tcx, wait_until};

use crate::support::{at, echo};

fn attach_by_tcx(bed: &Testbed, place: &str, verdict: &str) -> Process {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/clients/hook.py");
    let mut hook = (bed.server).start(&format!("/usr/bin/python3 {script} wire {place} {verdict}"));
    hook.wait_for_text("attached");
    hook
}

/// Asserts that the allowed kernel port and the service work, and that another kernel port is
/// closed.
fn assert_shielded(bed: &Testbed) {
    let scan = PortScan::start(bed);
    for (server, port) in SERVER.into_iter().zip([22, 80]) {
        echo(&bed.client, at(server, port), 100_000);
    }
    let tries = || bed.client.counter("TcpActiveOpens");
    let goal = tries() + 10;
    wait_until("scan attempts", || tries() >= goal);
    assert_eq!(scan.finish().1, 0);
}

pub(crate) fn our_hook_moves_back_in_front_of_another_programs(setup: Setup) {
    let bed = Testbed::new(setup);
    let _sshd = bed.kernel_service(&bed.server, "[::]:22");
    let mut daemon = bed.daemon_with("--allow-kernel tcp:22,udp:7");
    let _service = bed.service("serve [::]:80");
    let repair_count = |daemon: &Process| daemon.stderr().matches("ours runs first again").count();

    // This filter matches every frame and ends the chain with `TC_ACT_OK`.
    let filter = "tc filter add dev wire ingress priority 1 protocol all bpf bytecode '1,6 0 0 1,'";
    bed.shell(&format!("tc qdisc replace dev wire clsact; {filter}"))
        .success();
    daemon.wait_for_text("ours runs first");
    assert_shielded(&bed);
    assert_eq!(repair_count(&daemon), usize::from(!has_tcx()));
    if !has_tcx() {
        // Stop the daemon, so that it cannot react between the two commands.
        for (count, commands) in (2..).zip([
            "qdisc delete dev wire clsact\nqdisc add dev wire ingress",
            "filter delete dev wire ingress\nfilter add dev wire ingress priority 1 u32 match u8 0 0",
        ]) {
            daemon.signal(Signal::SIGSTOP);
            bed.shell(&format!("tc -batch - <<<'{commands}'")).success();
            daemon.signal(Signal::SIGCONT);
            wait_until("the new filters", || repair_count(&daemon) == count);
            assert_shielded(&bed);
        }
        return;
    }

    let behind = attach_by_tcx(&bed, "last", "pass");
    assert_shielded(&bed);
    let before = attach_by_tcx(&bed, "first", "pass");
    wait_until("the first place", || repair_count(&daemon) == 1);
    assert_shielded(&bed);
    drop((behind, before));

    // Another program's hook still sees what usnetd passes to the kernel. With macvtap, those
    // frames arrive on the TAP instead.
    if setup.backend != "macvtap" {
        let (ours, theirs) = (
            bed.server.udp(at(SERVER[0], 7)),
            bed.client.udp(at(CLIENT[0], 0)),
        );
        let (dropper, passed) = (
            attach_by_tcx(&bed, "last", "drop"),
            bed.status().frames["host"].sent,
        );
        theirs.send_to(b"dropped", at(SERVER[0], 7)).unwrap();
        wait_until("the datagram", || bed.status().frames["host"].sent > passed);
        let mut dropper = dropper;
        dropper.stop(Signal::SIGKILL);
        theirs.send_to(b"ok", at(SERVER[0], 7)).unwrap();
        assert_eq!(ours.recv(&mut [0; 9]).unwrap(), 2);
    }
}
