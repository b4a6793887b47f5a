//! Flags, variables and files, read into one configuration.

use clap::Parser;

use super::*;

fn read(flags: &str, file: &str, variables: &[(&str, &str)]) -> Result<Config, String> {
    let flags = Flags::try_parse_from(format!("usnetd old.conf {flags}").split_whitespace())
        .map_err(|error| error.to_string())?;
    Config::merge(flags, file, |key| {
        variables
            .iter()
            .find(|(name, _)| *name == key)
            .map(|(_, value)| (*value).into())
    })
}

fn claims(rule: &Rule) -> String {
    rule.claims()
        .map(|claim| claim.to_string())
        .collect::<Vec<_>>()
        .join(", ")
}

const FILE: &str = "INTERFACES=eth0,eth1\nALLOW_GID=100\nDEBUG_PORTS=eth0:TCP:22,eth1:ICMP:198.51.100.9\n\
    STATIC_PIPES=eth0:UDP:53:198.51.100.9\nADD_MACS=02:00:00:00:00:07\nNO_ZERO_COPY=true\nPCAP_LOG=a#b.pcap\nRUST_LOG=warn\n";

#[test]
fn each_of_the_prototypes_keys_has_its_effect() {
    let config = read("", FILE, &[]).unwrap();
    assert_eq!(config.interfaces, ["eth0", "eth1"]);
    assert_eq!(config.prototype_socket, Some("/run/usnetd.socket".into()));
    assert_eq!(
        (config.allow_group.as_deref(), config.log.as_deref()),
        (Some("100"), Some("warn"))
    );
    let opened: Vec<_> = config
        .allow_kernel
        .iter()
        .map(|(name, rule)| (name.as_deref().unwrap(), claims(rule)))
        .collect();
    assert_eq!(
        opened,
        [
            ("eth0", "tcp 0.0.0.0:22, tcp [::]:22".into()),
            ("eth1", "icmp 0.0.0.0:* from 198.51.100.9:*".into())
        ]
    );
    assert_eq!(
        claims(&config.statics[0].rules[0]),
        "udp 0.0.0.0:53 from 198.51.100.9:*"
    );
    assert_eq!(
        (config.macs, config.pcap),
        (vec![[2, 0, 0, 0, 0, 7]], Some("a#b.pcap".into()))
    );
    assert!(config.kernel && !config.netmap_zero_copy);
    assert!(
        !read("--interface eth0", "NO_HOST_RINGS=true", &[])
            .unwrap()
            .kernel
    );
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    let untidy = "\u{feff}# usnetd\r\n\r\nexport INTERFACES = \"eth0, eth1,\" # both\r\n\tallow_gid='100'\r\n\
        DEBUG_PORTS=eth0:tcp:22 , eth1:icmp:198.51.100.9\t# ssh\r\nSTATIC_PIPES=eth0:UDP:53:198.51.100.9\r\n\
        ADD_MACS=02-00-00-00-00-07\r\nNO_ZERO_COPY=TRUE\r\nNO_HOST_RINGS=\r\nPCAP_LOG=a#b.pcap\r\nRUST_LOG=warn";
    assert_eq!(read("", untidy, &[]), read("", FILE, &[]));
    let warnings = read("", "INTERFACES=eth0\nDEBUG_PORT=eth0:TCP:22", &[])
        .unwrap()
        .warnings;
    assert_eq!(
        warnings,
        ["old.conf:2: ignoring the unknown key DEBUG_PORT"]
    );
}

#[test]
fn a_flag_wins_over_a_variable_and_a_variable_over_the_file() {
    let (file, variables) = ("INTERFACES=file", [("INTERFACES", "variable")]);
    assert_eq!(read("", file, &variables).unwrap().interfaces, ["variable"]);
    let config = read("--interface flag", file, &variables).unwrap();
    assert_eq!(
        (config.interfaces, config.prototype_socket),
        (vec!["flag".into()], None)
    );
}

#[test]
fn rules_cover_both_ip_versions() {
    let config = read(
        "--interface eth0 --static-socket eth0:UDP:7-8,icmp,47@/run/a",
        "",
        &[],
    )
    .unwrap();
    assert_eq!(
        config.statics[0]
            .rules
            .iter()
            .map(claims)
            .collect::<Vec<_>>(),
        [
            "udp 0.0.0.0:7, udp 0.0.0.0:8, udp [::]:7, udp [::]:8",
            "icmp 0.0.0.0:*, icmpv6 [::]:*",
            "gre 0.0.0.0:*, gre [::]:*"
        ]
    );
}

#[test]
fn each_fault_is_named_with_its_place_and_never_widens_a_rule() {
    for (flags, line, expected) in [
        (
            "",
            "DEBUG_PORTS=eth0:TCP:22:198.51.100",
            "old.conf:2: DEBUG_PORTS: \"198.51.100\" is not a peer's",
        ),
        ("", "DEBUG_PORTS=eth0:TCP:22:", "\"\" is not a peer's"),
        ("", "DEBUG_PORTS=eth0:ICMP:0.0.0.0", "is not a peer's"),
        ("", "DEBUG_PORTS=eth0:TCP", "tcp needs a port"),
        ("", "DEBUG_PORTS=eth0:TCP:65536", "not a port"),
        (
            "",
            "DEBUG_PORTS=eth1:TCP:22",
            "eth1, which is not one of the interfaces",
        ),
        (
            "",
            "ADD_MACS=ff:ff:ff:ff:ff:ff",
            "not a unicast Ethernet address",
        ),
        ("", "NO_ZERO_COPY=perhaps", "neither true nor false"),
        ("", "PCAP_LOG=\"open", "old.conf:2: a quote is not closed"),
        ("", "eth1", "old.conf:2: expected KEY=value"),
        (
            "--backend xdp",
            "STATIC_PIPES=eth0:UDP:53",
            "need the netmap backend",
        ),
        ("--allow-kernel udp:9-7", "", "runs backwards"),
        ("--allow-kernel icmp:8", "", "icmp has no ports"),
        ("--static-socket eth0:udp:53", "", "expected a path"),
    ] {
        let fault = read(flags, &format!("INTERFACES=eth0\n{line}"), &[]).unwrap_err();
        assert!(fault.contains(expected), "{fault}");
    }
}
