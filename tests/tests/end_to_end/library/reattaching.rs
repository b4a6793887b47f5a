//! Sockets that were opened before the current daemon took their interface over.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, TcpListener};

use nix::sys::signal::Signal;
use usnet_control::{ChannelKind, Claim, Protocol};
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

pub(crate) fn connect_skips_a_pool_port_that_another_endpoint_has_claimed() {
    let bed = Testbed::new(Setup::PACKET);
    let mut daemon = bed.daemon();
    let listener = bed.client.inside(|| TcpListener::bind("[::]:80")).unwrap();
    let mut service = bed.start(
        "service_usnet",
        &format!("connect-twice {}", at(CLIENT[0], 80)),
    );
    let (mut first, _) = listener.accept().unwrap();
    first.read_exact(&mut [0]).unwrap();
    let pool = bed.control().ports("wire").unwrap();
    let taken = Vec::from_iter(pool.iter().filter_map(|port| port.claim.port));

    // While the service is stopped, replace the daemon and claim all but one port of its pool.
    service.signal(Signal::SIGSTOP);
    daemon.stop(Signal::SIGKILL);
    let _daemon = bed.daemon();
    let mut rival = bed.control();
    let _queues = rival.attach("wire", &[ChannelKind::Ring]).unwrap();
    let kept = first.peer_addr().unwrap().port();
    for &port in taken.iter().filter(|&&port| port != kept) {
        for any in [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()] {
            rival
                .claim(Claim::port(Protocol::TCP, any, port), None)
                .unwrap();
        }
    }
    service.signal(Signal::SIGCONT);
    wait_until("the service", || bed.status().endpoints == 2);
    first.write_all(b"x").unwrap();
    service.success();
}
