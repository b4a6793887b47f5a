//! A stack's configuration, from `USNET_SOCKETS`, the tuning variables and `StackBuilder`.

mod device;
mod legacy_json;
mod syntax;

use std::io;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use usnet_control::ChannelKind;
use usnet_devices::channel::ring::MAX_PAIRS;
use usnet_stack::ip::Addressing;
use usnet_stack::options::Limits;

pub(crate) use device::{Device, DeviceKind, InterfaceName, random_mac};

pub(crate) const VARIABLE: &str = "USNET_SOCKETS";
const MAX_DEVICES: usize = 16;
pub(crate) const MAX_BUFFER: usize = 1 << 28;
pub(crate) const MAX_BACKLOG: usize = 65_535;
const LINGER_SECONDS: usize = 30;
const DEFAULT_DEVICE: &str = match cfg!(feature = "host") {
    true => "host",
    false => "usnetd",
};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Config {
    /// If it is empty, kernel sockets are used.
    pub(crate) devices: Vec<Device>,
    /// Where `devices` came from, for error messages.
    pub(crate) origin: &'static str,
    pub(crate) control_socket: PathBuf,
    pub(crate) limits: Limits,
    /// Whether `USNET_SOCKETS_MEMORY` is set. If not, the RAM and the cgroup's limit decide.
    pub(crate) is_memory_set: bool,
    /// Whether `SOCKET_BUFFER` is set. If not, `tcp_rmem` and `tcp_wmem` decide.
    pub(crate) is_buffer_set: bool,
    /// Whether `SOCKET_BACKLOG` is set. If not, `somaxconn` decides.
    pub(crate) is_backlog_set: bool,
    /// How long a process exit waits for written data to be acknowledged.
    pub(crate) linger: Duration,
    /// Whether there is a background thread.
    pub(crate) thread: bool,
    /// The number of shards. Each has its own background thread.
    pub(crate) shards: usize,
    /// The CPU to pin the first background thread to. The others get the following CPUs.
    pub(crate) first_cpu: Option<usize>,
    /// Whether the background threads always poll instead of sleeping.
    pub(crate) busy_poll: bool,
}

impl Config {
    /// An error names the variable that is wrong.
    pub(crate) fn from_environment() -> io::Result<Self> {
        Self::read(environment).map_err(invalid_input)
    }

    /// The devices come from `StackBuilder`: those in `lists`, and a custom device for each of
    /// `queue_options`. The tuning variables still apply.
    pub(crate) fn for_builder(lists: &[String], queue_options: &[String]) -> io::Result<Self> {
        let origin = "StackBuilder";
        let custom =
            |options: &String| Ok(vec![syntax::with_options(DeviceKind::Queues, options)?]);
        let devices = match (lists, queue_options) {
            ([], []) => parse_devices(DEFAULT_DEVICE),
            ([only], []) => parse_devices(only),
            _ => (lists.iter().map(|text| parse_list(text)))
                .chain(queue_options.iter().map(custom))
                .collect::<Result<Vec<_>, _>>()
                .and_then(|lists| validate(lists.concat())),
        };
        let tuning = Self::read(|name| environment(name).filter(|_| name != VARIABLE));
        Ok(Self {
            devices: devices.map_err(|message| invalid_input(format!("{origin}: {message}")))?,
            origin,
            ..tuning.map_err(invalid_input)?
        })
    }

    pub(crate) fn uses_daemon(&self) -> bool {
        (self.devices.iter()).any(|device| matches!(device.kind, DeviceKind::Usnetd { .. }))
    }

    /// Checks that several shards can work. They need usnetd's rings, since only usnetd steers each
    /// flow to one queue. They need the host's addresses, since only one shard can manage a DHCP
    /// lease or a static address.
    pub(crate) fn check_shards(&self) -> io::Result<()> {
        let supports_shards = |device: &Device| {
            device.addressing == Addressing::Copied
                && matches!(&device.kind, DeviceKind::Usnetd { channels, .. } if channels.contains(&ChannelKind::Ring))
        };
        let need = match self.shards {
            2.. if !self.thread => "background threads",
            2.. if !self.devices.iter().all(supports_shards) => {
                "usnetd's rings and the host's addresses"
            }
            _ => return Ok(()),
        };
        let message = format!("USNET_SOCKETS_SHARDS: several shards need {need}");
        Err(invalid_input(message))
    }

    fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        let value =
            |name: &str| Some(variable(name)?.trim().to_owned()).filter(|it| !it.is_empty());
        // A negative number counts as unset.
        let number = |name: &str, range: RangeInclusive<i64>| {
            let (min, max) = (range.start(), range.end());
            value(name).map_or(Ok(None), |text| match text.parse() {
                Ok(number) if range.contains(&number) => Ok(usize::try_from(number).ok()),
                _ => Err(format!(
                    "{name}: {text:?} is not a number from {min} to {max}"
                )),
            })
        };
        let flag = |name: &str| {
            value(name).map_or(Ok(None), |text| match text.to_lowercase().parse::<bool>() {
                Ok(flag) => Ok(Some(flag)),
                Err(_) => Err(format!("{name}: {text:?} is neither true nor false")),
            })
        };
        let defaults = Limits::default();
        let linger = number("USNET_SOCKETS_LINGER", 0..=3600);
        let memory = number("USNET_SOCKETS_MEMORY", 1 << 20..=1 << 46)?;
        let buffer = number("SOCKET_BUFFER", 1024..=MAX_BUFFER as i64)?;
        let backlog = number("SOCKET_BACKLOG", 1..=MAX_BACKLOG as i64)?;
        Ok(Self {
            devices: parse_devices(value(VARIABLE).as_deref().unwrap_or(DEFAULT_DEVICE))
                .map_err(|message| format!("{VARIABLE}: {message}"))?,
            origin: VARIABLE,
            control_socket: usnet_control::socket_path(),
            limits: Limits {
                max_window: buffer.unwrap_or(defaults.max_window),
                memory: memory.unwrap_or(defaults.memory),
                backlog: backlog.unwrap_or(defaults.backlog),
                mtu_reduction: number("REDUCE_MTU_BY", 0..=9000)?.unwrap_or(defaults.mtu_reduction),
                ..defaults
            },
            is_memory_set: memory.is_some(),
            is_buffer_set: buffer.is_some(),
            is_backlog_set: backlog.is_some(),
            linger: Duration::from_secs(linger?.unwrap_or(LINGER_SECONDS) as u64),
            shards: number("USNET_SOCKETS_SHARDS", 1..=MAX_PAIRS as i64)?.unwrap_or(1),
            first_cpu: number("BG_THREAD_PIN_CPU_ID", -1024..=1023)?,
            thread: flag("USNET_SOCKETS_THREAD")?.unwrap_or(!cfg!(feature = "single")),
            busy_poll: flag("USNET_SOCKETS_WAIT")? == Some(false),
        })
    }
}

fn environment(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

fn invalid_input(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message)
}

/// Parses and validates a whole value of `USNET_SOCKETS`.
fn parse_devices(text: &str) -> Result<Vec<Device>, String> {
    match text.trim().eq_ignore_ascii_case("host") {
        true => Ok(Vec::new()),
        false => parse_list(text).and_then(validate),
    }
}

fn parse_list(text: &str) -> Result<Vec<Device>, String> {
    match text.trim_start().starts_with(['{', '[', '"']) {
        true => legacy_json::parse(text),
        false => syntax::parse(text),
    }
}

fn validate(devices: Vec<Device>) -> Result<Vec<Device>, String> {
    if !(1..=MAX_DEVICES).contains(&devices.len()) {
        return Err(format!("name from 1 to {MAX_DEVICES} devices"));
    }
    devices.iter().try_for_each(Device::validate)?;
    Ok(devices)
}

#[cfg(test)]
mod tests;
