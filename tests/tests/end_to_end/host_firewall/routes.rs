//! Routes that ban a peer, and IPsec policies.

use std::io::Write;

use nix::sys::signal::Signal;
use usnet_tests::rig::{CLIENT, SERVER, Setup, Testbed, wait_until};

use crate::support::Observed::{Service, Silence};
use crate::support::{Attempt, at, check, finish_echo, open_echo, ping};

/// Runs the `ban` commands, checks that the client is cut off for that IP version only, and then
/// runs the `lift` commands.
fn assert_bans(bed: &Testbed, version: usize, ban: &[String], lift: &[String]) {
    let (client, server) = (at(CLIENT[version], 0), at(SERVER[version], 8080));
    let mut open = open_echo(&bed.client, server);
    ping(&open);
    let (explain, count) = (format!("explain udp {} {server}", CLIENT[version]), || {
        bed.status().dropped["host_firewall"]
    });
    ban.iter().for_each(|line| drop(bed.server.run(line)));
    wait_until(&ban[0], || bed.ctl(&explain).contains("host_firewall"));

    // An open connection stalls, as it does on the kernel.
    let (before, mut written) = (count(), 0);
    wait_until("the connection's end", || {
        written += open.write(b"x").unwrap();
        count() > before
    });
    let other = 1 - version;
    check([
        (Attempt::tcp(&bed.client, client, server), Silence),
        (Attempt::udp(&bed.client, client, server), Silence),
        (
            Attempt::tcp(&bed.client, at(CLIENT[other], 0), at(SERVER[other], 8080)),
            Service,
        ),
    ]);
    bed.start(
        "service_usnet",
        &format!("addresses {}", at(CLIENT[version], 8080)),
    )
    .failure();

    lift.iter().for_each(|line| drop(bed.server.run(line)));
    std::io::Read::read_exact(&mut open, &mut vec![0; written]).unwrap();
    finish_echo(&open, 1000);
}

pub(crate) fn new_connections_are_dropped_while_the_supervisor_is_stopped() {
    let bed = Testbed::new(Setup::PACKET);
    bed.server.run("ip route add blackhole 203.0.113.9");
    let (mut supervisor, _service) = (bed.daemon(), bed.service("serve [::]:8080"));
    let (from, to) = (at(CLIENT[0], 0), at(SERVER[0], 8080));
    let open = open_echo(&bed.client, to);
    ping(&open);
    supervisor.signal(Signal::SIGSTOP);
    wait_until("a refusal", || {
        let before = bed.status().dropped["host_firewall"];
        let attempt = Attempt::tcp(&bed.client, from, to);
        let seen = attempt.outcome(std::time::Duration::from_millis(700));
        seen == Silence && bed.status().dropped["host_firewall"] > before
    });
    ping(&open);
    supervisor.signal(Signal::SIGCONT);
    check([(Attempt::tcp(&bed.client, from, to), Service)]);
}

pub(crate) fn a_blackhole_bans_a_peer() {
    let bed = Testbed::new(Setup::PACKET);
    let (_daemon, _peer) = (bed.daemon(), bed.kernel_service(&bed.client, "[::]:8080"));
    let _services = ["serve", "udp-echo"].map(|mode| bed.service(&format!("{mode} [::]:8080")));
    for (version, ip) in ["ip -4", "ip -6"].into_iter().enumerate() {
        let client = CLIENT[version];
        for change in [
            format!("route VERB blackhole {client}"),
            format!("rule VERB to {client} blackhole"),
        ] {
            let [ban, lift] =
                ["add", "delete"].map(|verb| [format!("{ip} {}", change.replace("VERB", verb))]);
            assert_bans(&bed, version, &ban, &lift);
        }
    }
}

pub(crate) fn what_ipsec_covers_never_travels_in_the_clear() {
    let bed = Testbed::new(Setup::PACKET);
    let (mut daemon, _peer) = (bed.daemon(), bed.kernel_service(&bed.client, "[::]:8080"));
    let _services = ["serve", "udp-echo"].map(|mode| bed.service(&format!("{mode} [::]:8080")));
    let policy = |from, to, rest| {
        format!("ip xfrm policy add src {from} dst {to} {rest} tmpl proto esp mode transport")
    };
    for (version, (server, client)) in SERVER.into_iter().zip(CLIENT).enumerate() {
        let ban = [
            policy(server, client, "dir out"),
            policy(client, server, "dir in"),
        ];
        assert_bans(
            &bed,
            version,
            &ban[..2 - version],
            &["ip xfrm policy flush".into()],
        );
    }
    daemon
        .wait_for_text("an IPsec policy covers the traffic between 198.51.100.1 and 198.51.100.2");

    // A policy for one port leaves the others alone.
    bed.server.run(&policy(
        SERVER[0],
        CLIENT[0],
        "proto tcp dport 20000 dir out",
    ));
    let explain = format!(
        "explain tcp {} {}",
        at(CLIENT[0], 20_000),
        at(SERVER[0], 8080)
    );
    wait_until("the policy", || bed.ctl(&explain).contains("IPsec"));
    let attempt = |port| Attempt::tcp(&bed.client, at(CLIENT[0], port), at(SERVER[0], 8080));
    check([(attempt(20_000), Silence), (attempt(20_001), Service)]);
}
