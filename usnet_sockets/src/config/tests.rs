//! Both forms of `USNET_SOCKETS`, and the tuning variables.

use proptest::prelude::*;

use super::*;

fn read(variables: &[(&str, &str)]) -> Result<Config, String> {
    Config::read(|name| {
        variables
            .iter()
            .find(|(known, _)| *known == name)
            .map(|(_, value)| (*value).into())
    })
}

fn devices(text: &str) -> Result<Vec<Device>, String> {
    read(&[(VARIABLE, text)]).map(|config| config.devices)
}

#[test]
fn the_default_is_all_of_usnetds_interfaces_preferring_a_pipe() {
    let kind = DeviceKind::Usnetd {
        interface: None,
        channels: vec![ChannelKind::Pipe, ChannelKind::Ring],
    };
    assert_eq!(
        read(&[]).unwrap().devices,
        [Device {
            kind,
            mac: None,
            addressing: Addressing::Copied
        }]
    );
    assert_eq!(read(&[(VARIABLE, " "), ("SOCKET_BUFFER", "")]), read(&[]));
}

#[test]
fn each_legacy_json_device_equals_its_short_form() {
    const COPY: &str = r#""mac":"Passthru","ipv4":"Passthru""#;
    const OWN: &str = r#""mac":{"Static":"02:00:00:00:00:07"},"ipv4":{"Static":{"ipv4":"198.51.100.7","sub":24,"gateway":"198.51.100.1"}}"#;
    const SHORT: &str = "mac=02:00:00:00:00:07,address=198.51.100.7/24,gateway=198.51.100.1";
    for (json, short) in [
        (
            r#"{"UsnetConfig":{"Interface":{"interface":"DiscoverFromRoute","ipc":"NetmapPipe",COPY}}}"#,
            "usnetd:default",
        ),
        (
            r#"{"UsnetConfig":{"Interface":{"interface":{"Interface":"a"},"ipc":"UnixDomainSocket",OWN}}}"#,
            "usnetd:a,channel=socket,OWN",
        ),
        (
            r#"{"NetmapConfig":{"Interface":{"interface":"DiscoverFromRoute",COPY}}}"#,
            "netmap",
        ),
        (
            r#"{"NetmapConfig":{"Interface":{"interface":{"Interface":{"netmap_name":"vale0:b","parent":"a"}},OWN}}}"#,
            "netmap:vale0:b,parent=a,OWN",
        ),
        (
            r#"{"MacVtapConfig":{"Create":{"parent":{"Interface":"a"},COPY}}}"#,
            "MACVTAP:a, mac=copy, address=copy",
        ),
        (
            r#"{"MacVtapConfig":{"Interface":{"interface":"a","ipv4":"Dhcp"}}}"#,
            "macvtap:a,existing,address=dhcp",
        ),
        (
            r#"{"TapConfig":{"Create":{OWN,"host_ip":"198.51.100.1"}}}"#,
            "tap,OWN,kernel=198.51.100.1",
        ),
        (
            r#"[{"TapConfig":{"Interface":{"interface":"a",OWN}}},{"TapConfig":{"Interface":{"interface":"b",OWN}}}]"#,
            "tap:a,OWN; tap:b,OWN",
        ),
    ] {
        let json = devices(&json.replace("COPY", COPY).replace("OWN", OWN)).unwrap();
        assert_eq!(json, devices(&short.replace("OWN", SHORT)).unwrap());
    }
}

#[test]
fn a_random_mac_is_local_unicast_and_new_each_time() {
    let macs = [(); 2].map(|()| {
        devices("tap:a,mac=random,address=dhcp").unwrap()[0]
            .mac
            .unwrap()
    });
    assert!(macs[0] != macs[1] && macs.iter().all(|mac| mac[0] & 3 == 2));
}

#[test]
fn the_tuning_variables_are_read() {
    let set = [
        ("SOCKET_BUFFER", "8000"),
        ("USNET_SOCKETS_MEMORY", "2000000"),
        ("USNET_SOCKETS_LINGER", "0"),
        ("SOCKET_BACKLOG", "10"),
        ("REDUCE_MTU_BY", "50"),
        ("BG_THREAD_PIN_CPU_ID", "1"),
        ("USNET_SOCKETS_WAIT", "false"),
    ];
    let config = read(&set).unwrap();
    assert_eq!(
        config.limits,
        Limits {
            max_window: 8000,
            memory: 2_000_000,
            backlog: 10,
            mtu_reduction: 50,
            ..Limits::default()
        }
    );
    assert_eq!(config.linger, Duration::ZERO);
    assert_eq!((config.first_cpu, config.busy_poll), (Some(1), true));
    assert_eq!(
        read(&[("BG_THREAD_PIN_CPU_ID", "-1")]).unwrap().first_cpu,
        None
    );
}

#[test]
fn several_shards_need_threads_and_rings_on_the_hosts_addresses() {
    let check = |other| {
        read(&[("USNET_SOCKETS_SHARDS", "3"), other])
            .unwrap()
            .check_shards()
    };
    check(("USNET_SOCKETS_THREAD", "true")).unwrap();
    for (other, expected) in [
        (("USNET_SOCKETS_THREAD", "false"), "background threads"),
        ((VARIABLE, "usnetd,channel=socket"), "rings"),
        ((VARIABLE, "usnetd:a,address=198.51.100.7/24"), "addresses"),
        ((VARIABLE, "macvtap:a"), "rings"),
    ] {
        let error = check(other).unwrap_err().to_string();
        assert!(
            error.starts_with("USNET_SOCKETS_SHARDS") && error.contains(expected),
            "{error}"
        );
    }
}

#[test]
fn each_error_names_its_variable() {
    for (name, value, expected) in [
        (VARIABLE, "dpdk:a", "the kinds of device are"),
        (VARIABLE, "usnetd,channel=wire", "the channels are"),
        (VARIABLE, "netmap:a,channel=ring", "not an option"),
        (VARIABLE, "tap", "give an address"),
        (VARIABLE, "tap,address=198.51.100.7", "like 198.51.100.7/24"),
        (VARIABLE, "tap,address=198.51.100.7/33", "no host can have"),
        (VARIABLE, "tap,address=224.0.0.1/4", "no host can have"),
        (
            VARIABLE,
            "tap,address=198.51.100.7/24,gateway=2001:db8::1",
            "cannot be a neighbour",
        ),
        (
            VARIABLE,
            "tap,address=dhcp,mac=01:00:00:00:00:01",
            "not a unicast",
        ),
        (VARIABLE, "usnetd:a,address=dhcp", "add mac=random"),
        (VARIABLE, "macvtap:a,mac=random", "two Ethernet addresses"),
        (VARIABLE, ";", "from 1 to 16"),
        (
            VARIABLE,
            r#"{"RawConfig":{"Interface":{}}}"#,
            "nothing shields",
        ),
        (
            VARIABLE,
            r#"{"TapConfig":{"Create":{}}}"#,
            "missing field `mac`",
        ),
        ("SOCKET_BUFFER", "1M", "not a number from 1024"),
        ("SOCKET_BACKLOG", "0", "not a number from 1"),
        ("USNET_SOCKETS_WAIT", "never", "neither true nor false"),
    ] {
        let message = read(&[(name, value)]).unwrap_err();
        assert!(
            message.starts_with(&format!("{name}: ")) && message.contains(expected),
            "{message}"
        );
    }
}

proptest! {
    #[test]
    fn no_value_panics(text in "(usnetd|netmap|macvtap|tap|[:,;=/ é{]|mac|address|gateway|existing|::1|[0-9.]{1,9}){0,12}") {
        prop_assert!(devices(&text).err().is_none_or(|message| message.starts_with(VARIABLE)));
    }
}

#[test]
fn host_cannot_be_combined_and_the_thread_can_be_disabled() {
    assert_eq!(devices(" Host "), Ok(Vec::new()));
    assert!(
        devices("host usnetd")
            .unwrap_err()
            .contains("host stands alone")
    );
    let thread = |value| read(&[("USNET_SOCKETS_THREAD", value)]).map(|config| config.thread);
    assert_eq!([thread("FALSE"), thread("true")], [Ok(false), Ok(true)]);
    assert!(
        thread("1")
            .unwrap_err()
            .starts_with("USNET_SOCKETS_THREAD: ")
    );
}
