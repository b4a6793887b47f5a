//! Name resolution: over the library's own sockets with the feature `resolver`, and otherwise by
//! the system.

use std::fs;
use std::process::Command;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use usnet_tests::rig::{CLIENT, Host, Process, SERVER, Setup, Testbed};

use crate::support::curl;

/// Starts a program that finds these texts in `/etc/hosts` and `/etc/resolv.conf`.
pub(super) fn start_with(bed: &Testbed, texts: [&str; 2], mut command: Command) -> Process {
    bed.server.inside(|| {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        mount(
            None::<&str>,
            "/",
            None::<&str>,
            MsFlags::MS_REC | MsFlags::MS_PRIVATE,
            None::<&str>,
        )
        .unwrap();
        for (name, text) in ["hosts", "resolv.conf"].into_iter().zip(texts) {
            let file = bed.directory.path().join(name);
            fs::write(&file, text).unwrap();
            mount(
                Some(&file),
                &*format!("/etc/{name}"),
                None::<&str>,
                MsFlags::MS_BIND,
                None::<&str>,
            )
            .unwrap();
        }
        bed.server.spawn(&mut command)
    })
}

/// Starts a DNS server. `many.test` has more addresses than fit in a UDP reply.
fn name_server(host: &Host) -> Process {
    let many: String = (1..=200)
        .map(|last| format!(" --host-record=many.test,203.0.113.{last}"))
        .collect();
    let fixed = "--no-daemon --conf-file=/dev/null --no-resolv --no-hosts --local=/test/ --log-facility=- --log-queries";
    let mut server = host.start(&format!(
        "dnsmasq {fixed} --host-record=service.test,198.51.100.1 --host-record=peer.test,{},{}{many}",
        CLIENT[0], CLIENT[1]
    ));
    server.wait_for_text("started");
    server
}

pub(crate) fn names_come_from_the_hosts_file_and_then_from_dns() {
    let bed = Testbed::new(Setup::PACKET);
    let (_daemon, server, _peer) = (
        bed.daemon(),
        name_server(&bed.client),
        bed.kernel_service(&bed.client, "[::]:80"),
    );
    let arrivals = bed.server.count_arrivals(CLIENT);
    for address in CLIENT {
        let conf = format!("search test\nnameserver {address}\n");
        let run = |program, arguments| {
            start_with(
                &bed,
                ["203.0.113.7 Listed.test\n", &conf],
                bed.command(program, arguments),
            )
        };
        let resolve = |arguments| run("service_usnet", arguments).success();
        assert_eq!(resolve("resolve listed.test:1"), "203.0.113.7:1\n");
        assert_eq!(
            resolve("resolve peer:2"),
            "198.51.100.2:2\n[2001:db8::2]:2\n"
        );
        assert_eq!(resolve("resolve many.test:3").lines().count(), 200);
        assert!(resolve("addresses peer.test:80").starts_with("198.51.100.2:80 "));
        assert_eq!(
            run("examples/fetch", "http://peer.test/").success(),
            "Hello, world\n"
        );
        let unknown = run("service_usnet", "addresses nobody.test:80").failure();
        assert!(
            unknown.contains("failed to lookup address information: nobody.test"),
            "{unknown}"
        );
    }
    assert!(server.stderr().contains("peer.test") && !server.stderr().contains("listed"));
    assert_eq!(arrivals(), 0);
}

pub(crate) fn no_name_server_is_built_in() {
    let bed = Testbed::new(Setup::PACKET);
    let _daemon = bed.daemon();
    bed.server
        .run(&format!("ip route add default via {}", CLIENT[0]));
    let run = |arguments| {
        start_with(
            &bed,
            ["203.0.113.7 listed\n", ""],
            bed.command("service_usnet", arguments),
        )
    };
    assert_eq!(run("resolve listed:1").success(), "203.0.113.7:1\n");
    assert_eq!(run("resolve 0:1").success(), "0.0.0.0:1\n");
    assert_eq!(run("resolve 127.1:1").success(), "127.0.0.1:1\n");
    let unknown = run("resolve peer.test:1").failure();
    assert!(
        unknown.contains("/etc/resolv.conf") && unknown.contains("no nameservers"),
        "{unknown}"
    );
    assert_eq!(bed.status().frames["endpoints"].received, 0);
}

pub(crate) fn without_the_resolver_feature_the_system_resolves_names() {
    let bed = Testbed::new(Setup::PACKET);
    let (_daemon, _server) = (bed.daemon(), name_server(&bed.client));
    let (arrivals, conf) = (
        bed.server.count_arrivals(CLIENT),
        format!("nameserver {}\n", CLIENT[0]),
    );
    let mut service = start_with(
        &bed,
        ["", &conf],
        bed.command("outside/from_git", "service.test:80"),
    );
    service.wait_for_text("listening");
    assert!(arrivals() > 0);
    assert_eq!(curl(&bed, &format!("http://{}/", SERVER[0])), "served\n");
}
