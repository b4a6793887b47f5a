//! Extends a testbed with a host behind a router.

use std::net::IpAddr;

use usnet_tests::rig::{CLIENT, Host, Testbed};

/// Makes the client a router between the server and a new host. Returns that host and its
/// addresses.
pub(crate) fn add_host_behind_router(bed: &Testbed) -> (Host, [IpAddr; 2]) {
    let far = Host::default();
    bed.client.add_veth(&far, "beyond", 1);
    bed.client.sysctl("ipv4/ip_forward", "1");
    bed.client.sysctl("ipv6/conf/all/forwarding", "1");
    let addresses = [
        ("203.0.113.", 24, CLIENT[0]),
        ("2001:db8:1::", 64, CLIENT[1]),
    ]
    .map(|(network, len, router)| {
        bed.client
            .run(&format!("ip address add {network}1/{len} dev beyond"));
        far.run(&format!("ip address add {network}2/{len} dev beyond"));
        far.run(&format!("ip route add default via {network}1"));
        bed.server
            .run(&format!("ip route add default via {router}"));
        format!("{network}2").parse().unwrap()
    });
    (far, addresses)
}
