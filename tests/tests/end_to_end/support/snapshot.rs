//! Snapshots of the hosts' network configuration, to check that the daemon restores it.

use std::fs;

use usnet_tests::rig::{Setup, Testbed, wait_until};

/// All that the daemon could change on either host.
pub(crate) fn snapshot(bed: &Testbed) -> Vec<String> {
    let commands = [
        "ip -details link",
        "ip address",
        "ip -4 route show table all",
        "ip -6 route show table all",
        "ip neighbour show nud permanent",
        "tc qdisc",
        "tc class show dev wire",
        "tc filter show dev wire",
        "tc filter show dev wire ingress",
        "tc filter show dev wire egress",
        "ethtool -k wire",
    ];
    let script = commands.join("; ");
    let hosts = [&bed.server, &bed.client].map(|host| {
        host.spawn(std::process::Command::new("sh").args(["-ec", &script]))
            .success()
    });
    let files = fs::read_dir(bed.directory.path())
        .unwrap()
        .map(|file| format!("{:?}", file.unwrap().file_name()));
    hosts
        .concat()
        .lines()
        .map(String::from)
        .chain(files)
        .collect()
}

/// Creates a testbed whose server has GRO on, and takes a snapshot once its addresses are stable.
pub(crate) fn stable_testbed(setup: Setup) -> (Testbed, Vec<String>) {
    let bed = Testbed::new(setup);
    bed.server.run("ethtool -K wire gro on");
    for host in [&bed.server, &bed.client] {
        wait_until("the link-local address", || {
            host.run("ip -6 route show table local")
                .contains("local fe80")
        });
    }
    let before = snapshot(&bed);
    (bed, before)
}

#[track_caller]
pub(crate) fn assert_unchanged(bed: &Testbed, before: &[String]) {
    // The kernel's driver may have got it back just now.
    if usnet_tests::rig::in_guest() {
        bed.server.wait_until_up("wire");
    }
    let after = snapshot(bed);
    let only_in = |these: &[String], those: &[String]| {
        these
            .iter()
            .filter(|line| !those.contains(line))
            .cloned()
            .collect::<Vec<_>>()
    };
    assert!(
        before == after,
        "lost {:#?} and gained {:#?}",
        only_in(before, &after),
        only_in(&after, before)
    );
}
