//! Parses `USNET_SOCKETS`: devices separated by spaces or semicolons, each as
//! `KIND[:NAME][,OPTION...]`.

use std::net::IpAddr;

use usnet_control::ChannelKind;
use usnet_packet::parse_mac;
use usnet_stack::ip::{Addressing, Subnets};

use super::device::{Device, DeviceKind, InterfaceName, random_mac};

pub(super) fn parse(text: &str) -> Result<Vec<Device>, String> {
    let text = text.split(',').map(str::trim).collect::<Vec<_>>().join(",");
    let devices = text
        .split(|c: char| c == ';' || c.is_whitespace())
        .filter(|device| !device.is_empty());
    devices
        .map(|text| parse_device(text).map_err(|message| format!("{text}: {message}")))
        .collect()
}

fn parse_address(text: &str) -> Result<IpAddr, String> {
    text.parse()
        .map_err(|_| format!("{text:?} is not an IP address"))
}

fn parse_device(text: &str) -> Result<Device, String> {
    let mut parts = text.split(',').filter(|part| !part.is_empty());
    let head = parts.next().unwrap_or_default();
    let (keyword, name) = head
        .split_once(':')
        .map_or((head, None), |(keyword, name)| {
            (keyword, Some(name.to_owned()))
        });
    let interface = name.clone().map(|name| {
        if name == "default" {
            InterfaceName::Default
        } else {
            InterfaceName::Named(name)
        }
    });
    let kind = match (&*keyword.to_lowercase(), name) {
        (_, Some(name)) if name.is_empty() => {
            return Err("a name is missing after the colon".into());
        }
        ("usnetd", _) => DeviceKind::Usnetd {
            interface,
            channels: vec![ChannelKind::Pipe, ChannelKind::Ring],
        },
        ("netmap", _) => DeviceKind::Netmap {
            port: interface.unwrap_or(InterfaceName::Default),
            parent: None,
        },
        ("macvtap", _) => DeviceKind::NewMacvtap {
            parent: interface.unwrap_or(InterfaceName::Default),
        },
        ("tap", None) => DeviceKind::NewTap(Vec::new()),
        ("tap", Some(name)) => DeviceKind::Tap(name),
        ("host", _) => return Err("host stands alone, and takes no name or option".into()),
        _ => {
            return Err(
                "the kinds of device are usnetd, netmap, macvtap and tap; or say host".into(),
            );
        }
    };
    with_options(kind, parts)
}

/// Parses the options of `StackBuilder::queues`.
pub(super) fn parse_queue_options(options: &str) -> Result<Device, String> {
    let options = options.split(',').map(str::trim);
    with_options(
        DeviceKind::Queues,
        options.filter(|option| !option.is_empty()),
    )
}

fn with_options<'a>(
    mut kind: DeviceKind,
    options: impl Iterator<Item = &'a str>,
) -> Result<Device, String> {
    let (mut mac, mut subnets, mut method) = (None, Subnets::default(), None);
    for option in options {
        let (key, value) = option.split_once('=').unwrap_or((option, ""));
        match (&*key.to_lowercase(), &*value.to_lowercase(), &mut kind) {
            ("mac", "copy", _) => mac = None,
            ("mac", "random", _) => mac = Some(random_mac()),
            ("mac", text, _) => mac = Some(parse_mac(text)?),
            ("address", "copy", _) => method = Some(Addressing::Copied),
            ("address", "dhcp", _) => method = Some(Addressing::Dhcp),
            ("address", text, _) => {
                let split = text
                    .split_once('/')
                    .and_then(|(own, len)| Some((own, len.parse().ok()?)));
                let (own, len) = split
                    .ok_or_else(|| format!("{text:?} is not copy, dhcp or like 198.51.100.7/24"))?;
                subnets.addresses.push((parse_address(own)?, len));
            }
            ("gateway", text, _) => subnets.gateways.push(parse_address(text)?),
            ("channel", channel, DeviceKind::Usnetd { channels, .. }) => {
                let kinds = [ChannelKind::Ring, ChannelKind::Pipe, ChannelKind::Socket];
                *channels = vec![
                    kinds
                        .into_iter()
                        .find(|known| known.to_string() == channel)
                        .ok_or("the channels are ring, pipe and socket")?,
                ];
            }
            ("parent", _, DeviceKind::Netmap { parent, .. }) => *parent = Some(value.into()),
            (
                "existing",
                "",
                DeviceKind::NewMacvtap {
                    parent: InterfaceName::Named(name),
                },
            ) => kind = DeviceKind::Macvtap(name.clone()),
            ("kernel", text, DeviceKind::NewTap(kernel)) => kernel.push(parse_address(text)?),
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
        kind,
        mac,
        addressing,
    })
}
