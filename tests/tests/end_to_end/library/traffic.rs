//! The main use: a service on the host's addresses whose packets the kernel never sees.

use usnet_tests::rig::{CLIENT, SERVER, Setup, Testbed};

use crate::support::{add_host_behind_router, at, echo, finish_echo, open_echo};

pub(crate) fn twenty_megabytes_are_echoed_and_the_kernel_sees_no_segment(setup: Setup) {
    let bed = Testbed::new(setup);
    let (_daemon, _service) = (bed.daemon(), bed.service("serve [::]:80"));
    for address in SERVER {
        echo(&bed.client, at(address, 80), 20_000_000);
    }
    assert_eq!(bed.server.tcp_segments(), 0);
    assert!(bed.client.tcp_segments() > 100);
    let channel = bed.control().ports("wire").unwrap()[0].channel.unwrap();
    assert_eq!(channel.to_string(), setup.expected_channel());
}

pub(crate) fn many_connections_at_once_are_all_served(setup: Setup) {
    let bed = Testbed::new(setup);
    let (_daemon, _service) = (bed.daemon(), bed.service("serve [::]:80"));
    let streams: Vec<_> = (0..200)
        .map(|index| open_echo(&bed.client, at(SERVER[index % 2], 80)))
        .collect();
    std::thread::scope(|scope| {
        for stream in &streams {
            scope.spawn(|| finish_echo(stream, 10_000));
        }
    });
    let report = bed
        .client
        .run(&format!("ab -q -c32 -n2000 http://{}/", SERVER[0]));
    assert!(
        report.contains("Complete requests:      2000\nFailed requests:        0"),
        "{report}"
    );
    assert_eq!(bed.server.tcp_segments(), 0);

    if setup.backend == "xdp" {
        assert_eq!(bed.status().queues, setup.queues);
        let counters = bed.server.run("ethtool -S wire");
        let used = counters
            .lines()
            .filter(|line| line.contains("_xdp_redirect:") && !line.ends_with(" 0"));
        assert_eq!(used.count(), setup.queues, "{counters}");
    }
}

pub(crate) fn curl_is_answered_on_both_addresses(setup: Setup) {
    let bed = Testbed::new(setup);
    let (_daemon, mut example) = (bed.daemon(), bed.start("examples/hello", ""));
    example.wait_for_text("listening on [::]:8080");
    for (server, client) in SERVER.into_iter().zip(CLIENT) {
        let page = bed.client.run(&format!(
            "curl --silent --show-error --noproxy * http://{}/",
            at(server, 8080)
        ));
        assert_eq!(page, format!("Hello, {client}, from safe Rust.\n"));
    }
    assert_eq!(bed.server.tcp_segments(), 0);
}

pub(crate) fn the_library_connects_out(setup: Setup) {
    let bed = Testbed::new(setup);
    let (_daemon, _peer) = (bed.daemon(), bed.kernel_service(&bed.client, "[::]:80"));
    for address in CLIENT.map(|address| at(address, 80)) {
        // One large transfer; more connections than the initial port pool; repeated reuse of the
        // same ports.
        for load in ["20000000 1 1", "1000 40 1", "1000 4 50"] {
            bed.start("service_usnet", &format!("echo {address} {load}"))
                .success();
        }
    }
    assert_eq!(bed.server.tcp_segments(), 0);
}

pub(crate) fn a_peer_behind_a_router_is_served(setup: Setup) {
    let bed = Testbed::new(setup);
    // The service has been running since before there was a route.
    let (_daemon, _service) = (bed.daemon(), bed.service("serve [::]:80"));
    let (far, addresses) = add_host_behind_router(&bed);
    let _peer = bed.kernel_service(&far, "[::]:80");
    for (server, peer) in SERVER.into_iter().zip(addresses) {
        echo(&far, at(server, 80), 1_000_000);
        bed.start(
            "service_usnet",
            &format!("echo {} 100000 1 1", at(peer, 80)),
        )
        .success();
    }
    assert_eq!(bed.server.tcp_segments(), 0);
}
