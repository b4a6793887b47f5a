//! Tests of how flags, variables and files are merged and validated.

use std::path::Path;
use std::time::{Duration, Instant};

use super::location::Location;
use super::{CaptureFormat, Config, ConfigFile, Flags, OnCrash};
use crate::permits::Rule;

fn read_as(
    name: &str,
    flags: &str,
    file: &[u8],
    variables: &[(&str, &str)],
) -> Result<Config, String> {
    let environment = |key: &str| {
        let found = variables.iter().find(|(name, _)| *name == key);
        found.map(|(_, value)| (*value).into())
    };
    let arguments = ["usnetd", name].into_iter().chain(flags.split_whitespace());
    let file = ConfigFile::decode(Path::new(name), file).unwrap();
    let merged = Config::merge(arguments.map(Into::into), environment, Some(file));
    let config = Config {
        file: None,
        ..merged.map_err(|error| error.to_string())?
    };
    config.validate().map_err(|error| error.to_string())?;
    Ok(config)
}

/// The configuration without the record of where each setting was given, for comparisons.
fn values(config: Result<Config, String>) -> Config {
    Config {
        locations: Default::default(),
        ..config.unwrap()
    }
}

/// The error for a file that is invalid at any stage.
fn error_for(name: &str, text: &str) -> String {
    let config = read_as(name, "", text.as_bytes(), &[]);
    let resolved = config.and_then(|config| config.resolve().map_err(|error| error.to_string()));
    resolved.unwrap_err()
}

fn read(flags: &str, file: &str, variables: &[(&str, &str)]) -> Result<Config, String> {
    read_as("old.conf", flags, file.as_bytes(), variables)
}

fn toml(flags: &str, file: &str) -> Result<Config, String> {
    read_as("a.toml", flags, file.as_bytes(), &[])
}

fn claims(rule: &Rule) -> String {
    rule.ranges()
        .map(|claim| claim.to_string())
        .collect::<Vec<_>>()
        .join(", ")
}

const FILE: &str = "INTERFACES=eth0,eth1\nALLOW_GID=100\nDEBUG_PORTS=eth0:TCP:22,eth1:ICMP:198.51.100.9\n\
    STATIC_PIPES=eth0:UDP:53:198.51.100.9\nADD_MACS=02:00:00:00:00:07\nNO_ZERO_COPY=true\nPCAP_LOG=a#b.pcap\nRUST_LOG=warn\n";

#[test]
fn each_of_the_prototypes_keys_has_its_effect() {
    let config = read("", FILE, &[]).unwrap();
    assert_eq!(config.forwarder.interfaces, ["eth0", "eth1"]);
    assert_eq!(
        config.forwarder.prototype_socket,
        Some("/run/usnetd.socket".into())
    );
    assert_eq!(
        (config.allow_group.as_deref(), config.log.as_str()),
        (Some("100"), "warn")
    );
    let opened: Vec<_> = config
        .allow_kernel
        .iter()
        .map(|allowed| (allowed.interface.as_deref().unwrap(), claims(&allowed.rule)))
        .collect();
    assert_eq!(
        opened,
        [
            ("eth0", "tcp 0.0.0.0:22, tcp [::]:22".into()),
            ("eth1", "icmp 0.0.0.0:* from 198.51.100.9:*".into())
        ]
    );
    assert_eq!(
        claims(&config.forwarder.static_endpoints[0].rules[0]),
        "udp 0.0.0.0:53 from 198.51.100.9:*"
    );
    assert_eq!(config.forwarder.macs, [[2, 0, 0, 0, 0, 7]]);
    let (path, options) = config.pcap.unwrap();
    assert_eq!(
        (path, options.format),
        ("a#b.pcap".into(), Some(CaptureFormat::Pcap))
    );
    assert!(config.forwarder.kernel && !config.forwarder.netmap_zero_copy);
    assert!(
        !read("--interface eth0", "NO_HOST_RINGS=true", &[])
            .unwrap()
            .forwarder
            .kernel
    );
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    let untidy = "\u{feff}# usnetd\r\n\r\nexport INTERFACES = \"eth0, eth1,\" # both\r\n\tallow_gid='100'\r\n\
        DEBUG_PORTS=eth0:tcp:22 , eth1:icmp:198.51.100.9\t# ssh\r\nSTATIC_PIPES=eth0:UDP:53:198.51.100.9\r\n\
        ADD_MACS=02-00-00-00-00-07\r\nNO_ZERO_COPY=TRUE\r\nNO_HOST_RINGS=\r\nPCAP_LOG=a#b.pcap\r\nRUST_LOG=warn";
    assert_eq!(values(read("", untidy, &[])), values(read("", FILE, &[])));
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
    assert_eq!(
        read("", file, &variables).unwrap().forwarder.interfaces,
        ["variable"]
    );
    let config = read("--interface flag", file, &variables).unwrap();
    assert_eq!(
        (
            config.forwarder.interfaces,
            config.forwarder.prototype_socket
        ),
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
        config.forwarder.static_endpoints[0]
            .rules
            .iter()
            .map(claims)
            .collect::<Vec<_>>(),
        [
            "udp 0.0.0.0:7-8, udp [::]:7-8",
            "icmp 0.0.0.0:*, icmpv6 [::]:*",
            "gre 0.0.0.0:*, gre [::]:*"
        ]
    );
}

#[test]
fn a_bad_value_is_reported_with_its_location_and_never_widens_a_rule() {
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
        (
            "--allow-kernel udp:53",
            "DEBUG_PORTS=eth0:TCP",
            "tcp needs a port",
        ),
        ("", "eth1", "old.conf:2: expected KEY=value"),
        (
            "--backend xdp",
            "STATIC_PIPES=eth0:UDP:53",
            "need the netmap backend",
        ),
        ("--allow-kernel udp:9-7", "", "runs backwards"),
        ("--allow-kernel icmp:8", "", "icmp has no ports"),
        ("--allow-kernel 443", "", "write tcp:443 or udp:443"),
        ("--allow-kernel 8000-8100", "", "write tcp:8000"),
        ("--allow-kernel proto:tcp", "", "tcp needs a port"),
        ("--allow-pipe root --isolate", "", "nobody gets a pipe"),
        ("--static-socket eth0:udp:53", "", "expected a path"),
    ] {
        let error = read(flags, &format!("INTERFACES=eth0\n{line}"), &[]).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_bare_port_number_is_detected_but_a_real_protocol_number_is_not() {
    let flags = "--interface eth0 --allow-kernel 47,112,4,41,88,proto:22,80@198.51.100.9";
    let config = toml(flags, "static_socket = 'eth0:53@/run/a'").unwrap();
    let bare_ports = (config.bare_ports())
        .map(|(location, advice)| (matches!(location, Location::Flag(_)), advice));
    let bare_ports = Vec::from_iter(bare_ports);
    assert!(matches!(&bare_ports[..], [(true, flag), (false, key)]
        if flag.contains("write tcp:80") && key.contains("write tcp:53")));
    assert_eq!(
        claims(&config.allow_kernel[5].rule),
        "22 0.0.0.0:*, 22 [::]:*"
    );
}

#[test]
fn only_root_and_the_users_who_are_named_may_have_pipes() {
    let users = |flags| {
        toml(flags, "interface = 'eth0'")
            .unwrap()
            .resolve()
            .unwrap()
    };
    assert_eq!(
        ["", "--allow-pipe 65534", "--isolate"].map(|flags| users(flags).pipe_users),
        [vec![0], vec![65_534, 0], vec![]]
    );
}

const CLEAN: &str = r#"interfaces = ["eth0"]
allow_kernel = ["tcp:22", "udp:53@198.51.100.0/24"]
allow_group = "100"
on_crash = "closed"
silent = true
prototype_socket = true
pcap = "a b.pcapng"
pcap_ports = [80]
"#;

#[test]
fn a_key_has_the_same_effect_as_its_flag() {
    let flags = "--interface eth0 --allow-kernel tcp:22,udp:53@198.51.100.0/24 --allow-group 100 \
        --on-crash closed --silent --pcap-port 80 --prototype-socket";
    let config = values(toml("", CLEAN));
    assert_eq!(values(toml(flags, "pcap = 'a b.pcapng'")), config);
    assert!(config.silent && config.on_crash == OnCrash::Closed && config.permits().len() == 2);
}

#[test]
fn toml_as_people_save_it_reads_like_a_clean_one() {
    let untidy = "\u{feff}# usnetd\r\n\tinterface = ' eth0 '  \r\n\r\n\
        allow-kernel = \"TCP:22, Udp : 53 @ 198.51.100.0/24,\"\r\nallow_group = 100\r\n\
        On_Crash = ['CLOSED']\r\nsilent = true\r\nisolate = false\r\nprototype_socket = true\r\n\
        pcap = 'a b.pcapng'\r\npcap_port = 0x50";
    assert_eq!(values(toml("", untidy)), values(toml("", CLEAN)));
    assert_eq!(values(read("", untidy, &[])), values(toml("", CLEAN)));
}

#[test]
fn an_overridden_key_gets_a_warning_that_names_the_winner() {
    let (flags, variables) = ("--on-crash open", [("ALLOW_GID", "7")]);
    let config = read_as("a.toml", flags, CLEAN.as_bytes(), &variables).unwrap();
    assert_eq!(
        (config.on_crash, config.allow_group),
        (OnCrash::Open, Some("7".into()))
    );
    assert_eq!(
        config.warnings,
        [
            "a.toml:3: allow_group: ignored, since ALLOW_GID is given",
            "a.toml:4: on_crash: ignored, since --on-crash is given"
        ]
    );
}

#[test]
fn each_error_in_toml_names_the_file_the_line_and_the_key() {
    for (lines, expected) in [
        (
            "alow_kernel = 'tcp:22'",
            "2: alow_kernel: unknown key; did you mean allow_kernel?",
        ),
        ("[silent]", "2: silent: expected true or false"),
        ("release = true", "2: release: unknown key"),
        ("[usnetd]\nsilent = true", "2: usnetd: unknown key"),
        (
            "allow_kernel = [\n'tcp:22',\n'tcp']",
            "4: allow_kernel: tcp needs a port",
        ),
        (
            "allow_kernel = [22]",
            "2: allow_kernel: 22 would be an IP protocol",
        ),
        ("allow_kernel = tcp:22", "2: allow_kernel: "),
        (
            "backend = 'dpdk'",
            "2: backend: \"dpdk\" is none of auto, netmap",
        ),
        (
            "backend = ['xdp', 'packet']",
            "2: backend: expected one value",
        ),
        ("silent = 'no'", "2: silent: expected true or false"),
        ("user = true", "2: user: expected text"),
        ("user = ''", "2: user: it is empty"),
        ("log = 'verbose'", "2: log: \"verbose\" is none of"),
        (
            "pcap_max_size = '1T'",
            "2: pcap_max_size: \"1T\" is not a size",
        ),
        (
            "interface = 'eth1'",
            "2: interface: it is set already, at a.toml:1",
        ),
        ("interfaces = 'eth1'", "2: interfaces: duplicate key"),
        (
            "xdp_zero_copy = true",
            "2: xdp_zero_copy: it needs the backend xdp",
        ),
        (
            "allow_kernel = 'udp:7'\nstatic_socket = 'eth0:udp:7@/a'",
            "3: static_socket: udp 0.0.0.0:7 is assigned twice",
        ),
        (
            "static_sockets = ['eth0:gre@/a', 'eth0:esp@/a']",
            "2: static_sockets: two sockets",
        ),
        ("user = 'no-such'", "2: user: no-such: no such user"),
    ] {
        let error = error_for("a.toml", &format!("interfaces = 'eth0'\n{lines}"));
        assert!(error.starts_with(&format!("a.toml:{expected}")), "{error}");
    }
}

#[test]
fn a_huge_list_is_refused_at_once() {
    let names = Vec::from_iter((0..90_000).map(|n| format!("'e{n}'"))).join(",");
    let sockets = Vec::from_iter((0..45_000).map(|n| format!("'e0:gre@/{n}'"))).join(",");
    let rules = "tcp:1,".repeat(170_000);
    for (line, expected) in [
        (format!("interfaces = [{names}]"), "at most 16 interfaces"),
        (
            format!("interface = 'e0'\nstatic_sockets = [{sockets}]"),
            "at most 64 static endpoints",
        ),
        (
            format!("interface = 'e0'\nallow_kernel = '{rules}'"),
            "at most 32768 rules",
        ),
        (format!("allow_kernel = '{rules}tcp'"), "tcp needs a port"),
    ] {
        let start = Instant::now();
        let error = error_for("a.toml", &line);
        assert!(error.contains(expected), "{error}");
        // Generous for an unoptimised build on a busy machine; a quadratic check takes far longer.
        assert!(start.elapsed() < Duration::from_secs(5), "{expected}");
    }
}

#[test]
fn a_huge_bad_value_is_quoted_in_part_and_escaped() {
    // With an escape sequence and a line break at both ends, as TOML writes them.
    let huge = format!("\\u001b[2J\\n{}\\u001b[2J\\nz", "\u{e9}".repeat(400_000));
    for (line, expected) in [
        ("backend = \"HUGE\"", "is none of auto, netmap"),
        ("allow_kernel = [\"tcp:HUGE\"]", "is not a port"),
        ("pcap_host = \"HUGE\"", "is not an address"),
        ("user = \"HUGE\"", "a.toml:2: user: "),
        ("\"HUGE\" = 1", "unknown key"),
    ] {
        let text = format!("interface = 'eth0'\n{}", line.replace("HUGE", &huge));
        let error = error_for("a.toml", &text);
        assert!(error.len() < 500, "{line}: {} bytes", error.len());
        assert!(
            error.starts_with("a.toml:2: ") && error.contains(expected),
            "{error}"
        );
        assert!(
            error.contains("\\u{1b}[2J\\n") && error.contains("[...]"),
            "{error}"
        );
        assert!(!error.contains(char::is_control), "{error}");
    }
    let error = error_for("old.conf", &format!("ADD_MACS=\x1b{}", "x".repeat(900_000)));
    assert!(error.len() < 500 && error.starts_with("old.conf:1: ADD_MACS: \"\\u{1b}x"));
}

#[test]
fn a_huge_bad_argument_is_quoted_in_part_and_escaped() {
    let huge = format!("\x1b[2J\n{}", "\u{e9}\n".repeat(40_000));
    let error_for = |argument: &str| {
        let error = <Flags as clap::Parser>::try_parse_from(["usnetd", argument]).unwrap_err();
        super::shorten_error(error)
    };
    for (start, expected) in [
        ("--backend=", "--backend"),
        ("--allow-kernel=tcp:", "is not a port"),
        ("--silent=", "--silent"),
        ("--unknown", "unexpected argument"),
    ] {
        let error = error_for(&format!("{start}{huge}"));
        let text = error.to_string();
        assert!(text.len() < 1000, "{start}: {} bytes", text.len());
        assert!(text.contains(expected) && text.contains("[...]"), "{text}");
        assert!(!text.trim_end().contains(char::is_control), "{text}");
        assert_eq!(error.exit_code(), 2);
    }
    assert!(
        error_for("--backend=dpdk")
            .to_string()
            .contains("possible values")
    );
    assert_eq!(error_for("--help").exit_code(), 0);
}

#[test]
fn the_examples_load_as_they_are_and_with_every_key_that_they_suggest() {
    let examples = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../config")).unwrap();
    let texts = examples.map(|entry| std::fs::read_to_string(entry.unwrap().path()).unwrap());
    let mut all = String::new();
    for text in texts {
        toml("--interface eth0,eth1", &text).unwrap();
        let bare = |line: &str| match line.strip_prefix('#') {
            Some(rest) if rest.starts_with(char::is_alphabetic) => format!("\n{rest}"),
            _ => format!("\n{line}"),
        };
        let text = String::from_iter(text.lines().map(bare));
        toml("", &text).unwrap();
        all += &text;
    }
    let options = <Flags as clap::CommandFactory>::command();
    let names = options.get_arguments().filter_map(clap::Arg::get_long);
    let left_out = names.filter(|name| !all.contains(&format!("\n{}", name.replace('-', "_"))));
    assert_eq!(
        Vec::from_iter(left_out),
        ["check", "release", "shield", "role"]
    );
}

#[test]
fn the_packaged_file_names_no_interface() {
    let error = toml("", include_str!("../../../config/usnetd.toml")).unwrap_err();
    assert!(error.contains("no interface is given"), "{error}");
}
