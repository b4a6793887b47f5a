//! Isolation between endpoints of different users, and from other users' kernel sockets.

use std::collections::BTreeSet;
use std::process::Command;

use nix::sys::signal::Signal;
use usnet_tests::rig::{CLIENT, Process, SERVER, Setup, Testbed, wait_until};

use crate::support::{at, echo, finish_echo, open_echo, ping, serve_on, start_on};

const ALICE: (u32, u32) = (4001, 4000);
const BOB: (u32, u32) = (4002, 4000);
const GROUP: &str = "--allow-group 4000";

fn run_as(bed: &Testbed, account: (u32, u32), name: &str, arguments: &str) -> Process {
    bed.server
        .spawn(&mut bed.command_as(account, name, arguments))
}

fn wait_until_listening(mut service: Process) -> Process {
    service.wait_for_text("listening");
    service
}

#[track_caller]
fn assert_refused(mut process: Process, words: &str) {
    let error = process.failure();
    assert!(error.contains(words), "{error}");
}

/// Runs one of our programs as Alice, under `wrapper`, which changes her capabilities.
fn run_wrapped(bed: &Testbed, wrapper: &str, name: &str, arguments: &str) -> Process {
    let inner = bed.command_as(ALICE, name, arguments);
    let mut command = Command::new("setpriv");
    command.args(
        format!(
            "--reuid {} --regid {} --clear-groups {wrapper}",
            ALICE.0, ALICE.1
        )
        .split_whitespace(),
    );
    command
        .arg(inner.get_program())
        .args(inner.get_args())
        .env("USNETD_SOCKET", bed.socket());
    bed.server.spawn(command.current_dir("/"))
}

pub(crate) fn low_ports_need_the_same_privilege_as_in_the_kernel() {
    let bed = Testbed::new(Setup::PACKET);
    bed.server.sysctl("ipv4/ip_unprivileged_port_start", "1024");
    let _daemon = bed.daemon_with(GROUP);
    let claim = "claim udp 0.0.0.0:53";
    let needs = "ports under 1024 need CAP_NET_BIND_SERVICE";
    assert_refused(run_as(&bed, ALICE, "bare_endpoint", claim), needs);
    // Capabilities in a user namespace of one's own must not count. Some hosts forbid creating one.
    let contained = run_wrapped(
        &bed,
        "unshare --user --map-root-user",
        "bare_endpoint",
        claim,
    )
    .failure();
    assert!(
        contained.contains(needs) || contained.contains("unshare failed"),
        "{contained}"
    );

    let capable = "--inh-caps +net_bind_service --ambient-caps +net_bind_service";
    run_wrapped(&bed, capable, "bare_endpoint", claim).success();
    let _service =
        wait_until_listening(run_wrapped(&bed, capable, "service_usnet", "serve [::]:80"));
    echo(&bed.client, at(SERVER[0], 80), 1000);
    bed.server.sysctl("ipv4/ip_unprivileged_port_start", "53");
    run_as(&bed, ALICE, "bare_endpoint", claim).success();
}

pub(crate) fn nobody_takes_the_port_of_another_users_kernel_socket() {
    let bed = Testbed::new(Setup::PACKET);
    let path = bed.directory.path().join("frames").display().to_string();
    let _daemon = bed.daemon_with(&format!("{GROUP} --static-socket wire:udp:7@{path}"));
    let _bobs = wait_until_listening(run_as(&bed, BOB, "service_kernel", "serve [::]:8080"));
    let _roots = bed.server.udp(at(SERVER[0], 5000));
    for claim in ["claim tcp 0.0.0.0:8080", "claim tcp [2001:db8::1]:8080"] {
        assert_refused(
            run_as(&bed, ALICE, "bare_endpoint", claim),
            "kernel socket of user 4002",
        );
        assert_refused(
            bed.start("bare_endpoint", claim),
            "kernel socket of user 4002",
        );
        run_as(&bed, BOB, "bare_endpoint", claim).success();
    }
    assert_refused(
        run_as(&bed, ALICE, "bare_endpoint", "claim udp 0.0.0.0:5000"),
        "kernel socket of user 0",
    );
    run_as(&bed, ALICE, "bare_endpoint", "claim udp [::]:5000").success();

    // The same checks apply to a static endpoint, which may send without a claim.
    let peer = bed.client.udp("0.0.0.0:9".parse().unwrap());
    let send = |port| {
        let (from, to) = (at(SERVER[0], port), at(CLIENT[0], 9));
        run_as(
            &bed,
            ALICE,
            "bare_endpoint",
            &format!("static {path} {from} {to}"),
        )
    };
    for (count, port) in [(1, 5000), (2, 53)] {
        let _sender = send(port);
        wait_until("the drop", || bed.status().dropped["spoofed"] == count);
    }
    let _sender = send(5001);
    assert_eq!(peer.recv_from(&mut [0; 99]).unwrap().1, at(SERVER[0], 5001));
}

pub(crate) fn a_services_own_address_needs_allow_address() {
    let bed = Testbed::new(Setup::PACKET);
    let _daemon = bed.daemon_with(&format!("{GROUP} --allow-address 4001@198.51.100.6/31"));
    let serve = |account, host| {
        let mut command = bed.command_as(account, "service_usnet", "serve 0.0.0.0:8080");
        bed.server.spawn(command.env(
            "USNET_SOCKETS",
            format!("usnetd:wire,address=198.51.100.{host}/24"),
        ))
    };
    assert_refused(serve(BOB, 7), "--allow-address");
    assert_refused(serve(ALICE, 8), "--allow-address");
    let _service = wait_until_listening(serve(ALICE, 7));
    echo(&bed.client, "198.51.100.7:8080".parse().unwrap(), 100_000);
    bed.client.run("ping -c1 -W60 198.51.100.7");
}

pub(crate) fn stacks_with_their_own_addresses_reach_each_other_inside_the_switch(setup: Setup) {
    let bed = Testbed::new(setup);
    let _daemon = bed.daemon_with("--allow-kernel tcp:22");
    let (_sshd, _hosts) = (
        bed.kernel_service(&bed.server, "[::]:22"),
        bed.service("serve [::]:80"),
    );
    let devices = |host, mac| {
        format!("usnetd:wire,mac={mac},address=198.51.100.{host}/24,address=2001:db8::{host}/64")
    };
    let _own = [(7, "copy"), (8, "random")]
        .map(|(host, mac)| serve_on(&bed, &devices(host, mac), &format!("[::]:8{host}")));
    for server in [
        "198.51.100.7:87",
        "198.51.100.8:88",
        "[2001:db8::7]:87",
        "[2001:db8::8]:88",
    ] {
        echo(&bed.server, server.parse().unwrap(), 100_000);
        for (host, mac) in [(5, "copy"), (6, "random")] {
            start_on(
                &bed,
                &devices(host, mac),
                &format!("echo {server} 100000 1 1"),
            )
            .success();
        }
    }
    assert_eq!(bed.client.tcp_segments(), 0);
}

pub(crate) fn processes_share_a_listening_port_and_keep_their_connections() {
    let bed = Testbed::new(Setup::PACKET);
    let mut daemon = bed.daemon_with(GROUP);
    let share = |account| run_as(&bed, account, "service_usnet", "share [::]:8080");
    let connect = || {
        (0..40)
            .map(|index| open_echo(&bed.client, at(SERVER[index % 2], 8080)))
            .collect::<Vec<_>>()
    };
    let first = wait_until_listening(share(ALICE));
    let early = connect();
    early.iter().for_each(ping);
    let second = wait_until_listening(share(ALICE));
    assert_refused(share(BOB), "AddrInUse");
    assert_refused(
        run_as(&bed, ALICE, "service_usnet", "serve [::]:8080"),
        "AddrInUse",
    );
    let late = connect();
    late.iter().chain(&early).for_each(ping);
    let accepted = [&first, &second].map(|service| service.stdout().matches("accepted").count());
    assert!(accepted[0] > 40 && accepted[1] > 0, "{accepted:?}");
    let processes: BTreeSet<_> = bed
        .control()
        .ports("wire")
        .unwrap()
        .iter()
        .map(|port| port.process)
        .collect();
    assert_eq!(processes.len(), 2);

    // The next daemon hashes connections to the same processes.
    daemon.stop(Signal::SIGTERM);
    let _daemon = bed.daemon_with(GROUP);
    late.iter().for_each(|stream| finish_echo(stream, 1000));
    drop(first);
    wait_until("its end", || bed.status().endpoints == 1);
    connect().iter().for_each(ping);
}

pub(crate) fn a_stopped_endpoint_and_a_flooding_one_harm_only_themselves(setup: Setup) {
    let bed = Testbed::new(setup);
    let (_daemon, _service) = (bed.daemon(), bed.service("serve [::]:80"));
    let mut stopped = bed.service("serve [::]:81");
    let stream = open_echo(&bed.client, at(SERVER[0], 81));
    ping(&stream);
    stopped.signal(Signal::SIGSTOP);
    let mut flood = usnet_tests::syn_flood::SynFlood::new(&bed, at(SERVER[0], 81));
    wait_until("its channel to fill", || {
        flood.send(2000);
        let dropped = bed.status().dropped;
        dropped["link_full"] + dropped["link_error"] > 0
    });
    let mut flooder = bed.start(
        "bare_endpoint",
        &format!("flood {} {} 100 22", at(SERVER[0], 7), at(CLIENT[0], 7)),
    );
    flooder.wait_for_text("flooding");
    echo(&bed.client, at(SERVER[0], 80), 1_000_000);
    bed.client.run(&format!("ping -c1 -w60 {}", SERVER[1]));
    assert!(flooder.is_running());
    drop(flooder);
    stopped.signal(Signal::SIGCONT);
    ping(&stream);
}
