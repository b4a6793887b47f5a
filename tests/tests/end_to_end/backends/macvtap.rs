//! The macvtap backend, which moves the host's addresses and routes to a TAP.

use nix::sys::signal::Signal;
use usnet_tests::rig::{CLIENT, SERVER, Setup, wait_until};

use crate::support::{assert_unchanged, at, echo, snapshot, stable_testbed};

pub(crate) fn addresses_and_routes_come_back_however_the_daemon_ends() {
    let (bed, _) = stable_testbed(Setup::MACVTAP);
    for line in [
        "address add 198.51.100.7/24 dev wire label wire:web",
        "address add 2001:db8:2::1/64 dev wire nodad",
        "route add default via 198.51.100.2 metric 50 src 198.51.100.7",
        "route add default via 2001:db8::2 metric 60 src 2001:db8:2::1",
        "route add 203.0.113.1 dev wire",
        "route add 203.0.113.128/25 via 203.0.113.1 table 7 mtu 1400",
        "route add 203.0.113.64/26 nexthop via 198.51.100.2 nexthop via 198.51.100.3",
        "route add 2001:db8:3::/64 nexthop via 2001:db8::2 nexthop via 2001:db8::3",
        "neighbour add 198.51.100.3 lladdr 02:00:00:00:00:03 dev wire",
    ] {
        bed.server.run(&format!("ip {line}"));
    }
    std::fs::create_dir(bed.socket().parent().unwrap()).unwrap();
    let (before, _peer) = (snapshot(&bed), bed.kernel_service(&bed.client, "[::]:80"));
    let _sshd = bed.kernel_service(&bed.server, "[::]:22");

    for ending in ["stop", "release", "next start"] {
        let mut daemon = bed.daemon();
        assert_eq!(
            bed.server
                .run("ip -brief address show dev wire")
                .split_whitespace()
                .count(),
            2
        );
        assert_eq!(
            bed.server
                .run("ip -6 route show default")
                .matches(" dev usnet")
                .count(),
            1
        );
        CLIENT
            .into_iter()
            .for_each(|address| echo(&bed.server, at(address, 80), 1000));
        assert_eq!(
            daemon
                .stop(if ending == "stop" {
                    Signal::SIGTERM
                } else {
                    Signal::SIGKILL
                })
                .success(),
            ending == "stop"
        );
        match ending {
            "release" => drop(bed.start("usnetd", "--release").success()),
            "next start" => assert!(bed.daemon().stop(Signal::SIGTERM).success()),
            _ => {}
        }
        // The kernel removes a killed daemon's macvtap in the background.
        wait_until("the macvtap", || {
            bed.server
                .run("ip -details link show wire")
                .contains("promiscuity 0")
        });
        assert_unchanged(&bed, &before);
        SERVER
            .into_iter()
            .for_each(|address| echo(&bed.client, at(address, 22), 1000));
    }
}
