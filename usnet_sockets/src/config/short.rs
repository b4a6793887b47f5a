//! The form of `USNET_SOCKETS` that a person types: `KIND[:NAME][,OPTION...]`, several of them
//! apart by spaces or semicolons.

use std::net::IpAddr;

use usnet_control::ChannelKind;
use usnet_packet::parse_mac;

use super::{Device, Name, Way, random_mac};
use crate::stack::{Addressing, Subnets};

pub(super) fn parse(text: &str) -> Result<Vec<Device>, String> {
    let text = text.split(',').map(str::trim).collect::<Vec<_>>().join(",");
    let devices = text
        .split(|c: char| c == ';' || c.is_whitespace())
        .filter(|device| !device.is_empty());
    devices
        .map(|text| device(text).map_err(|fault| format!("{text}: {fault}")))
        .collect()
}

fn address(text: &str) -> Result<IpAddr, String> {
    text.parse()
        .map_err(|_| format!("{text:?} is not an IP address"))
}

fn device(text: &str) -> Result<Device, String> {
    let mut parts = text.split(',').filter(|part| !part.is_empty());
    let head = parts.next().unwrap_or_default();
    let (kind, name) = head
        .split_once(':')
        .map_or((head, None), |(kind, name)| (kind, Some(name.to_owned())));
    let chosen = name.clone().map(|name| {
        if name == "default" {
            Name::Default
        } else {
            Name::Given(name)
        }
    });
    let way = match (&*kind.to_lowercase(), name) {
        (_, Some(name)) if name.is_empty() => {
            return Err("a name is missing after the colon".into());
        }
        ("usnetd", _) => Way::Usnetd {
            interface: chosen,
            channels: vec![ChannelKind::Pipe, ChannelKind::Ring],
        },
        ("netmap", _) => Way::Netmap {
            port: chosen.unwrap_or(Name::Default),
            parent: None,
        },
        ("macvtap", _) => Way::NewMacvtap {
            parent: chosen.unwrap_or(Name::Default),
        },
        ("tap", None) => Way::NewTap(Vec::new()),
        ("tap", Some(name)) => Way::Tap(name),
        ("host", _) => return Err("host stands alone, and takes no name or option".into()),
        _ => {
            return Err(
                "the kinds of device are usnetd, netmap, macvtap and tap; or say host".into(),
            );
        }
    };
    with_options(way, parts)
}

/// A device on the program's own queues.
pub(super) fn given(options: &str) -> Result<Device, String> {
    let options = options.split(',').map(str::trim);
    with_options(Way::Given, options.filter(|option| !option.is_empty()))
}

fn with_options<'a>(
    mut way: Way,
    options: impl Iterator<Item = &'a str>,
) -> Result<Device, String> {
    let (mut mac, mut subnets, mut method) = (None, Subnets::default(), None);
    for option in options {
        let (key, value) = option.split_once('=').unwrap_or((option, ""));
        match (&*key.to_lowercase(), &*value.to_lowercase(), &mut way) {
            ("mac", "copy", _) => mac = None,
            ("mac", "random", _) => mac = Some(random_mac()),
            ("mac", given, _) => mac = Some(parse_mac(given)?),
            ("address", "copy", _) => method = Some(Addressing::Copied),
            ("address", "dhcp", _) => method = Some(Addressing::Dhcp),
            ("address", given, _) => {
                let split = given
                    .split_once('/')
                    .and_then(|(own, len)| Some((own, len.parse().ok()?)));
                let (own, len) = split.ok_or_else(|| {
                    format!("{given:?} is not copy, dhcp or like 198.51.100.7/24")
                })?;
                subnets.addresses.push((address(own)?, len));
            }
            ("gateway", given, _) => subnets.gateways.push(address(given)?),
            ("channel", kind, Way::Usnetd { channels, .. }) => {
                let kinds = [ChannelKind::Ring, ChannelKind::Pipe, ChannelKind::Socket];
                *channels = vec![
                    kinds
                        .into_iter()
                        .find(|known| known.to_string() == kind)
                        .ok_or("the channels are ring, pipe and socket")?,
                ];
            }
            ("parent", _, Way::Netmap { parent, .. }) => *parent = Some(value.into()),
            (
                "existing",
                "",
                Way::NewMacvtap {
                    parent: Name::Given(name),
                },
            ) => way = Way::Macvtap(name.clone()),
            ("kernel", given, Way::NewTap(kernel)) => kernel.push(address(given)?),
            _ => return Err(format!("{option:?} is not an option for this device")),
        }
    }
    let addressing = match method {
        Some(_) if subnets != Subnets::default() => {
            return Err("copy and dhcp take no other address, and no gateway".into());
        }
        Some(method) => method,
        None if !subnets.addresses.is_empty() => Addressing::Static(subnets),
        None if subnets.gateways.is_empty() => Addressing::Copied,
        None => return Err("a gateway needs an address".into()),
    };
    Ok(Device {
        way,
        mac,
        addressing,
    })
}
