//! The netmap backend. Most of these tests need its kernel module.

use std::process::Command;

use nix::sys::signal::Signal;
use usnet_control::{ChannelKind, Claim, Protocol};
use usnet_packet::{Batch, Pool};
use usnet_tests::rig::{SERVER, Setup, Testbed, wait_until};

use crate::support::{
    assert_both_directions, assert_unchanged, at, echo, send_hello, serve_on, snapshot,
    stable_testbed, start_on, wait_for_neighbour,
};

pub(crate) fn auto_prefers_netmap_and_only_trusted_users_get_pipes() {
    let bed = Testbed::new(Setup {
        backend: "auto",
        ..Setup::NETMAP
    });
    bed.client.prepare_as_netmap_peer();
    let mut daemon = bed.daemon_with("--allow-group 4000 --allow-pipe 4001");
    daemon.wait_for_text("wire: backend netmap: its module is loaded");
    let users = [
        (0, ChannelKind::Pipe),
        (4001, ChannelKind::Pipe),
        (4002, ChannelKind::Ring),
    ];
    for (port, (user, channel)) in (8080..).zip(users) {
        let serve = format!("serve [::]:{port}");
        let mut service =
            (bed.server).spawn(&mut bed.command_as((user, 4000), "service_usnet", &serve));
        service.wait_for_text("listening");
        echo(&bed.client, at(SERVER[0], port), 100_000);
        let ports = bed.control().ports("wire").unwrap();
        assert_eq!(ports.last().unwrap().channel, Some(channel));
    }
    let mut wants_pipe = bed.command_as((4002, 4000), "service_usnet", "serve [::]:9000");
    let mut refused = (bed.server).spawn(wants_pipe.env("USNET_SOCKETS", "usnetd,channel=pipe"));
    assert!(refused.failure().contains("--allow-pipe"));
}

pub(crate) fn the_operators_qdiscs_are_restored() {
    let (bed, _) = stable_testbed(Setup::NETMAP);
    for line in [
        "qdisc add dev wire root handle 1: htb default 10",
        "class add dev wire parent 1: classid 1:1 htb rate 1gbit quantum 9000",
        "class add dev wire parent 1:1 classid 1:10 htb rate 500mbit quantum 9000",
        "qdisc add dev wire parent 1:10 handle 2: pfifo limit 77",
        "filter add dev wire parent 1: priority 5 u32 match u32 0 0 classid 1:10",
    ] {
        bed.server.run(&format!("tc {line}"));
    }
    // The rebuilt qdisc counts its packets afresh.
    let without_counts = |lines: Vec<String>| {
        lines
            .into_iter()
            .map(|line| line.split("direct_packets_stat").next().unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    let before = without_counts(snapshot(&bed));
    let mut daemon = bed.daemon();
    assert!(!bed.server.run("tc qdisc show dev wire").contains("htb"));
    assert!(daemon.stop(Signal::SIGTERM).success());
    assert_eq!(without_counts(snapshot(&bed)), before);
}

pub(crate) fn a_pipe_whose_endpoint_is_still_there_is_not_handed_out_again() {
    let bed = Testbed::new(Setup::NETMAP);
    let attach = |port| {
        let mut client = bed.control();
        let pipe = client.attach("wire", &[ChannelKind::Pipe]).unwrap().queues;
        client
            .claim(Claim::port(Protocol::UDP, SERVER[0], port), None)
            .unwrap();
        (client, pipe)
    };
    let mut daemon = bed.daemon();
    let _old = attach(7);
    let _unread = send_hello(&bed, 7);
    wait_until("the frames", || bed.status().frames["endpoints"].sent >= 2);
    daemon.stop(Signal::SIGTERM);

    // A new daemon numbers its pipes from the same start.
    let _daemon = bed.daemon();
    let ((_client, mut pipe), _peer, mut batch) =
        (attach(8), send_hello(&bed, 8), Batch::default());
    wait_until("the datagram", || {
        pipe.receive[0]
            .dequeue(&mut batch, &mut Pool::default())
            .unwrap();
        let datagram = batch.drain().find(|frame| frame[12..14] == [8, 0]);
        datagram
            .inspect(|frame| assert_eq!(frame[36..38], [0, 8]))
            .is_some()
    });
}

/// All interfaces share the module's memory, so no other test may run beside this one.
pub(crate) fn when_pipes_run_out_the_next_endpoint_gets_a_ring() {
    let bed = Testbed::new(Setup::NETMAP);
    let _daemon = bed.daemon();
    let attach = |_| {
        let mut client = bed.control();
        client
            .attach("wire", &[ChannelKind::Pipe])
            .ok()
            .map(|pipe| (client, pipe))
    };
    let pipes: Vec<_> = (0..200).map_while(attach).collect();
    assert!((10..200).contains(&pipes.len()), "{}", pipes.len());
    let channel_of_next = |port: u16| {
        let service = bed.service(&format!("serve 0.0.0.0:{port}"));
        echo(&bed.client, at(SERVER[0], port), 100_000);
        let ports = bed.control().ports("wire").unwrap();
        ports
            .iter()
            .find(|held| held.process == Some(service.id() as i32))
            .unwrap()
            .channel
    };
    assert_eq!(channel_of_next(80), Some(ChannelKind::Ring));
    drop(pipes);
    wait_until("their removal", || bed.status().endpoints == 0);
    assert_eq!(channel_of_next(81), Some(ChannelKind::Pipe));
}

pub(crate) fn static_pipes_have_several_claims_and_count_down() {
    let (bed, before) = stable_testbed(Setup::NETMAP);
    let mut daemon = bed.daemon_with("--static-pipe wire:tcp:80,tcp:81 --static-pipe wire:tcp:82");
    for (pipe, port) in [(4094, 80), (4094, 81), (4093, 82)] {
        let _service = serve_on(
            &bed,
            &format!("netmap:wire{{{pipe}"),
            &format!("[::]:{port}"),
        );
        SERVER
            .into_iter()
            .for_each(|address| echo(&bed.client, at(address, port), 100_000));
    }
    assert!(daemon.stop(Signal::SIGTERM).success());
    assert_unchanged(&bed, &before);
}

pub(crate) fn pkt_gen_is_an_endpoint() {
    let bed = Testbed::new(Setup::NETMAP);
    let _daemon = bed.daemon_with("--static-pipe wire:udp:7,udp:8");
    let pkt_gen = |arguments: &str| {
        let mut command = Command::new(std::env::var_os("PKT_GEN").unwrap());
        bed.server.spawn(
            command
                .args(["-i", "netmap:wire{4094", "-w", "0"])
                .args(arguments.split(' ')),
        )
    };
    let peer = send_hello(&bed, 7);
    wait_for_neighbour(&bed);
    (0..300).for_each(|index| drop(peer.send_to(b"hello", at(SERVER[0], 7 + index % 2))));
    let report = pkt_gen("-f rx -n 300").success();
    assert!(report.contains("Received 30"), "{report}");

    let mac = |host: &usnet_tests::rig::Host| {
        host.run("ip -brief link show wire")
            .split_whitespace()
            .nth(2)
            .unwrap()
            .to_owned()
    };
    let ends = format!(
        "-S {} -D {} -s 198.51.100.1:7 -d {}",
        mac(&bed.server),
        mac(&bed.client),
        peer.local_addr().unwrap()
    );
    pkt_gen(&format!("-f tx -n 20 {ends}")).success();
    (0..20).for_each(|_| assert_eq!(peer.recv(&mut [0; 100]).unwrap(), 18));
}

pub(crate) fn the_library_takes_a_nic_or_a_queue_without_the_daemon() {
    for devices in ["netmap:wire", "netmap:wire-0"] {
        let bed = Testbed::new(Setup::NETMAP);
        bed.server.run("ethtool -K wire gro on");
        assert!(
            start_on(&bed, devices, "serve [::]:80")
                .failure()
                .contains("ethtool -K wire gro off")
        );
        bed.server.run("ethtool -K wire gro off");
        assert_both_directions(&bed, devices, SERVER);
    }
}

pub(crate) fn two_programs_connect_over_a_vale_switch() {
    let bed = Testbed::new(Setup::NETMAP);
    let _service = serve_on(&bed, "netmap:vale7:a,address=203.0.113.1/24", "0.0.0.0:80");
    start_on(
        &bed,
        "netmap:vale7:b,address=203.0.113.2/24",
        "echo 203.0.113.1:80 500000 1 1",
    )
    .success();
    assert!(
        start_on(&bed, "netmap:wier{1", "serve [::]:80")
            .failure()
            .contains("neither an interface nor")
    );
}

pub(crate) fn without_the_module_the_error_says_so() {
    let (bed, before) = stable_testbed(Setup::NETMAP);
    let error = bed
        .start("usnetd", "--interface wire --backend netmap")
        .failure();
    assert!(
        error.lines().count() == 1
            && error.contains("/dev/netmap")
            && error.contains("load the netmap kernel module"),
        "{error}"
    );
    assert_unchanged(&bed, &before);
    assert!(
        start_on(&bed, "netmap:wire", "serve [::]:80")
            .failure()
            .contains("load the netmap kernel module")
    );
}
