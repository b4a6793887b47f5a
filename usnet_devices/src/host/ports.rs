//! The ports from which the host's connections may start.

use std::fs;
use std::ops::RangeInclusive;

use usnet_packet::host::DEFAULT_EPHEMERAL_PORTS;

/// `ip_local_port_range`, or its default if that cannot be read.
pub fn ephemeral_ports() -> RangeInclusive<u16> {
    let read = || {
        let text = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").ok()?;
        let mut ends = text.split_whitespace().map(str::parse);
        Some(ends.next()?.ok()?..=ends.next()?.ok()?)
    };
    read()
        .filter(|ports| !ports.is_empty())
        .unwrap_or(DEFAULT_EPHEMERAL_PORTS)
}

/// `ip_local_reserved_ports`: the ephemeral ports that only an explicit `bind` may use.
pub fn reserved_ports() -> Vec<RangeInclusive<u16>> {
    let text = fs::read_to_string("/proc/sys/net/ipv4/ip_local_reserved_ports").unwrap_or_default();
    let parse = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    text.trim().split(',').filter_map(parse).collect()
}
