//! Sockets that were opened before the current daemon took their interface over.

use std::net::Ipv4Addr;

use nix::sys::signal::Signal;
use usnet_tests::rig::{CLIENT, Host, Setup, TIMEOUT, Testbed, wait_until};

use crate::support::{at, build_stack};

pub(crate) fn a_multicast_group_joined_before_the_takeover_still_receives() {
    let (bed, elsewhere) = (Testbed::new(Setup::PACKET), Host::default());
    bed.server.add_veth(&elsewhere, "other", 1);
    for host in [&bed.server, &bed.client] {
        host.run("ip route add 224.0.0.0/4 dev wire");
    }
    let mut first = bed.start("usnetd", "--interface other --backend packet");
    first.wait_for_text("forwarding;");
    let (v4, v6) = (
        Ipv4Addr::new(233, 252, 0, 1),
        "ff05::db8:0:1".parse().unwrap(),
    );
    let ours = bed.server.inside(|| {
        let ours = build_stack(&bed, "usnetd").bind_udp("[::]:5000").unwrap();
        ours.join_multicast_v4(&v4, &Ipv4Addr::UNSPECIFIED).unwrap();
        let wire = nix::net::if_::if_nametoindex("wire").unwrap();
        ours.join_multicast_v6(&v6, wire).unwrap();
        ours
    });
    first.stop(Signal::SIGTERM);
    let _daemon = bed.daemon();
    wait_until("the claims", || bed.status().claims == 2);
    ours.set_read_timeout(Some(TIMEOUT)).unwrap();
    for (client, group) in CLIENT.into_iter().zip([v4.into(), v6.into()]) {
        let theirs = bed.client.udp(at(client, 0));
        theirs.send_to(b"to all", at(group, 5000)).unwrap();
        assert_eq!(ours.recv(&mut [0; 9]).unwrap(), 6);
    }
}
