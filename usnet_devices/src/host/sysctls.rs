//! Reads the settings under `/proc/sys/net`, in the calling thread's network namespace.

use std::fs;
use std::ops::RangeInclusive;
use std::str::FromStr;

use usnet_packet::host::DEFAULT_EPHEMERAL_PORTS;

fn read(name: &str) -> String {
    fs::read_to_string(format!("/proc/sys/net/{name}")).unwrap_or_default()
}

/// The `N` numbers of a setting such as `ipv4/tcp_rmem`. `None` if it cannot be read.
pub fn sysctl<T: FromStr, const N: usize>(name: &str) -> Option<[T; N]> {
    let numbers = Vec::from_iter(read(name).split_whitespace().flat_map(str::parse));
    numbers.try_into().ok()
}

/// The text of `tcp_congestion_control` and of `tcp_ecn`.
pub fn congestion_sysctls() -> [String; 2] {
    ["ipv4/tcp_congestion_control", "ipv4/tcp_ecn"].map(read)
}

/// `ip_local_port_range`, or its default if that cannot be read.
pub fn ephemeral_ports() -> RangeInclusive<u16> {
    match sysctl("ipv4/ip_local_port_range") {
        Some([first, last]) if first <= last => first..=last,
        _ => DEFAULT_EPHEMERAL_PORTS,
    }
}

/// `ip_local_reserved_ports`: the ephemeral ports that only an explicit `bind` may use.
pub fn reserved_ports() -> Vec<RangeInclusive<u16>> {
    let parse = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    let text = read("ipv4/ip_local_reserved_ports");
    text.trim().split(',').filter_map(parse).collect()
}
