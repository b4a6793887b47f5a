//! The library's choice of device, with and without the daemon.

use std::net::IpAddr;

use usnet_tests::rig::{Host, Process, SERVER, Setup, Testbed, wait_until};

use crate::support::{
    assert_both_directions, assert_unchanged, at, echo, finish_echo, open_echo, serve_on, snapshot,
    stable_testbed, start_on, thread_status, threads_named, wait_for_polling,
};

const OWN: &str = "address=198.51.100.7/24,address=2001:db8::7/64";

fn own() -> [IpAddr; 2] {
    ["198.51.100.7", "2001:db8::7"].map(|address| address.parse().unwrap())
}

pub(crate) fn a_passthru_macvtap_takes_the_nic_and_is_removed_even_after_a_kill() {
    let (bed, _) = stable_testbed(Setup::PACKET);
    bed.server.run("ip route add default via 198.51.100.2");
    let before = snapshot(&bed);
    assert_both_directions(&bed, "macvtap", SERVER);
    wait_until("the macvtap", || {
        bed.server
            .run("ip -details link show wire")
            .contains("promiscuity 0")
    });
    assert_unchanged(&bed, &before);
}

pub(crate) fn a_bridge_macvtap_has_addresses_of_its_own_beside_the_kernel() {
    let bed = Testbed::new(Setup::PACKET);
    assert_both_directions(
        &bed,
        &format!("macvtap:wire,mac=02:00:00:00:00:07,{OWN}"),
        own(),
    );
    assert!(
        bed.client
            .run("ip neighbour show 198.51.100.7")
            .contains("02:00:00:00:00:07")
    );

    let _sshd = bed.kernel_service(&bed.server, "[::]:22");
    let _service = serve_on(
        &bed,
        &format!("macvtap:wire,mac=random,{OWN}"),
        "198.51.100.7:80",
    );
    echo(&bed.client, at(own()[0], 80), 1000);
    echo(&bed.client, at(SERVER[0], 22), 1000);
}

pub(crate) fn an_existing_macvtap_is_used_and_not_removed() {
    let bed = Testbed::new(Setup::PACKET);
    bed.server
        .run("ip link add link wire name mine type macvtap mode bridge");
    bed.server.sysctl("ipv6/conf/mine/disable_ipv6", "1");
    bed.server
        .run("ip link set mine up allmulticast on arp off");
    assert_both_directions(&bed, &format!("macvtap:mine,existing,{OWN}"), own());
    bed.server.run("ip link show mine");
}

pub(crate) fn taps_reach_the_kernel_and_the_hosts_that_it_routes_to() {
    let bed = Testbed::new(Setup::PACKET);
    bed.server.run("ip tuntap add mine mode tap");
    bed.server.run("ip address add 203.0.113.129/25 dev mine");
    bed.server.run("ip link set mine up");
    bed.server.sysctl("ipv4/ip_forward", "1");
    bed.client.run("ip route add default via 198.51.100.1");
    let made = r#"{"TapConfig":{"Create":{"mac":"Random","host_ip":"203.0.113.1","ipv4":{"Static":{"ipv4":"203.0.113.2","sub":25,"gateway":"203.0.113.1"}}}}}"#;
    let _peer = bed.kernel_service(&bed.client, "[::]:80");
    assert!(
        start_on(&bed, made, "addresses 198.51.100.2:80")
            .success()
            .contains(" 203.0.113.2:")
    );

    wait_until("the TAP", || !bed.server.run("ip link").contains("ustap"));
    let both = "tap,address=203.0.113.2/25,gateway=203.0.113.1,kernel=203.0.113.1 tap:mine,address=203.0.113.130/25";
    let _service = serve_on(&bed, both, "0.0.0.0:80");
    echo(&bed.client, "203.0.113.2:80".parse().unwrap(), 1_000_000);
    echo(&bed.server, "203.0.113.130:80".parse().unwrap(), 1_000_000);
}

pub(crate) fn a_services_own_address_works_through_the_daemon(setup: Setup) {
    let bed = Testbed::new(setup);
    let (_daemon, _hosts) = (bed.daemon(), bed.service("serve [::]:81"));
    for mac in ["copy", "random"] {
        assert_both_directions(&bed, &format!("usnetd:wire,mac={mac},{OWN}"), own());
    }
    echo(&bed.client, at(SERVER[0], 81), 1000);
}

/// A DHCP server that leases one address, to be renewed every four seconds.
fn dhcp_server(host: &Host) -> Process {
    host.dnsmasq("--dhcp-range=198.51.100.50,198.51.100.50,2m --dhcp-option=option:T1,4 --dhcp-option=option:T2,100")
}

pub(crate) fn dhcp_gives_an_address_and_renews_it(devices: &str) {
    let bed = Testbed::new(Setup::PACKET);
    let (server, _daemon) = (
        dhcp_server(&bed.client),
        devices.starts_with("usnetd").then(|| bed.daemon()),
    );
    let _service = serve_on(
        &bed,
        &format!("{devices}:wire,mac=random,address=dhcp"),
        "0.0.0.0:80",
    );
    let stream = open_echo(&bed.client, "198.51.100.50:80".parse().unwrap());
    wait_until("two renewals", || {
        server.stderr().matches("DHCPACK").count() >= 3
    });
    finish_echo(&stream, 100_000);
    assert_eq!(server.stderr().matches("DHCPDISCOVER").count(), 1);
}

pub(crate) fn only_the_named_interface_is_attached_to() {
    let bed = Testbed::new(Setup::PACKET);
    bed.server.add_veth(&bed.client, "second", 1);
    bed.server.run("ip route add default via 198.51.100.2");
    let _daemon = bed.daemon_with("--interface second");
    let json = r#"{"UsnetConfig":{"Interface":{"interface":"DiscoverFromRoute","ipc":"UnixDomainSocket","mac":"Passthru","ipv4":"Passthru"}}}"#;
    let _service = serve_on(&bed, json, "[::]:80");
    echo(&bed.client, at(SERVER[1], 80), 100_000);
    let endpoints: Vec<_> = bed
        .control()
        .status()
        .unwrap()
        .interfaces
        .iter()
        .map(|status| status.endpoints)
        .collect();
    assert_eq!(endpoints, [1, 0]);
}

pub(crate) fn the_tuning_variables_take_effect() {
    let bed = Testbed::new(Setup::PACKET);
    let _daemon = bed.daemon();
    let mut command = bed.command("service_usnet", "serve [::]:80");
    command.envs([
        ("SOCKET_BUFFER", "8000"),
        ("REDUCE_MTU_BY", "100"),
        ("BG_THREAD_PIN_CPU_ID", "0"),
        ("USNET_SOCKETS_WAIT", "false"),
    ]);
    let mut service = bed.server.spawn(&mut command);
    service.wait_for_text("listening");
    let stream = open_echo(&bed.client, at(SERVER[0], 80));
    let peers_view = bed.client.run("ss --tcp --info state established");
    assert!(
        peers_view.contains(" mss:1348 ") && peers_view.contains("wscale:0,"),
        "{peers_view}"
    );
    finish_echo(&stream, 100_000);

    let background = &threads_named(service.id(), "usnet")[0];
    assert!(thread_status(background).contains("Cpus_allowed_list:\t0\n"));
    wait_for_polling(background);
}

pub(crate) fn an_unavailable_device_is_an_error_that_names_the_variable() {
    let bed = Testbed::new(Setup::PACKET);
    let _daemon = bed.daemon();
    for (devices, cause) in [
        ("carrier-pigeon", "the kinds of device are"),
        ("{\"UsnetConfig\":", "bad JSON"),
        ("usnetd:eth9", "does not hold eth9"),
        ("usnetd:wire usnetd", "named twice"),
        ("macvtap", "no default route"),
        ("macvtap:eth9", "eth9: no such interface"),
        ("macvtap:wire,existing", "not a macvtap"),
        ("tap:wire,address=dhcp", "not a tun"),
    ] {
        let error = start_on(&bed, devices, "serve [::]:80").failure();
        assert!(
            error.contains("USNET_SOCKETS: ") && error.contains(cause),
            "{error}"
        );
    }
    let error = start_on(&bed, "usnetd,channel=pipe", "serve [::]:80").failure();
    assert!(error.contains("pipes need the netmap backend"), "{error}");
}
