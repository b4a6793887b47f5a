//! Parses the JSON form of `USNET_SOCKETS` that the 2019 prototype used: one device, or an array of
//! them. The variant and field names are part of that format.

use std::net::Ipv4Addr;

use serde::Deserialize;
use usnet_control::ChannelKind;
use usnet_packet::parse_mac;
use usnet_stack::ip::{Addressing, Subnets};

use super::device::{Device, DeviceKind, InterfaceName, random_mac};

#[derive(Deserialize)]
enum Config {
    #[serde(rename = "UsnetConfig")]
    Usnet(Usnet),
    #[serde(rename = "NetmapConfig")]
    Netmap(Netmap),
    #[serde(rename = "MacVtapConfig")]
    Macvtap(Macvtap),
    #[serde(rename = "TapConfig")]
    Tap(Tap),
    #[serde(rename = "RawConfig")]
    Raw(serde::de::IgnoredAny),
}

#[derive(Deserialize)]
enum Usnet {
    Interface {
        interface: System,
        ipc: Ipc,
        mac: MacChoice,
        ipv4: Ipv4,
    },
}

#[derive(Deserialize)]
enum Netmap {
    Interface {
        interface: Port,
        mac: MacChoice,
        ipv4: Ipv4,
    },
}

#[derive(Deserialize)]
enum Macvtap {
    Create {
        mac: MacChoice,
        parent: System,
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
        interface: String,
        mac: MacChoice,
        ipv4: Ipv4,
    },
}

#[derive(Deserialize)]
enum System {
    DiscoverFromRoute,
    Interface(String),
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

impl From<System> for InterfaceName {
    fn from(system: System) -> Self {
        match system {
            System::DiscoverFromRoute => Self::Default,
            System::Interface(name) => Self::Named(name),
        }
    }
}

pub(super) fn parse(text: &str) -> Result<Vec<Device>, String> {
    let configs = if text.starts_with('[') {
        serde_json::from_str(text)
    } else {
        serde_json::from_str(text).map(|one| vec![one])
    };
    configs
        .map_err(|error| format!("bad JSON: {error}"))?
        .into_iter()
        .map(to_device)
        .collect()
}

fn to_device(config: Config) -> Result<Device, String> {
    let (kind, mac, ipv4) = match config {
        Config::Usnet(Usnet::Interface {
            interface,
            ipc,
            mac,
            ipv4,
        }) => {
            let channels = match ipc {
                Ipc::UnixDomainSocket => vec![ChannelKind::Socket],
                Ipc::NetmapPipe => vec![ChannelKind::Pipe, ChannelKind::Ring],
            };
            (
                DeviceKind::Usnetd {
                    interface: Some(interface.into()),
                    channels,
                },
                mac,
                ipv4,
            )
        }
        Config::Netmap(Netmap::Interface {
            interface,
            mac,
            ipv4,
        }) => {
            let kind = match interface {
                Port::DiscoverFromRoute => DeviceKind::Netmap {
                    port: InterfaceName::Default,
                    parent: None,
                },
                Port::Interface {
                    netmap_name,
                    parent,
                } => DeviceKind::Netmap {
                    port: InterfaceName::Named(netmap_name),
                    parent: Some(parent),
                },
            };
            (kind, mac, ipv4)
        }
        Config::Macvtap(Macvtap::Create { mac, parent, ipv4 }) => (
            DeviceKind::NewMacvtap {
                parent: parent.into(),
            },
            mac,
            ipv4,
        ),
        Config::Macvtap(Macvtap::Interface { interface, ipv4 }) => {
            (DeviceKind::Macvtap(interface), MacChoice::Passthru, ipv4)
        }
        Config::Tap(Tap::Create { mac, ipv4, host_ip }) => {
            (DeviceKind::NewTap(vec![host_ip.into()]), mac, ipv4)
        }
        Config::Tap(Tap::Interface {
            interface,
            mac,
            ipv4,
        }) => (DeviceKind::Tap(interface), mac, ipv4),
        Config::Raw(_) => return Err(
            "RawConfig is refused: it shares a NIC with a kernel that nothing shields. Use usnetd"
                .into(),
        ),
    };
    let mac = match mac {
        MacChoice::Passthru => None,
        MacChoice::Random => Some(random_mac()),
        MacChoice::Static(text) => Some(parse_mac(&text)?),
    };
    let addressing = match ipv4 {
        Ipv4::Passthru => Addressing::Copied,
        Ipv4::Dhcp => Addressing::Dhcp,
        // In this format, 0.0.0.0 or the device's own address means "no gateway".
        Ipv4::Static { ipv4, sub, gateway } => Addressing::Static(Subnets {
            addresses: vec![(ipv4.into(), sub)],
            gateways: (!gateway.is_unspecified() && gateway != ipv4)
                .then_some(gateway.into())
                .into_iter()
                .collect(),
        }),
    };
    Ok(Device {
        kind,
        mac,
        addressing,
    })
}
