//! What `USNET_SOCKETS` and the tuning variables ask for.

mod prototype;
mod short;

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use usnet_control::ChannelKind;
use usnet_devices::channel::ring::MAX_PAIRS;
use usnet_packet::{Mac, is_peer};

use crate::stack::{Addressing, Limits, Subnets};

pub(crate) const VARIABLE: &str = "USNET_SOCKETS";
const MAX_DEVICES: usize = 16;
const LINGER_SECONDS: usize = 30;
const DEFAULT_DEVICE: &str = if cfg!(feature = "host") {
    "host"
} else {
    "usnetd"
};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Config {
    /// None at all means the kernel's sockets.
    pub(crate) devices: Vec<Device>,
    /// Where they were named, for errors to say.
    pub(crate) origin: &'static str,
    pub(crate) control_socket: PathBuf,
    pub(crate) limits: Limits,
    /// Otherwise the budget follows the RAM and the cgroup.
    pub(crate) is_memory_set: bool,
    /// How long an exit waits for written data.
    pub(crate) linger: Duration,
    /// Whether there is a background thread.
    pub(crate) thread: bool,
    /// How many shards the stack has, each with such a thread.
    pub(crate) shards: usize,
    /// The processor for the first. The others get the next ones.
    pub(crate) processor: Option<usize>,
    /// Whether those threads poll instead of sleeping.
    pub(crate) spin: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Device {
    pub(crate) way: Way,
    /// `None` copies the parent interface's.
    pub(crate) mac: Option<Mac>,
    pub(crate) addressing: Addressing,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Way {
    /// On all of its interfaces, unless one is chosen.
    Usnetd {
        interface: Option<Name>,
        channels: Vec<ChannelKind>,
    },
    Netmap {
        port: Name,
        parent: Option<String>,
    },
    NewMacvtap {
        parent: Name,
    },
    Macvtap(String),
    /// With the kernel's addresses on its other side.
    NewTap(Vec<IpAddr>),
    Tap(String),
    /// On queues that the program has made.
    Given,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Name {
    /// The interface of the default route.
    Default,
    Given(String),
}

/// Locally administered and unicast.
pub(crate) fn random_mac() -> Mac {
    let [a, b, c, d, e, f, ..] = RandomState::new().hash_one(()).to_ne_bytes();
    [a & !1 | 2, b, c, d, e, f]
}

impl Config {
    /// The error names the variable and the fault.
    pub(crate) fn from_environment() -> io::Result<Self> {
        Self::read(environment).map_err(invalid)
    }

    /// For a stack that is built by hand: the devices in `named`, and one for each of `given`, which
    /// are lists of options. The environment does the tuning.
    pub(crate) fn by_hand(named: &[String], given: &[String]) -> io::Result<Self> {
        let origin = "StackBuilder";
        let devices = match (named, given) {
            ([], []) => parse(DEFAULT_DEVICE),
            ([only], []) => parse(only),
            _ => named
                .iter()
                .map(|text| list(text))
                .chain(given.iter().map(|options| Ok(vec![short::given(options)?])))
                .collect::<Result<Vec<_>, _>>()
                .and_then(|lists| checked(lists.concat())),
        };
        let tuning = Self::read(|name| environment(name).filter(|_| name != VARIABLE));
        Ok(Self {
            devices: devices.map_err(|fault| invalid(format!("{origin}: {fault}")))?,
            origin,
            ..tuning.map_err(invalid)?
        })
    }

    /// Only usnetd keeps a flow to one of several queues, and a lease or an address of our own has
    /// one supervisor.
    pub(crate) fn check_shards(&self) -> io::Result<()> {
        let has_rings = |device: &Device| {
            device.addressing == Addressing::Copied
                && matches!(&device.way, Way::Usnetd { channels, .. } if channels.contains(&ChannelKind::Ring))
        };
        let fault = match self.shards {
            1 => return Ok(()),
            _ if !self.thread => "background threads",
            _ if !self.devices.iter().all(has_rings) => "usnetd's rings and the host's addresses",
            _ => return Ok(()),
        };
        Err(invalid(format!(
            "USNET_SOCKETS_SHARDS: several shards need {fault}"
        )))
    }

    fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        let value = |name: &str| {
            variable(name)
                .map(|text| text.trim().to_owned())
                .filter(|text| !text.is_empty())
        };
        let number = |name: &str, range: RangeInclusive<i64>| {
            let parse = |text: String| {
                let fault = || {
                    format!(
                        "{name}: {text:?} is not a number from {} to {}",
                        range.start(),
                        range.end()
                    )
                };
                text.parse()
                    .ok()
                    .filter(|number| range.contains(number))
                    .ok_or_else(fault)
            };
            value(name)
                .map(parse)
                .transpose()
                .map(|number| number.and_then(|number| usize::try_from(number).ok()))
        };
        let flag = |name: &str| {
            let parse = |text: String| {
                let fault = |_| format!("{name}: {text:?} is neither true nor false");
                text.to_lowercase().parse::<bool>().map_err(fault)
            };
            value(name).map(parse).transpose()
        };
        let defaults = Limits::default();
        let memory = number("USNET_SOCKETS_MEMORY", 1 << 20..=1 << 46)?;
        Ok(Self {
            devices: parse(value(VARIABLE).as_deref().unwrap_or(DEFAULT_DEVICE))
                .map_err(|fault| format!("{VARIABLE}: {fault}"))?,
            origin: VARIABLE,
            control_socket: usnet_control::socket_path(),
            limits: Limits {
                max_window: number("SOCKET_BUFFER", 1024..=1 << 28)?.unwrap_or(defaults.max_window),
                memory: memory.unwrap_or(defaults.memory),
                backlog: number("SOCKET_BACKLOG", 1..=16_384)?.unwrap_or(defaults.backlog),
                mtu_reduction: number("REDUCE_MTU_BY", 0..=9000)?.unwrap_or(defaults.mtu_reduction),
                ..defaults
            },
            is_memory_set: memory.is_some(),
            linger: Duration::from_secs(
                number("USNET_SOCKETS_LINGER", 0..=3600)?.unwrap_or(LINGER_SECONDS) as u64,
            ),
            shards: number("USNET_SOCKETS_SHARDS", 1..=MAX_PAIRS as i64)?.unwrap_or(1),
            processor: number("BG_THREAD_PIN_CPU_ID", -1024..=1023)?,
            thread: flag("USNET_SOCKETS_THREAD")?.unwrap_or(!cfg!(feature = "single")),
            spin: flag("USNET_SOCKETS_WAIT")? == Some(false),
        })
    }
}

fn environment(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

fn invalid(fault: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, fault)
}

/// A whole value of the variable.
fn parse(text: &str) -> Result<Vec<Device>, String> {
    match text.trim().eq_ignore_ascii_case("host") {
        true => Ok(Vec::new()),
        false => list(text).and_then(checked),
    }
}

fn list(text: &str) -> Result<Vec<Device>, String> {
    match text.trim_start().starts_with(['{', '[', '"']) {
        true => prototype::parse(text),
        false => short::parse(text),
    }
}

fn checked(devices: Vec<Device>) -> Result<Vec<Device>, String> {
    if !(1..=MAX_DEVICES).contains(&devices.len()) {
        return Err(format!("name from 1 to {MAX_DEVICES} devices"));
    }
    devices
        .iter()
        .find_map(Device::fault)
        .map_or(Ok(devices), Err)
}

impl Device {
    fn fault(&self) -> Option<String> {
        if let Addressing::Static(Subnets {
            addresses,
            gateways,
        }) = &self.addressing
        {
            let longest = |address: IpAddr| if address.is_ipv4() { 32 } else { 128 };
            if let Some((address, len)) = addresses
                .iter()
                .find(|&&(address, len)| !is_peer(address) || len > longest(address))
            {
                return Some(format!("no host can have the address {address}/{len}"));
            }
            let kernel = if let Way::NewTap(kernel) = &self.way {
                &kernel[..]
            } else {
                &[]
            };
            let has_version = |other: &IpAddr| {
                addresses
                    .iter()
                    .any(|(own, _)| own.is_ipv4() == other.is_ipv4() && own != other)
            };
            if let Some(other) = gateways
                .iter()
                .chain(kernel)
                .find(|&other| !is_peer(*other) || !has_version(other))
            {
                return Some(format!(
                    "{other} cannot be a neighbour of the addresses that are given"
                ));
            }
        }
        let fault = match (&self.way, self.mac, &self.addressing) {
            (Way::Usnetd { .. }, None, Addressing::Dhcp) => {
                "DHCP through usnetd would get the host's lease; add mac=random"
            }
            (Way::Usnetd { .. } | Way::NewMacvtap { .. }, Some(_), Addressing::Copied) => {
                "two Ethernet addresses would answer for the host's IP address; give an address, or use DHCP"
            }
            (
                Way::Usnetd {
                    interface: None, ..
                },
                _,
                Addressing::Static(_) | Addressing::Dhcp,
            ) => "an address of one's own needs an interface's name",
            (Way::Macvtap(_), Some(_), _) => "a macvtap that exists has its own Ethernet address",
            (Way::NewTap(_) | Way::Tap(_), _, Addressing::Copied) => {
                "a TAP has no parent to copy addresses from; give an address"
            }
            (Way::Given, _, Addressing::Copied) => {
                "queues have no addresses to copy; give an address"
            }
            (Way::NewTap(kernel), _, Addressing::Dhcp) if !kernel.is_empty() => {
                "with DHCP the kernel's subnet on a new TAP is unknown"
            }
            _ => return None,
        };
        Some(fault.into())
    }
}

#[cfg(test)]
mod tests;
