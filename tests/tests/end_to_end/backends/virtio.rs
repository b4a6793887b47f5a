//! Our own driver, on the guest's emulated NIC.

use std::fs;

use nix::sys::signal::Signal;
use usnet_tests::harness::Suite;
use usnet_tests::privileged;
use usnet_tests::rig::{
    CLIENT, EMULATED_NICS, Host, SERVER, Setup, Testbed, number_after, wait_until,
};

use crate::support::{
    assert_both_directions, assert_has, assert_unchanged, at, build_stack, echo, finish_echo,
    open_echo, ping, serve_on, snapshot, stable_testbed, start_on, thread_status, threads_named,
};
use crate::{daemon, endpoints, firewall, host_firewall, library};

pub(crate) fn add_to(suite: &mut Suite) {
    use self as virtio;
    let two_queues = Setup {
        threads: (2, 2),
        ..Setup::VIRTIO
    };
    privileged!(suite, for [Setup::VIRTIO, two_queues] =>
        library::traffic::twenty_megabytes_are_echoed_and_the_kernel_sees_no_segment,
    );
    privileged!(suite, for [Setup::VIRTIO] =>
        library::traffic::curl_is_answered_on_both_addresses,
        library::traffic::the_library_connects_out,
        library::devices::a_services_own_address_works_through_the_daemon,
        daemon::interface_changes::the_mtu_rises_to_9000_and_falls,
        daemon::recovery::a_crashed_forwarder_is_replaced_and_connections_survive,
        daemon::recovery::closed_keeps_the_interface_shut_until_a_start_or_a_release,
        daemon::recovery::each_kind_of_restart_goes_unnoticed,
        endpoints::restarts::a_service_outlives_its_daemon,
        firewall::policy::the_kernels_ports_cannot_be_reached,
        firewall::policy::the_kernel_connects_out,
        firewall::unsolicited::no_unsolicited_frame_reaches_prerouting,
        firewall::kernel_traffic::fragmented_datagrams_pass_in_both_directions,
        firewall::link_control::slaac_and_dhcpv6_give_addresses,
        host_firewall::input::nftables_decides_as_for_the_kernels_sockets,
        host_firewall::output::nftables_decides_as_for_the_kernels_sockets,
    );
    privileged!(
        suite,
        virtio::the_host_carries_on_and_gets_all_back_however_the_daemon_ends,
        virtio::a_kill_at_any_point_of_a_swap_is_made_good,
        virtio::a_reload_changes_the_backend_and_a_failed_device_is_reset,
        virtio::what_the_nic_cannot_take_back_does_not_keep_the_host_offline,
        virtio::an_idle_worker_sleeps_until_its_interrupt,
        virtio::the_devices_filter_follows_the_interface,
        virtio::what_cannot_work_is_refused_before_anything_changes,
        virtio::the_library_drives_the_nic_alone,
    );
}

fn attribute(name: &str) -> String {
    format!("/sys/bus/pci/devices/{}/{name}", EMULATED_NICS[0])
}

fn is_taken() -> bool {
    fs::read_link(attribute("driver")).is_ok_and(|driver| driver.ends_with("vfio-pci"))
}

/// A server with many settings that are not the defaults, and a snapshot of them.
fn configured_testbed() -> (Testbed, Vec<String>) {
    let (bed, _) = stable_testbed(Setup::VIRTIO);
    bed.shell(
        "ip link set wire address 02:00:00:00:00:51 mtu 1400 txqueuelen 777 alias uplink group 3
        ip link property add dev wire altname enp1s0
        ip address add fe80::ff:fe00:51/64 dev wire nodad
        ip address add 198.51.100.7/24 dev wire label wire:web
        ip route add default via 198.51.100.2 metric 50 src 198.51.100.7
        ip route add default via 2001:db8::2 table 7
        ip neighbour add 198.51.100.3 lladdr 02:00:00:00:00:03 dev wire
        tc qdisc add dev wire root handle 1: tbf rate 1gbit burst 1m limit 1m
        ethtool -K wire tso off; ethtool -L wire combined 2; mkdir run",
    )
    .success();
    for (name, value) in [
        ("ipv4/conf/wire/rp_filter", "2"),
        ("ipv6/conf/wire/accept_ra", "0"),
        ("ipv4/neigh/wire/retrans_time_ms", "700"),
    ] {
        bed.server.sysctl(name, value);
    }
    let before = snapshot(&bed);
    (bed, before)
}

fn the_host_carries_on_and_gets_all_back_however_the_daemon_ends() {
    let (bed, before) = configured_testbed();
    let settings = || {
        let script = "ip -brief link show wire; ip -oneline address show wire; ip route show table all
            ip link show wire | grep -oE '^[0-9]+:|mtu [0-9]+|group .*|alias .*|altname .*'; tc qdisc show dev wire root | cut -d' ' -f2
            ip neighbour show nud permanent; grep -r . /proc/sys/net/ipv?/{conf,neigh}/wire 2>/dev/null || true";
        let mut lines = Vec::from_iter(bed.shell(script).success().lines().map(String::from));
        lines.sort();
        lines
    };
    let (original, _peer) = (settings(), bed.kernel_service(&bed.client, "[::]:80"));
    let _sshd = bed.kernel_service(&bed.server, "[::]:22");
    let streams = [
        open_echo(&bed.client, at(SERVER[1], 22)),
        open_echo(&bed.server, at(CLIENT[0], 80)),
    ];
    for ending in ["stop", "release", "next start"] {
        let mut daemon = bed.daemon();
        assert!(is_taken() && bed.server.run("ethtool -i wire").starts_with("driver: tun"));
        assert_eq!(settings(), original);
        streams.iter().for_each(ping);
        daemon.stop(if ending == "stop" {
            Signal::SIGTERM
        } else {
            Signal::SIGKILL
        });
        assert_eq!(is_taken(), ending != "stop");
        if ending == "release" {
            bed.start("usnetd", "--release").success();
        } else if ending == "next start" {
            daemon = bed.daemon();
            streams.iter().for_each(ping);
            assert!(daemon.stop(Signal::SIGTERM).success());
        }
        streams.iter().for_each(ping);
        assert_unchanged(&bed, &before);
        assert_eq!((settings(), is_taken()), (original.clone(), false));
    }
    streams
        .iter()
        .for_each(|stream| finish_echo(stream, 1_000_000));
}

fn a_kill_at_any_point_of_a_swap_is_made_good() {
    let (bed, _) = stable_testbed(Setup::VIRTIO);
    bed.shell("ip route add default via 198.51.100.2; mkdir run")
        .success();
    let (before, _sshd) = (snapshot(&bed), bed.kernel_service(&bed.server, "[::]:22"));
    let login = open_echo(&bed.client, at(SERVER[0], 22));
    // strace kills the daemon when it opens one of these: before, while and after the NIC has no driver.
    let files = [
        attribute("driver_override"),
        "/sys/bus/pci/drivers_probe".into(),
        "/dev/vfio/vfio".into(),
    ];
    for (file, is_stopping) in files
        .iter()
        .map(|it| (it, false))
        .chain([(&files[1], true)])
    {
        let mut flags = "--interface wire --backend virtio";
        if is_stopping {
            bed.daemon().stop(Signal::SIGKILL);
            flags = "--release";
        }
        let line = format!(
            "exec strace -o /dev/null -P {file} -e inject=openat:signal=KILL usnetd {flags}"
        );
        assert_eq!(bed.shell(&line).wait().code(), None);
        let mut daemon = bed.daemon();
        ping(&login);
        assert!(daemon.stop(Signal::SIGTERM).success());
        ping(&login);
        assert_unchanged(&bed, &before);
    }
}

fn a_reload_changes_the_backend_and_a_failed_device_is_reset() {
    let (bed, _) = stable_testbed(Setup::VIRTIO);
    let file = bed.directory.path().join("a.toml");
    let choose = |backend: &str| {
        fs::write(&file, format!("interfaces = 'wire'\nbackend = '{backend}'")).unwrap()
    };
    choose("packet");
    let (before, mut daemon) = (snapshot(&bed), bed.start("usnetd", file.to_str().unwrap()));
    daemon.wait_for_text("forwarding;");
    let service = bed.service("serve [::]:80");
    let stream = open_echo(&bed.client, at(SERVER[0], 80));
    for backend in ["virtio", "packet", "virtio"] {
        choose(backend);
        bed.ctl("reload");
        assert_eq!(
            (bed.status().backend, is_taken()),
            (backend.into(), backend == "virtio")
        );
        ping(&stream);
    }
    fs::write(attribute("reset"), "1").unwrap();
    daemon.wait_for_text("the device has failed; resetting it");
    finish_echo(&stream, 100_000);
    drop(service);
    assert!(daemon.stop(Signal::SIGTERM).success());
    assert_unchanged(&bed, &before);
}

fn what_the_nic_cannot_take_back_does_not_keep_the_host_offline() {
    let bed = Testbed::new(Setup::VIRTIO);
    let (mut daemon, _sshd) = (bed.daemon(), bed.kernel_service(&bed.server, "[::]:22"));
    bed.shell("ip nexthop add id 1 via 198.51.100.2 dev wire; ip route add default nhid 1; ip link set wire mtu 9001").success();
    daemon.wait_for_text("allows an MTU of only 9000");
    assert!(daemon.stop(Signal::SIGTERM).success());
    assert_has(
        &bed.server.run("ip route"),
        &["default via 198.51.100.2 dev wire"],
    );
    echo(&bed.client, at(SERVER[0], 22), 1000);
}

fn an_idle_worker_sleeps_until_its_interrupt() {
    let bed = Testbed::new(Setup::VIRTIO);
    let (_daemon, _service) = (bed.daemon(), bed.service("serve [::]:80"));
    let stream = open_echo(&bed.client, at(SERVER[0], 80));
    let worker = &threads_named(bed.control().status().unwrap().forwarder, "usnetd-worker")[0];
    let interrupts =
        || number_after::<u64>(":", &bed.shell("grep vfio-msix /proc/interrupts").success());
    for _ in 0..3 {
        wait_until("the worker to sleep", || {
            thread_status(worker).contains("S (sleeping)")
        });
        let before = interrupts();
        ping(&stream);
        assert!(interrupts() > before);
    }
}

fn the_devices_filter_follows_the_interface() {
    let bed = Testbed::new(Setup::VIRTIO);
    let _daemon = bed.daemon();
    let other = "02:00:00:00:00:77";
    bed.client.run(&format!(
        "ip neighbour add 198.51.100.7 lladdr {other} dev wire"
    ));
    let socket = bed.client.udp(at(CLIENT[0], 0));
    // Far more frames than the hosts send by themselves.
    let passes = || {
        let received = || {
            bed.json("status")["interfaces"][0]["frames"]["nic"]["received"]
                .as_u64()
                .unwrap()
        };
        let before = received();
        (0..100).for_each(|_| _ = socket.send_to(b"", "198.51.100.7:9").unwrap());
        bed.client.run(&format!("ping -c1 {}", SERVER[0]));
        received() >= before + 100
    };
    assert!(!passes());
    for (change, expected) in [
        (&*format!("bridge fdb add {other} dev wire"), true),
        (&format!("bridge fdb del {other} dev wire"), false),
        ("ip link set wire promisc on", true),
    ] {
        bed.server.run(change);
        wait_until(change, || passes() == expected);
    }
}

fn what_cannot_work_is_refused_before_anything_changes() {
    let mut bed = Testbed::new(Setup::VIRTIO);
    let refused = |bed: &Testbed, prefix: &str, reason: &str| {
        let changes = || {
            bed.shell("dmesg | grep -c virtio || true; ip -oneline link | wc -l")
                .success()
        };
        let (before, link) = (changes(), bed.server.run("ip -details link show wire"));
        let error = bed
            .shell(&format!(
                "exec {prefix} usnetd --interface wire --backend virtio"
            ))
            .failure();
        let doctor = bed
            .shell(&format!(
                "{prefix} usnetctl doctor --interface wire || true"
            ))
            .success();
        assert_has(&error, &[reason]);
        assert_has(&doctor, &[reason]);
        assert_eq!(
            (changes(), bed.server.run("ip -details link show wire")),
            (before, link)
        );
    };
    assert_has(&bed.ctl("doctor --interface wire"), &["available for wire"]);
    refused(
        &bed,
        "prlimit --memlock=65536 setpriv --bounding-set -ipc_lock",
        "LimitMEMLOCK",
    );
    refused(&bed, "setpriv --bounding-set -sys_admin", "CAP_SYS_ADMIN");
    bed.server
        .run("ip link add link wire name wire.7 type vlan id 7");
    refused(&bed, "", "wire.7 depends on the kernel's interface");
    for (address, reason) in [
        ("0000:03:00.0", "would bypass the IOMMU"),
        ("0000:04:00.0", "with 0000:04:00.1; put it behind"),
    ] {
        bed.server = Host::with_emulated_nic(address);
        refused(&bed, "", reason);
    }
    refused(
        &Testbed::new(Setup::PACKET),
        "",
        "not a virtio-net PCI device",
    );
}

fn the_library_drives_the_nic_alone() {
    let bed = Testbed::new(Setup::VIRTIO);
    let device = format!("virtio:{}", EMULATED_NICS[0]);
    let own = format!("{device},address={}/24,address={}/64", SERVER[0], SERVER[1]);
    assert_has(
        &start_on(&bed, &own, "serve [::]:80").failure(),
        &["ip link set wire down"],
    );
    let mut elsewhere = bed.command("service_usnet", "serve [::]:80");
    assert_has(
        &bed.client
            .spawn(elsewhere.env("USNET_SOCKETS", &own))
            .failure(),
        &["another network namespace"],
    );
    bed.server.run("ip link set wire down");
    bed.server.inside(|| {
        let _stack = build_stack(&bed, &own);
        assert!(is_taken());
    });
    wait_until("the kernel's driver", || !is_taken());
    // The kernel has put its interface into the first namespace.
    let bed = Testbed::new(Setup::VIRTIO);
    bed.server.run("ip link set wire down");

    assert_both_directions(&bed, &own, SERVER);
    let _dhcp = bed
        .client
        .dnsmasq("--dhcp-range=198.51.100.50,198.51.100.50,2m");
    let _service = serve_on(
        &bed,
        &format!("{device},mac=random,address=dhcp"),
        "0.0.0.0:80",
    );
    echo(&bed.client, "198.51.100.50:80".parse().unwrap(), 100_000);
}
