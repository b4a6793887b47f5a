//! Parses the JSON form of `USNET_SOCKETS` that the 2019 prototype used: one device, or an array of
//! them. The variant and field names are part of that format.

use std::net::Ipv4Addr;

use serde::Deserialize;
use usnet_control::ChannelKind;
use usnet_packet::parse_mac;
use usnet_stack::ip::{Addressing, Subnets};

use super::device::{Device, DeviceKind, InterfaceName, random_mac};

#[derive(Deserialize)]
#[expect(clippy::enum_variant_names)]
enum LegacyDevice {
    UsnetConfig(Usnet),
    NetmapConfig(Netmap),
    MacVtapConfig(Macvtap),
    TapConfig(Tap),
    RawConfig(serde::de::IgnoredAny),
}

#[derive(Deserialize)]
enum Usnet {
    Interface {
        interface: InterfaceName,
        ipc: Ipc,
        mac: MacChoice,
        ipv4: Ipv4,
    },
}

#[derive(Deserialize)]
enum Netmap {
    Interface {
        #[serde(rename = "interface")]
        port: Port,
        mac: MacChoice,
        ipv4: Ipv4,
    },
}

#[derive(Deserialize)]
enum Macvtap {
    Create {
        mac: MacChoice,
        parent: InterfaceName,
        ipv4: Ipv4,
    },
    Interface {
        interface: String,
        ipv4: Ipv4,
    },
}

#[derive(Deserialize)]
enum Tap {
    Create {
        mac: MacChoice,
        ipv4: Ipv4,
        host_ip: Ipv4Addr,
    },
    Interface {
        #[serde(rename = "interface")]
        name: String,
        mac: MacChoice,
        ipv4: Ipv4,
    },
}

#[derive(Deserialize)]
enum Port {
    DiscoverFromRoute,
    Interface { netmap_name: String, parent: String },
}

#[derive(Deserialize)]
enum Ipc {
    UnixDomainSocket,
    NetmapPipe,
}

#[derive(Deserialize)]
enum MacChoice {
    Passthru,
    Random,
    Static(String),
}

#[derive(Deserialize)]
enum Ipv4 {
    Passthru,
    Dhcp,
    Static {
        ipv4: Ipv4Addr,
        sub: u8,
        gateway: Ipv4Addr,
    },
}

pub(super) fn parse(text: &str) -> Result<Vec<Device>, String> {
    let configs = match text.starts_with('[') {
        true => serde_json::from_str(text),
        false => serde_json::from_str(text).map(|one| vec![one]),
    };
    let configs = configs.map_err(|error| format!("bad JSON: {error}"))?;
    configs.into_iter().map(to_device).collect()
}

fn to_device(config: LegacyDevice) -> Result<Device, String> {
    let (kind, mac, ipv4) = match config {
        LegacyDevice::UsnetConfig(Usnet::Interface {
            interface,
            ipc,
            mac,
            ipv4,
        }) => {
            let channels = match ipc {
                Ipc::UnixDomainSocket => vec![ChannelKind::Socket],
                Ipc::NetmapPipe => vec![ChannelKind::Pipe, ChannelKind::Ring],
            };
            let kind = DeviceKind::Usnetd {
                interface: Some(interface),
                channels,
            };
            (kind, mac, ipv4)
        }
        LegacyDevice::NetmapConfig(Netmap::Interface { port, mac, ipv4 }) => {
            let (port, parent) = match port {
                Port::DiscoverFromRoute => (InterfaceName::Default, None),
                Port::Interface {
                    netmap_name,
                    parent,
                } => (InterfaceName::Named(netmap_name), Some(parent)),
            };
            (DeviceKind::Netmap(port, parent), mac, ipv4)
        }
        LegacyDevice::MacVtapConfig(Macvtap::Create { mac, parent, ipv4 }) => {
            (DeviceKind::NewMacvtap(parent), mac, ipv4)
        }
        LegacyDevice::MacVtapConfig(Macvtap::Interface { interface, ipv4 }) => {
            (DeviceKind::Macvtap(interface), MacChoice::Passthru, ipv4)
        }
        LegacyDevice::TapConfig(Tap::Create { mac, ipv4, host_ip }) => {
            (DeviceKind::NewTap(vec![host_ip.into()]), mac, ipv4)
        }
        LegacyDevice::TapConfig(Tap::Interface { name, mac, ipv4 }) => {
            (DeviceKind::Tap(name), mac, ipv4)
        }
        LegacyDevice::RawConfig(_) => {
            let reason = "it shares a NIC with a kernel that nothing shields";
            return Err(format!("RawConfig is refused: {reason}. Use usnetd"));
        }
    };
    let mac = match mac {
        MacChoice::Passthru => None,
        MacChoice::Random => Some(random_mac()),
        MacChoice::Static(text) => Some(parse_mac(&text)?),
    };
    let addressing = match ipv4 {
        Ipv4::Passthru => Addressing::Copied,
        Ipv4::Dhcp => Addressing::Dhcp,
        Ipv4::Static { ipv4, sub, gateway } => {
            // In this format, 0.0.0.0 or the device's own address means "no gateway".
            let has_gateway = !gateway.is_unspecified() && gateway != ipv4;
            Addressing::Static(Subnets {
                addresses: vec![(ipv4.into(), sub)],
                gateways: Vec::from_iter(has_gateway.then_some(gateway.into())),
            })
        }
    };
    Ok(Device {
        kind,
        mac,
        addressing,
    })
}
