//! The daemon's settings, and what they must agree on.

pub mod capture;
mod file;
mod flags;
mod merge;
mod prototype;
mod rule;
mod source;

use std::io;
use std::path::PathBuf;

use nix::unistd::Gid;
use usnet_packet::{Cidr, Mac};
use usnet_sys::Context;

pub(crate) use flags::{BackendChoice, OnCrash, Workers};
pub use flags::{Flags, Role};
pub(crate) use rule::{Static, trimmed};
pub(crate) use source::ConfigFile;

use crate::host::privileges::{self, Account};
use crate::permits::{self, Origin, Permit, Rule, Target};
use crate::port_map::PortRange;
use crate::switch::MAX_WORKERS;

/// The most NICs. The status of all interfaces must fit in one control message.
pub(crate) const MAX_NICS: usize = 16;
/// The most static endpoints, and further Ethernet addresses.
const MAX_STATIC: usize = 64;
/// The most rules for the kernel.
const MAX_KERNEL_RULES: usize = 32_768;
/// The most rules for static endpoints, and values of `--allow-address` and of `--allow-pipe`.
const MAX_RULES: usize = 512;
/// The room in `struct sockaddr_un`.
const MAX_SOCKET_PATH: usize = 107;
/// The number of the first static pipe; those of the next count down, as in the prototype.
const FIRST_STATIC_PIPE: u16 = 4094;

/// What the daemon is to do.
#[derive(Debug, PartialEq)]
pub(crate) struct Config {
    pub(crate) forwarder: ForwarderOptions,
    pub(crate) control_socket: PathBuf,
    allow_group: Option<String>,
    /// Each for one interface, or for all.
    allow_kernel: Vec<(Option<String>, Rule)>,
    pub(crate) silent: bool,
    pub(crate) on_crash: OnCrash,
    pub(crate) pcap: Option<(PathBuf, capture::Options)>,
    pub(crate) log: String,
    pub(crate) warnings: Vec<String>,
    /// The file that it was read from.
    pub(crate) file: Option<ConfigFile>,
    places: merge::Places,
}

/// The settings that only a new forwarder can take up.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ForwarderOptions {
    pub(crate) interfaces: Vec<String>,
    pub(crate) backend: BackendChoice,
    user: String,
    pub(crate) workers: Workers,
    pub(crate) processors: Vec<usize>,
    pub(crate) busy_poll: bool,
    pub(crate) prototype_socket: Option<PathBuf>,
    allow_address: Vec<(String, Cidr)>,
    allow_pipe: Vec<String>,
    statics: Vec<Static>,
    pub(crate) isolate: bool,
    pub(crate) netmap_zero_copy: bool,
    pub(crate) xdp_zero_copy: bool,
    pub(crate) kernel: bool,
    pub(crate) macs: Vec<Mac>,
}

/// Settings that can be run with, and the users and the group that they name.
#[derive(Debug)]
pub(crate) struct ResolvedConfig {
    pub(crate) config: Config,
    pub(crate) account: Account,
    pub(crate) group: Option<Gid>,
    pub(crate) allowed_addresses: Vec<(u32, Cidr)>,
    /// Those who may have netmap pipes.
    pub(crate) pipe_users: Vec<u32>,
}

/// A static endpoint, with the name that permits and listings know it by.
pub(crate) struct StaticEndpoint<'a> {
    pub(crate) name: String,
    /// Its number, if it is a pipe.
    pub(crate) pipe: u16,
    pub(crate) interface: String,
    pub(crate) socket: Option<PathBuf>,
    rules: &'a [Rule],
}

impl ForwarderOptions {
    pub(crate) fn static_endpoints(&self) -> impl Iterator<Item = StaticEndpoint<'_>> {
        // The pipes come first.
        let numbered = self.statics.iter().zip((0..=FIRST_STATIC_PIPE).rev());
        numbered.map(|(endpoint, pipe)| StaticEndpoint {
            name: match &endpoint.socket {
                Some(path) => path.display().to_string(),
                None => format!("netmap:{}{{{pipe}", endpoint.interface),
            },
            pipe,
            interface: endpoint.interface.clone(),
            socket: endpoint.socket.clone(),
            rules: &endpoint.rules,
        })
    }

    pub(crate) fn has_pipes(&self) -> bool {
        (self.statics.iter()).any(|endpoint| endpoint.socket.is_none())
    }
}

impl Config {
    /// Puts this process's command line and environment together with a file.
    pub(crate) fn load(document: Option<ConfigFile>) -> io::Result<Self> {
        let source = source::Source {
            arguments: std::env::args_os().skip(1).collect(),
            document,
            variable: &|key| std::env::var_os(key).map(|value| value.to_string_lossy().into()),
        };
        source.merge().map_err(io::Error::other)
    }

    /// Checks that the settings can be run with, and looks their names up.
    pub(crate) fn resolve(self) -> io::Result<ResolvedConfig> {
        if let Some(fault) = self.fault() {
            return Err(io::Error::other(fault));
        }
        let about = |option, name: &str| match self.places.of(option) {
            flag if flag.starts_with("--") => format!("{flag} {name}"),
            place => format!("{place}: {name}"),
        };
        let group = |name: &String| privileges::group(name).context(about("allow_group", name));
        let leave = self
            .forwarder
            .allow_address
            .iter()
            .map(|(name, addresses)| {
                let user = privileges::user(name).context(about("allow_address", name))?;
                Ok((user, *addresses))
            });
        let trusted = self.forwarder.allow_pipe.iter();
        let trusted = trusted.map(|name| privileges::user(name).context(about("allow_pipe", name)));
        let mut pipe_users: Vec<_> = trusted.chain([Ok(0)]).collect::<io::Result<_>>()?;
        pipe_users.retain(|_| !self.forwarder.isolate);
        let user = &self.forwarder.user;
        Ok(ResolvedConfig {
            account: Account::find(user).context(about("user", user))?,
            group: self.allow_group.as_ref().map(group).transpose()?,
            allowed_addresses: leave.collect::<io::Result<_>>()?,
            pipe_users,
            config: self,
        })
    }

    /// Where the option with this id was given.
    pub(crate) fn location(&self, option: &str) -> &str {
        self.places.of(option)
    }

    /// A warning, if the capture is for an interface that is not one of these.
    pub(crate) fn capture_warning(&self, switched: &[String]) -> Option<String> {
        let name = self
            .pcap
            .as_ref()?
            .1
            .on
            .iter()
            .find(|name| !switched.contains(name))?;
        Some(format!(
            "{}: {name} is not switched at present",
            self.location("on")
        ))
    }

    /// The ports that the settings give to the kernel and to static endpoints.
    pub(crate) fn permits(&self) -> Vec<Permit> {
        let permit = |rule: &Rule, interface, to| Permit {
            rule: rule.clone(),
            interface,
            to: Some(to),
            origin: Origin::Configuration,
        };
        let opened = self.allow_kernel.iter();
        let opened = opened.map(|(only, rule)| permit(rule, only.clone(), Target::Kernel));
        let mut permits = Vec::from_iter(opened);
        for endpoint in self.forwarder.static_endpoints() {
            let (on, to) = (
                Some(endpoint.interface.clone()),
                Target::StaticEndpoint(endpoint.name),
            );
            let rules = endpoint.rules.iter();
            permits.extend(rules.map(|rule| permit(rule, on.clone(), to.clone())));
        }
        permits
    }

    fn find_conflict(&self) -> Option<PortRange> {
        let permits = self.permits();
        self.forwarder.interfaces.iter().find_map(|name| {
            let there = permits.iter().filter(|permit| permit.applies_to(&[name]));
            permits::find_conflict(there, Some).map(|(ports, _)| ports)
        })
    }

    /// The rules that are a port's bare number, such as `22`: where each is, and what to write.
    fn slips(&self) -> impl Iterator<Item = (String, String)> {
        let opened = self.allow_kernel.iter().map(|it| ("allow_kernel", &it.1));
        let statics = self.forwarder.statics.iter();
        let statics = statics.flat_map(|it| it.rules.iter().map(|rule| (it.option(), rule)));
        opened.chain(statics).filter_map(|(option, rule)| {
            let advice = rule.refuse_bare_port().err()?;
            Some((self.places.of(option).to_string(), advice))
        })
    }

    /// Fails if there is one of those.
    pub(crate) fn reject_bare_ports(self) -> io::Result<Self> {
        let slip = self.slips().next();
        slip.map_or(Ok(self), |(place, advice)| {
            Err(io::Error::other(format!("{place}: {advice}")))
        })
    }

    /// Fails if one of those is on the command line. A file may be an earlier release's, and must
    /// start: there it draws a warning, and `22` opens SSH too, so that nobody is locked out.
    pub(crate) fn tolerate_bare_ports(mut self) -> io::Result<Self> {
        for (place, advice) in self.slips() {
            if place.starts_with("--") {
                return Err(io::Error::other(format!("{place}: {advice}")));
            }
            tracing::warn!("{place}: {advice}");
        }
        let ssh = (self.allow_kernel.iter())
            .filter_map(|(interface, rule)| Some((interface.clone(), rule.meant_for_ssh()?)));
        let (ssh, count) = (Vec::from_iter(ssh), self.allow_kernel.len());
        if !ssh.is_empty() {
            self.allow_kernel.extend(ssh);
            // A static endpoint may have that port.
            if self.fault().is_some() {
                self.allow_kernel.truncate(count);
            }
        }
        Ok(self)
    }

    fn fault(&self) -> Option<String> {
        let (layout, names) = (&self.forwarder, &self.forwarder.interfaces);
        if names.is_empty() {
            return Some(match &self.file {
                Some(file) => format!(
                    "{}: no interface is given; name one, as in interfaces = [\"eth0\"]",
                    file.path.display()
                ),
                None => "no interface is given; name one with --interface".into(),
            });
        }
        let twice = (1..names.len()).find(|&index| names[..index].contains(&names[index]));
        let opened = (self.allow_kernel.iter()).filter_map(|(only, _)| only.as_ref());
        let statics = (layout.statics.iter()).map(|each| (each.option(), &each.interface));
        let mut named = opened.map(|name| ("allow_kernel", name)).chain(statics);
        let static_rules = layout.statics.iter().map(|each| each.rules.len()).sum();
        let any_static = layout.statics.last().map_or("", Static::option);
        let bounds = [
            ("interfaces", names.len(), MAX_NICS, "interfaces"),
            (
                "processors",
                layout.processors.len(),
                MAX_WORKERS,
                "processors",
            ),
            ("macs", layout.macs.len(), MAX_STATIC, "addresses"),
            (
                "allow_kernel",
                self.allow_kernel.len(),
                MAX_KERNEL_RULES,
                "rules",
            ),
            ("allow_pipe", layout.allow_pipe.len(), MAX_RULES, "users"),
            (
                "allow_address",
                layout.allow_address.len(),
                MAX_RULES,
                "values",
            ),
            (
                any_static,
                layout.statics.len(),
                MAX_STATIC,
                "static endpoints",
            ),
            (
                any_static,
                static_rules,
                MAX_RULES,
                "rules of static endpoints",
            ),
        ];
        let paths = (layout.statics.iter()).filter_map(|each| each.socket.as_ref());
        let mut paths = paths.chain(&layout.prototype_socket);
        let mut taken = vec![&self.control_socket];
        let path_twice = paths.find(|path| {
            taken.push(path);
            taken[..taken.len() - 1].contains(path)
        });
        let exceeded = bounds.into_iter().find(|(_, count, most, _)| count > most);
        let (option, fault) = if let Some(index) = twice {
            ("interfaces", format!("{} is given twice", names[index]))
        } else if let Some((option, _, most, what)) = exceeded {
            (option, format!("at most {most} {what}"))
        } else if let Some((option, name)) = named.find(|(_, name)| !names.contains(name)) {
            (
                option,
                format!("it names {name}, which is not one of the interfaces"),
            )
        } else if let Some(path) = path_twice {
            let option = match layout.prototype_socket.as_ref() == Some(path) {
                true => "prototype_socket",
                false => "static_sockets",
            };
            (
                option,
                format!("two sockets are to be at {}", path.display()),
            )
        } else if crate::admin::socket_path(&self.control_socket)
            .as_os_str()
            .len()
            > MAX_SOCKET_PATH
        {
            ("control_socket", "the path is too long for a socket".into())
        } else if layout.xdp_zero_copy && layout.backend != BackendChoice::Xdp {
            ("xdp_zero_copy", "it needs the backend xdp".into())
        } else if layout.has_pipes()
            && !matches!(layout.backend, BackendChoice::Auto | BackendChoice::Netmap)
        {
            let fault = "static pipes need the netmap backend; --static-socket works on all";
            ("static_pipes", fault.into())
        } else if layout.isolate && !layout.allow_pipe.is_empty() {
            ("allow_pipe", "with isolate, nobody gets a pipe".into())
        } else if !layout.kernel && !self.allow_kernel.is_empty() {
            let fault = "ports are opened to the kernel, which is to get nothing (no host rings)";
            ("allow_kernel", fault.into())
        } else if let Some(ports) = self.find_conflict() {
            (any_static, format!("{ports} is given away twice"))
        } else {
            return None;
        };
        Some(format!("{}: {fault}", self.places.of(option)))
    }
}

#[cfg(test)]
mod tests;
