//! The tools that operators write rules with: iptables, ufw and fail2ban.

use std::fs;
use std::io::Write;

use usnet_tests::rig::{CLIENT, SECOND, SERVER, Setup, Testbed, program, wait_until};

use super::on_both_stacks;
use crate::support::Observed::{Refusal, Service, Silence};
use crate::support::{Attempt, at, check, finish_echo, open_echo, ping};

pub(crate) fn the_first_rule_applies_without_a_reload_and_spares_open_connections(tool: &str) {
    let bed = Testbed::new(Setup::PACKET);
    let _daemon = bed.daemon();
    let _services = ["serve", "udp-echo"].map(|mode| bed.service(&format!("{mode} [::]:8080")));
    let streams = SERVER.map(|server| open_echo(&bed.client, at(server, 8080)));
    let flow = bed.client.udp(at(CLIENT[0], 0));
    let reflect = || {
        flow.send_to(b"?", at(SERVER[0], 8080))
            .and_then(|_| flow.recv(&mut [0]))
            .unwrap()
    };
    streams.iter().for_each(ping);
    reflect();
    assert!(!bed.applies_host_firewall());

    let tools = [tool.into(), tool.replace("iptables", "ip6tables")];
    let change = |verb| {
        for (tool, rule) in tools
            .iter()
            .flat_map(|tool| [(tool, "tcp -j REJECT"), (tool, "udp -j DROP")])
        {
            bed.server
                .run(&format!("{tool} --wait {verb} INPUT -p {rule}"));
        }
    };
    let assert_new_ones = |tcp, udp| {
        for (client, server) in CLIENT.into_iter().zip(SERVER) {
            let (from, to) = (at(client, 0), at(server, 8080));
            check([
                (Attempt::udp(&bed.client, from, to), udp),
                (Attempt::tcp(&bed.client, from, to), tcp),
            ]);
        }
    };
    change("-A");
    wait_until("the rules", || bed.applies_host_firewall());
    assert_new_ones(Refusal, Silence);
    streams
        .iter()
        .for_each(|stream| finish_echo(stream, 100_000));
    reflect();
    change("-D");
    assert_new_ones(Service, Service);
}

pub(crate) fn ufw_decides_as_for_the_kernels_sockets() {
    let bed = Testbed::new(Setup::PACKET);
    bed.client
        .run(&format!("ip address add {} dev wire", SECOND[0]));
    bed.enable_ufw(&[
        &format!("deny from {}", SECOND[0]),
        "reject proto tcp from any port 20002,20102",
        "limit proto tcp from any port 20010:20019,20110:20119 to any port 8080",
        "allow from any port 20000 to any port 8080",
        "allow from any port 20100 to any port 8080",
    ]);
    let forget_peers = || {
        bed.server
            .inside(|| fs::write("/proc/thread-self/net/xt_recent/DEFAULT", "/"))
            .unwrap()
    };
    on_both_stacks(&bed, forget_peers, |offset| {
        for version in 0..2 {
            let ends = |port: u16| {
                (
                    at(CLIENT[version], port + offset),
                    at(SERVER[version], 8080),
                )
            };
            let [tcp, udp] = [Attempt::tcp, Attempt::udp]
                .map(|begin| move |bed: &Testbed, (from, to)| begin(&bed.client, from, to));
            check([
                (tcp(&bed, ends(20_001)), Silence),
                (udp(&bed, ends(20_001)), Silence),
                (
                    tcp(&bed, (at(SECOND[0], 20_000 + offset), at(SERVER[0], 8080))),
                    Silence,
                ),
                (tcp(&bed, ends(20_002)), Refusal),
                (tcp(&bed, ends(20_000)), Service),
                (udp(&bed, ends(20_000)), Service),
            ]);
            // `limit` refuses the sixth connection in 30 s.
            for (port, expected) in (20_010..).zip([Service; 5].into_iter().chain([Refusal])) {
                check([(tcp(&bed, ends(port)), expected)]);
            }
        }
    });
}

pub(crate) fn fail2ban_bans_and_unbans() {
    let bed = Testbed::new(Setup::PACKET);
    let (tree, here) = (program("servers"), bed.directory.path());
    let (tree, log) = (tree.display(), here.join("service.log"));
    let jail = format!(
        "[service]\nenabled = true\nfilter =\nfailregex = bad password from <HOST>\ndatepattern = {{NONE}}\n\
         logpath = {} tail\nbackend = polling\nport = 8080\nmaxretry = 1\n",
        log.display()
    );
    fs::write(here.join("jail.local"), jail).unwrap();
    let log = fs::File::create(log).unwrap();
    let client = format!(
        "PYTHONPATH={tree}/usr/lib/python3/dist-packages exec /usr/bin/python3 {tree}/usr/bin/fail2ban-client \
         -c $PWD/settings -s $PWD/socket -p $PWD/pid"
    );
    let mut server = bed.shell(&format!(
        "cp -r {tree}/etc/fail2ban settings; rm settings/jail.d/*; cp jail.local settings
        printf '[Definition]\nlogtarget = STDERR\ndbfile = None' >settings/fail2ban.local
        {client} -f start"
    ));
    server.wait_for_text("Server ready");

    let (from, to) = (at(CLIENT[0], 0), at(SERVER[0], 8080));
    let is_banned = || {
        bed.server
            .run("iptables --wait --list-rules")
            .contains(&CLIENT[0].to_string())
    };
    on_both_stacks(
        &bed,
        || (),
        |_| {
            check([(Attempt::tcp(&bed.client, from, to), Service)]);
            writeln!(&log, "bad password from {}", CLIENT[0]).unwrap();
            wait_until("the ban", is_banned);
            check([(Attempt::tcp(&bed.client, from, to), Refusal)]);
            check([(
                Attempt::tcp(&bed.client, at(CLIENT[1], 0), at(SERVER[1], 8080)),
                Service,
            )]);
            bed.shell(&format!("{client} unban --all")).success();
            check([(Attempt::tcp(&bed.client, from, to), Service)]);
        },
    );
}
