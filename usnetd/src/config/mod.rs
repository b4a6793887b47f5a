//! The daemon's settings. A flag wins over a variable, and a variable over the file.

mod flags;
mod prototype;
mod rule;

use std::io::{self, Read};
use std::path::PathBuf;

use usnet_devices::os::Context;
use usnet_devices::packet::{Mac, Prefix, parse_mac};

pub(crate) use flags::Choice;
pub use flags::Flags;
use prototype::Settings;
pub(crate) use rule::{Rule, Static};

use crate::messages::MAX_NICS;

/// The most static endpoints, and further Ethernet addresses.
const MAX_STATIC: usize = 64;
/// The most rules for the kernel, and leaves to have addresses: each list must fit in a message.
const MAX_RULES: usize = 512;
const MAX_FILE_LEN: u64 = 1 << 20;

/// What the daemon is to do.
#[derive(Debug, PartialEq)]
pub struct Config {
    pub(crate) interfaces: Vec<String>,
    pub(crate) backend: Choice,
    pub(crate) control_socket: PathBuf,
    pub(crate) prototype_socket: Option<PathBuf>,
    pub(crate) allow_group: Option<String>,
    /// Each for one interface, or for all.
    pub(crate) allow_kernel: Vec<(Option<String>, Rule)>,
    pub(crate) allow_address: Vec<(String, Prefix)>,
    pub(crate) silent: bool,
    pub(crate) user: String,
    pub(crate) statics: Vec<Static>,
    pub(crate) isolate: bool,
    pub(crate) netmap_zero_copy: bool,
    pub(crate) xdp_zero_copy: bool,
    pub(crate) kernel: bool,
    pub(crate) macs: Vec<Mac>,
    pub(crate) pcap: Option<PathBuf>,
    pub(crate) release: bool,
    /// The log filter.
    pub log: Option<String>,
    /// To be logged once there is a log.
    pub warnings: Vec<String>,
}

fn or_else<T>(flag: Vec<T>, fallback: Vec<T>) -> Vec<T> {
    if flag.is_empty() { fallback } else { flag }
}

impl Config {
    /// Adds the environment and the file to the flags, and checks the whole.
    pub fn load(flags: Flags) -> io::Result<Self> {
        let mut bytes = Vec::new();
        if let Some(path) = &flags.config {
            std::fs::File::open(path)
                .and_then(|file| file.take(MAX_FILE_LEN + 1).read_to_end(&mut bytes))
                .context(path.display())?;
            if bytes.len() as u64 > MAX_FILE_LEN || bytes.contains(&0) {
                return Err(io::Error::other(format!(
                    "{}: expected at most 1 MiB of UTF-8 text",
                    path.display()
                )));
            }
        }
        let variable =
            |key: &str| std::env::var_os(key).map(|value| value.to_string_lossy().into());
        Self::merge(flags, &String::from_utf8_lossy(&bytes), variable)
            .map_err(|fault| io::Error::new(io::ErrorKind::InvalidInput, fault))
    }

    fn merge(
        flags: Flags,
        file: &str,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, String> {
        let old = Settings::read(flags.config.as_deref().map(|path| (path, file)), variable)?;
        let old_interfaces = old.list("INTERFACES", |name| Ok(name.to_owned()))?;
        // Whoever names the interfaces in the prototype's way has its clients too.
        let old_socket = (flags.interfaces.is_empty() && !old_interfaces.is_empty())
            .then(|| prototype::SOCKET.into());
        let opened = old
            .list("DEBUG_PORTS", prototype::entry)?
            .into_iter()
            .map(|(interface, rule)| (Some(interface), rule));
        let pipes = old.list("STATIC_PIPES", prototype::entry)?.into_iter();
        let mut statics = or_else(
            flags.static_pipes,
            pipes
                .map(|(interface, rule)| Static {
                    interface,
                    rules: vec![rule],
                    socket: None,
                })
                .collect(),
        );
        statics.extend(flags.static_sockets);
        let config = Self {
            interfaces: or_else(flags.interfaces, old_interfaces),
            backend: flags.backend,
            control_socket: flags.control_socket,
            prototype_socket: flags.prototype_socket.or(old_socket),
            allow_group: flags.allow_group.or(old.text("ALLOW_GID")?),
            allow_kernel: or_else(
                flags
                    .allow_kernel
                    .into_iter()
                    .map(|rule| (None, rule))
                    .collect(),
                opened.collect(),
            ),
            allow_address: flags.allow_address,
            silent: flags.silent,
            user: flags.user,
            statics,
            isolate: flags.isolate,
            netmap_zero_copy: !(flags.no_zero_copy || old.switch("NO_ZERO_COPY")?),
            xdp_zero_copy: flags.xdp_zero_copy,
            kernel: !(flags.no_host_rings || old.switch("NO_HOST_RINGS")?),
            macs: or_else(flags.macs, old.list("ADD_MACS", parse_mac)?),
            pcap: flags.pcap.or(old.text("PCAP_LOG")?.map(PathBuf::from)),
            release: flags.release,
            log: old.text("RUST_LOG")?,
            warnings: old.warnings,
        };
        config.fault().map_or(Ok(config), Err)
    }

    pub(crate) fn has_pipes(&self) -> bool {
        self.statics
            .iter()
            .any(|endpoint| endpoint.socket.is_none())
    }

    fn fault(&self) -> Option<String> {
        let names = &self.interfaces;
        let opened = self
            .allow_kernel
            .iter()
            .filter_map(|(interface, _)| interface.as_ref());
        let mut named = opened.chain(self.statics.iter().map(|endpoint| &endpoint.interface));
        Some(
            if let Some(index) =
                (1..names.len()).find(|&index| names[..index].contains(&names[index]))
            {
                format!("the interface {} is given twice", names[index])
            } else if names.is_empty() && !self.release {
                "no interface is given; name one with --interface".into()
            } else if names.len() > MAX_NICS {
                format!("at most {MAX_NICS} interfaces")
            } else if self.statics.len().max(self.macs.len()) > MAX_STATIC {
                format!(
                    "at most {MAX_STATIC} static endpoints, and as many further Ethernet addresses"
                )
            } else if self.allow_kernel.len().max(self.allow_address.len()) > MAX_RULES {
                format!(
                    "at most {MAX_RULES} values of --allow-kernel, and as many of --allow-address"
                )
            } else if let Some(stranger) = named.find(|name| !names.contains(name)) {
                format!("ports are given for {stranger}, which is not one of the interfaces")
            } else if self.xdp_zero_copy && self.backend != Choice::Xdp {
                "--xdp-zero-copy needs --backend xdp".into()
            } else if self.has_pipes() && !matches!(self.backend, Choice::Auto | Choice::Netmap) {
                "static pipes need the netmap backend; --static-socket works on all".into()
            } else if !self.kernel && !self.allow_kernel.is_empty() {
                "ports are opened to the kernel, which is to get nothing (no host rings)".into()
            } else {
                return None;
            },
        )
    }
}

#[cfg(test)]
mod tests;
