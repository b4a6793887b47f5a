//! Link-local control traffic still works behind the switch: DHCP, SLAAC, IGMP and MLD.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use nix::sys::signal::Signal;
use usnet_control::{Claim, Protocol};
use usnet_packet::{Batch, Pool};
use usnet_testkit::frames::link_control::membership_queries;
use usnet_tests::rig::{Injector, Setup, Testbed, wait_for, wait_until};

use crate::support::{at, echo, finish_echo, open_echo};

fn script(bed: &Testbed, text: &str) -> PathBuf {
    let [draft, path] = ["draft", "script"].map(|name| bed.directory.path().join(name));
    fs::write(&draft, format!("#!/bin/sh\n{text}\n")).unwrap();
    // Copy it: a file that this process had open for writing during a fork would fail with
    // `ETXTBSY`.
    bed.server
        .run(&format!("cp {} {}", draft.display(), path.display()));
    fs::set_permissions(&path, PermissionsExt::from_mode(0o755)).unwrap();
    path
}

pub(crate) fn a_dhcp_client_gets_the_first_address_and_renews_it(setup: Setup) {
    let bed = Testbed::new(setup);
    bed.server.run("ip address flush dev wire");
    let (_daemon, _service) = (bed.daemon(), bed.service("serve 0.0.0.0:80"));
    let server = bed
        .client
        .dnsmasq("--dhcp-range=198.51.100.50,198.51.100.50,2m");
    let apply = script(
        &bed,
        r#"[ "$1" = deconfig ] || ip address replace "$ip/$mask" dev "$interface"; echo "done $1""#,
    );
    let mut client = bed.server.start(&format!(
        "busybox udhcpc -f -i {} -s {}",
        bed.device(),
        apply.display()
    ));
    client.wait_for_text("done bound");
    let stream = open_echo(&bed.client, "198.51.100.50:80".parse().unwrap());
    for renewals in 1..=2 {
        client.signal(Signal::SIGUSR1);
        wait_until("a renewal", || {
            client.stdout().matches("done renew").count() == renewals
        });
    }
    finish_echo(&stream, 100_000);
    assert_eq!(server.stderr().matches("DHCPDISCOVER").count(), 1);
}

pub(crate) fn slaac_and_dhcpv6_give_addresses(setup: Setup) {
    let bed = Testbed::new(setup);
    let (_daemon, _service) = (bed.daemon(), bed.service("serve [::]:80"));
    let device = bed.device();
    let server = bed
        .client
        .dnsmasq("--enable-ra --dhcp-range=2001:db8::50,2001:db8::50,slaac,64,2m");
    let automatic: IpAddr = wait_for("an address by SLAAC", || {
        let report = bed.server.run(&format!(
            "ip -6 address show dev {device} dynamic -tentative"
        ));
        report
            .split_once("inet6 ")?
            .1
            .split_once('/')?
            .0
            .parse()
            .ok()
    });
    echo(&bed.client, at(automatic, 80), 100_000);
    assert!(
        bed.server
            .run("ip -6 route show default")
            .contains("proto ra")
    );

    let apply = script(
        &bed,
        r#"[ -z "$new_ip6_address" ] || ip address replace "$new_ip6_address/64" dev "$interface" nodad"#,
    );
    let files = bed.directory.path().display();
    let _client = bed.server.start(&format!(
        "dhclient -6 -d --no-pid -cf /dev/null -lf {files}/leases -sf {} {device}",
        apply.display()
    ));
    let leased = "2001:db8::50";
    wait_until("the lease", || {
        bed.server
            .run("ip -6 address")
            .contains(&format!("{leased}/"))
    });
    echo(&bed.client, at(leased.parse().unwrap(), 80), 100_000);
    assert!(server.stderr().contains("DHCPREPLY"));
}

pub(crate) fn multicast_reaches_the_members_and_the_kernel_answers_queries(setup: Setup) {
    let bed = Testbed::new(setup);
    let _daemon = bed.daemon_with("--allow-kernel udp:5353");
    let groups: [IpAddr; 2] = ["233.252.0.1", "ff0e::db8:0:1"].map(|group| group.parse().unwrap());
    bed.client.run("ip route add 233.252.0.0/24 dev wire");
    let mut members = [(); 2].map(|()| {
        let mut daemon = bed.control();
        let channel = daemon.attach("wire", &[]).unwrap();
        for group in groups {
            daemon
                .claim(Claim::port(Protocol::UDP, group, 5000), None)
                .unwrap();
        }
        (daemon, channel.queues)
    });
    let joined = || {
        let report = bed
            .server
            .run(&format!("ip maddress show dev {}", bed.device()));
        groups.map(|group| report.contains(&group.to_string()))
    };
    assert_eq!(joined(), [true; 2]);

    let any: SocketAddr = "[::]:0".parse().unwrap();
    let [shielded, allowed] = [5000, 5353].map(|port| bed.server.udp(at(any.ip(), port)));
    let sender = bed.client.udp(any);
    sender.set_broadcast(true).unwrap();
    for group in groups {
        sender.send_to(b"to the group", at(group, 5000)).unwrap();
        for (_, queues) in &mut members {
            wait_until("the datagram", || {
                let mut batch = Batch::default();
                queues.receive[0]
                    .dequeue(&mut batch, &mut Pool::default())
                    .unwrap();
                batch.iter().any(|frame| frame.ends_with(b"to the group"))
            });
        }
    }
    for port in [5000, 5353] {
        sender
            .send_to(b"to all", at([198, 51, 100, 255].into(), port))
            .unwrap();
    }
    assert_eq!(allowed.recv(&mut [0; 99]).unwrap(), 6);
    shielded.set_nonblocking(true).unwrap();
    assert!(shielded.recv(&mut [0]).is_err());

    // A reply to a query has records of type 2 (MODE_IS_EXCLUDE); a report of a change has type 4.
    let mut router = Injector::on(&bed.client, "wire");
    let bytes = |group| match group {
        IpAddr::V4(group) => group.octets().to_vec(),
        IpAddr::V6(group) => group.octets().to_vec(),
    };
    for (query, group) in membership_queries(1).iter().zip(groups) {
        router.send(bed.status().interface.mac, query);
        let record = [vec![2, 0, 0, 0], bytes(group)].concat();
        router.wait_for(|frame| frame.windows(record.len()).any(|part| part == record));
    }
    drop(members);
    wait_until("the host to leave", || joined() == [false; 2]);
}
