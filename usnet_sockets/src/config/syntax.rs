//! Parses `USNET_SOCKETS`: `KIND[:NAME][,OPTION...]`, repeated with spaces or semicolons.

use std::net::IpAddr;

use usnet_control::ChannelKind;
use usnet_packet::parse_mac;
use usnet_stack::ip::{Addressing, Subnets};

use super::device::{Device, DeviceKind, InterfaceName, random_mac};

pub(super) fn parse(text: &str) -> Result<Vec<Device>, String> {
    let text = text.split(',').map(str::trim).collect::<Vec<_>>().join(",");
    text.split(|c: char| c == ';' || c.is_whitespace())
        .filter(|device| !device.is_empty())
        .map(|text| parse_device(text).map_err(|message| format!("{text}: {message}")))
        .collect()
}

fn parse_address(text: &str) -> Result<IpAddr, String> {
    text.parse()
        .map_err(|_| format!("{text:?} is not an IP address"))
}

fn parse_device(text: &str) -> Result<Device, String> {
    let text = text.trim_start_matches(',');
    let (head, options) = text.split_once(',').unwrap_or((text, ""));
    let (keyword, name) = head.split_once(':').unzip();
    let interface = name.map(|name| match name {
        "default" => InterfaceName::Default,
        _ => InterfaceName::Named(name.into()),
    });
    let kind = match (&*keyword.unwrap_or(head).to_lowercase(), name) {
        (_, Some("")) => Err("a name is missing after the colon"),
        ("usnetd", _) => Ok(DeviceKind::Usnetd {
            interface,
            channels: vec![ChannelKind::Pipe, ChannelKind::Ring],
        }),
        ("netmap", _) => Ok(DeviceKind::Netmap(interface.unwrap_or_default(), None)),
        ("macvtap", _) => Ok(DeviceKind::NewMacvtap(interface.unwrap_or_default())),
        ("tap", None) => Ok(DeviceKind::NewTap(Vec::new())),
        ("tap", Some(name)) => Ok(DeviceKind::Tap(name.into())),
        ("virtio", Some(address)) => Ok(DeviceKind::Virtio(address.into())),
        ("virtio", None) => Err("it needs a PCI address, as in virtio:0000:01:00.0"),
        ("host", _) => Err("host stands alone, and takes no name or option"),
        _ => Err("the kinds of device are usnetd, netmap, macvtap, tap and virtio; or say host"),
    };
    with_options(kind?, options)
}

/// A device of this `kind`, with comma-separated `options`.
pub(super) fn with_options(mut kind: DeviceKind, options: &str) -> Result<Device, String> {
    let (mut mac, mut subnets, mut method) = (None, Subnets::default(), None);
    let options = options.split(',').map(str::trim);
    for option in options.filter(|option| !option.is_empty()) {
        let (key, value) = option.split_once('=').unwrap_or((option, ""));
        match (&*key.to_lowercase(), &*value.to_lowercase(), &mut kind) {
            ("mac", "copy", _) => mac = None,
            ("mac", "random", _) => mac = Some(random_mac()),
            ("mac", text, _) => mac = Some(parse_mac(text)?),
            ("address", "copy", _) => method = Some(Addressing::Copied),
            ("address", "dhcp", _) => method = Some(Addressing::Dhcp),
            ("address", text, _) => {
                let (own, len) = (text.split_once('/'))
                    .and_then(|(own, len)| Some((own, len.parse().ok()?)))
                    .ok_or_else(|| format!("{text:?} is not copy, dhcp or like 198.51.100.7/24"))?;
                subnets.addresses.push((parse_address(own)?, len));
            }
            ("gateway", text, _) => subnets.gateways.push(parse_address(text)?),
            ("channel", channel, DeviceKind::Usnetd { channels, .. }) => {
                let kinds = [ChannelKind::Ring, ChannelKind::Pipe, ChannelKind::Socket];
                let named = kinds.into_iter().find(|it| it.to_string() == channel);
                *channels = vec![named.ok_or("the channels are ring, pipe and socket")?];
            }
            ("parent", _, DeviceKind::Netmap(_, parent)) => *parent = Some(value.into()),
            ("existing", "", DeviceKind::NewMacvtap(InterfaceName::Named(name))) => {
                kind = DeviceKind::Macvtap(name.clone())
            }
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
