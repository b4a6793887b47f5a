//! Differential tests: the `parity` program's scenarios give the same results on `std::net` and on
//! usnet.

use std::fmt;

use usnet_tests::rig::{CLIENT, SECOND, Setup, Testbed, UNASSIGNED};

/// One group of scenarios, over one IP version.
#[derive(Clone, Copy)]
pub(crate) struct Case {
    pub(crate) group: &'static str,
    pub(crate) version: u8,
    pub(crate) setup: Setup,
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}_v{}_{}", self.group, self.version, self.setup)
    }
}

/// All groups on the packet backend, and those with UDP on the other setups too.
pub(crate) fn cases(setups: Vec<Setup>) -> impl Iterator<Item = Case> {
    let all = ["tcp", "tokio", "mio"].map(|group| (group, Setup::PACKET));
    let udp = setups
        .into_iter()
        .flat_map(|setup| [("udp", setup), ("local", setup)]);
    // netmap's generic adapter intercepts the frames that the kernel loops back to itself.
    let has_local = |setup: &Setup| setup.channel.is_empty() && setup.backend != "netmap";
    let udp = udp.filter(move |(group, setup)| *group == "udp" || has_local(setup));
    let both = |(group, setup)| {
        [4, 6].map(|version| Case {
            group,
            version,
            setup,
        })
    };
    all.into_iter().chain(udp).flat_map(both)
}

fn testbed(setup: Setup) -> Testbed {
    let bed = Testbed::new(setup);
    let (server, client) = (&bed.server, &bed.client);
    server.run(&format!("ip address add {}/24 dev wire", SECOND[0]));
    server.run(&format!(
        "ip address add {}/64 dev wire nodad preferred_lft 0",
        SECOND[1]
    ));
    for silent in UNASSIGNED {
        server.run(&format!(
            "ip neighbour add {silent} lladdr 02:00:00:00:00:09 dev wire"
        ));
    }
    for host in [server, client] {
        host.run("ip route add 224.0.0.0/4 dev wire");
        for limit in ["ipv4/icmp_ratelimit", "ipv6/icmp/ratelimit"] {
            host.sysctl(limit, "0");
        }
    }
    bed
}

fn run_scenarios(
    bed: &Testbed,
    Case { group, version, .. }: Case,
    side: &str,
    variables: &[(&str, &str)],
) -> String {
    let mut command = bed.command(
        "parity",
        &format!("{side} {group} {version} {}", bed.client.path()),
    );
    let mut process = bed.server.spawn(command.envs(variables.iter().copied()));
    let (status, notes) = (process.wait(), process.stdout());
    let last: Vec<_> = notes.lines().rev().take(4).collect();
    assert!(
        status.success(),
        "{side} {variables:?}: {status} after {last:#?}"
    );
    notes
}

fn assert_same(expected: &str, found: &str, what: &str) {
    let mut scenario = "";
    let differences = expected
        .lines()
        .zip(found.lines())
        .filter_map(|(std, ours)| {
            scenario = if std.starts_with(' ') { scenario } else { std };
            (std != ours).then(|| format!("{scenario}\nstd {std}\nours{ours}\n"))
        });
    let differences: String = differences.take(20).collect();
    assert!(expected == found, "{what}:\n{differences}");
}

pub(crate) fn results_equal_the_kernels(case: Case) {
    let expected = run_scenarios(&testbed(case.setup), case, "std", &[]);
    assert!(expected.lines().count() > 40, "{expected}");
    for thread in ["true", "false"] {
        let bed = testbed(case.setup);
        let (_daemon, arrivals) = (bed.daemon(), bed.server.count_arrivals(CLIENT));
        let found = run_scenarios(&bed, case, "usnet", &[("USNET_SOCKETS_THREAD", thread)]);
        assert_same(&expected, &found, &format!("with the thread: {thread}"));
        assert_eq!(arrivals(), 0);
        if case.group == "udp" {
            assert_eq!(bed.status().dropped.get("spoofed").unwrap_or(&0), &0);
        }
    }
    let bed = testbed(case.setup);
    let arrivals = bed.server.count_arrivals(CLIENT);
    let found = run_scenarios(&bed, case, "usnet", &[("USNET_SOCKETS", "host")]);
    assert!(arrivals() > 0);
    assert_same(&expected, &found, "on the host's sockets");
}
