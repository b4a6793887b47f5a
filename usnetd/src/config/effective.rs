//! The configuration that the supervisor runs with, before and after user names are resolved.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;

use clap::parser::ValueSource;
use clap::{CommandFactory, FromArgMatches};
use nix::unistd::Gid;
use usnet_packet::Cidr;
use usnet_sys::Context;

use super::capture::CaptureOptions;
use super::file::ConfigFile;
use super::forwarder::ForwarderOptions;
use super::location::{Location, Locations, excerpt};
use super::prototype::{self, Variables};
use super::settings::Flags;
use super::static_endpoint::StaticEndpoint;
use super::toml_file;
use super::values::{OnCrash, defaults};
use crate::host::privileges::{self, Account};
use crate::permits::{self, Permit};

/// The merged settings. Each value is well-formed, but only [`Self::resolve`] checks them together.
#[derive(Debug, PartialEq)]
pub(crate) struct Config {
    pub(crate) forwarder: ForwarderOptions,
    pub(crate) control_socket: PathBuf,
    pub(super) allow_group: Option<String>,
    pub(super) allow_kernel: Vec<Permit>,
    pub(crate) relay: Vec<Permit>,
    pub(crate) relay_outgoing: bool,
    pub(crate) silent: bool,
    pub(crate) on_crash: OnCrash,
    pub(crate) pcap: Option<(PathBuf, CaptureOptions)>,
    pub(crate) log: String,
    /// One warning for each ignored key in the file.
    pub(crate) warnings: Vec<String>,
    pub(crate) file: Option<ConfigFile>,
    pub(super) locations: Locations,
}

/// A valid configuration, with its user and group names resolved to ids.
#[derive(Debug)]
pub(crate) struct ResolvedConfig {
    pub(crate) config: Config,
    /// The forwarder's account.
    pub(crate) account: Account,
    /// The group that may use the daemon's sockets.
    pub(crate) group: Option<Gid>,
    /// `--allow-address`, by uid.
    pub(crate) allowed_addresses: Vec<(u32, Cidr)>,
    /// The uids that may have netmap pipes.
    pub(crate) pipe_users: Vec<u32>,
}

impl Config {
    /// Merges this process's command line and environment over `file`.
    pub(crate) fn load(file: Option<ConfigFile>) -> io::Result<Self> {
        let environment = |name: &str| Some(std::env::var_os(name)?.to_string_lossy().into());
        Self::merge(std::env::args_os(), environment, file)
    }

    /// A flag overrides a variable, and a variable overrides the file. `environment` looks up the
    /// prototype's variables; clap reads `USNETD_SOCKET` by itself.
    pub(super) fn merge(
        arguments: impl IntoIterator<Item = OsString>,
        environment: impl Fn(&str) -> Option<String>,
        file: Option<ConfigFile>,
    ) -> io::Result<Self> {
        let mut warnings = Vec::new();
        let prototype_file = file.as_ref().filter(prototype::is_prototype_format);
        let mut variables = Variables::read(prototype_file, environment, &mut warnings)?;
        let (mut settings, mut locations) = match (&file, prototype_file) {
            (Some(file), None) => toml_file::read(file)?,
            _ => (defaults(), Locations::new()),
        };

        let command = Flags::command();
        let mut flags =
            (command.clone().try_get_matches_from(arguments)).map_err(io::Error::other)?;
        for option in command.get_arguments() {
            let field = option.get_id().as_str();
            let winner = match (flags.value_source(field), option.get_env()) {
                (Some(ValueSource::CommandLine), _) => {
                    variables.discard(field)?;
                    option.get_long().map(|name| Location::Flag(name.into()))
                }
                (Some(ValueSource::EnvVariable), Some(name)) => {
                    Some(Location::Variable(name.display().to_string()))
                }
                _ => {
                    // A flag's default must not override the file.
                    flags.try_clear_id(field).map_err(io::Error::other)?;
                    variables.location(field).cloned()
                }
            };
            if let Some(winner) = winner
                && let Some(key) = locations.insert(field.into(), winner.clone())
            {
                warnings.push(key.annotate(format!("ignored, since {winner} is given")));
            }
        }
        variables.apply(&mut settings)?;
        (settings.update_from_arg_matches(&flags)).map_err(io::Error::other)?;

        let (pipes, sockets) = (settings.static_pipes, settings.static_sockets);
        Ok(Self {
            forwarder: ForwarderOptions {
                interfaces: settings.interfaces.into_iter().map(|name| name.0).collect(),
                backend: settings.backend,
                user: settings.user,
                workers: settings.workers,
                processors: settings.processors,
                busy_poll: settings.busy_poll,
                prototype_socket: settings.prototype_socket,
                allow_address: settings.allow_address,
                allow_pipe: settings.allow_pipe,
                static_endpoints: StaticEndpoint::all(pipes, sockets),
                isolate: settings.isolate,
                netmap_zero_copy: !settings.no_zero_copy,
                xdp_zero_copy: settings.xdp_zero_copy,
                kernel: !settings.no_host_rings,
                macs: settings.macs.into_iter().map(|mac| mac.0).collect(),
            },
            control_socket: settings.control_socket,
            allow_group: settings.allow_group,
            allow_kernel: settings.allow_kernel,
            relay: settings.relay.into_iter().map(|rule| rule.0).collect(),
            relay_outgoing: settings.relay_outgoing,
            silent: settings.silent,
            on_crash: settings.on_crash,
            pcap: settings.pcap.map(|path| (path, settings.capture)),
            log: settings.log.0,
            warnings,
            file,
            locations,
        })
    }

    /// Where a setting was given. `setting` is the name of a field of `RawSettings`.
    pub(crate) fn location(&self, setting: &str) -> Location {
        let given = self.locations.get(setting).cloned();
        given.unwrap_or_else(|| Location::Flag(setting.replace('_', "-")))
    }

    /// The ports that the configuration gives to the kernel, the relay and static endpoints.
    pub(crate) fn permits(&self) -> Vec<Permit> {
        (self.forwarder).permits(&permits::by_specificity(&self.allow_kernel, &self.relay))
    }

    /// A warning if `--pcap-interface` names an interface that is not among `switched`.
    pub(crate) fn capture_warning(&self, switched: &[String]) -> Option<String> {
        let names = &self.pcap.as_ref()?.1.captured_interfaces;
        let name = names.iter().find(|name| !switched.contains(name))?;
        let location = self.location("captured_interfaces");
        Some(location.annotate(format!("{name} is not switched at present")))
    }

    /// Finds rules such as `22`, which opens IP protocol 22 but was probably meant as `tcp:22`.
    /// Yields the location of each, and advice on what to write.
    pub(super) fn bare_ports(&self) -> impl Iterator<Item = (Location, String)> {
        let kernel = (self.allow_kernel.iter()).map(|allowed| ("allow_kernel", &allowed.rule));
        let endpoints = (self.forwarder.static_endpoints())
            .flat_map(|endpoint| endpoint.rules.iter().map(|rule| (endpoint.setting(), rule)));
        kernel.chain(endpoints).filter_map(|(setting, rule)| {
            let advice = rule.reject_bare_port().err()?;
            Some((self.location(setting), advice))
        })
    }

    /// Fails if any rule is a [bare port](Self::bare_ports). For `--check` and reloads.
    pub(crate) fn reject_bare_ports(self) -> io::Result<Self> {
        let first = self.bare_ports().next();
        first.map_or(Ok(self), |(location, advice)| Err(location.error(advice)))
    }

    /// For a start: fails only if a [bare port](Self::bare_ports) is on the command line. A file
    /// written for an earlier release must still start, so there it is a warning, and `22` also
    /// opens `tcp:22` so that the operator is not locked out.
    pub(crate) fn tolerate_bare_ports(mut self) -> io::Result<Self> {
        for (location, advice) in self.bare_ports() {
            match location {
                Location::Flag(_) => return Err(location.error(advice)),
                _ => tracing::warn!("{location}: {advice}"),
            }
        }
        let configured = self.allow_kernel.clone();
        for mut permit in configured.iter().cloned() {
            if let Some(rule) = permit.rule.meant_for_ssh() {
                permit.rule = rule;
                self.allow_kernel.push(permit);
            }
        }
        // The added rules may conflict with a static endpoint that has TCP port 22.
        if self.allow_kernel.len() > configured.len() && self.validate().is_err() {
            self.allow_kernel = configured;
        }
        Ok(self)
    }

    pub(super) fn validate(&self) -> io::Result<()> {
        if self.forwarder.interfaces.is_empty() {
            let why = "no interface is given; name one";
            return Err(io::Error::other(
                match self.file.as_ref().map(|file| file.path.display()) {
                    Some(path) => format!("{path}: {why}, as in interfaces = [\"eth0\"]"),
                    None => format!("{why} with --interface"),
                },
            ));
        }
        let relay_settings = [
            ("relay", !self.relay.is_empty()),
            ("relay_outgoing", self.relay_outgoing),
        ];
        if let Some((setting, _)) = relay_settings
            .iter()
            .find(|it| it.1 && !self.forwarder.kernel)
        {
            let why = "with no_host_rings, the relay cannot reach the kernel";
            return Err(self.location(setting).error(why));
        }
        let kernel_rules = [&self.allow_kernel[..], &self.relay].concat();
        (self.forwarder.validate(&kernel_rules, &self.control_socket))
            .map_err(|(setting, why)| self.location(setting).error(why))
    }

    /// Validates the configuration, and looks up its users and its group.
    pub(crate) fn resolve(self) -> io::Result<ResolvedConfig> {
        self.validate()?;
        let options = &self.forwarder;
        let describe = |setting, name: &str| match self.location(setting) {
            flag @ Location::Flag(_) => format!("{flag} {}", excerpt(name)),
            location => location.annotate(name),
        };
        let uid = |setting, name: &str| privileges::user(name).context(describe(setting, name));
        let gid = |name: &str| privileges::group(name).context(describe("allow_group", name));

        let (mut pipe_users, mut allowed_addresses) = (Vec::new(), Vec::new());
        for name in &options.allow_pipe {
            pipe_users.push(uid("allow_pipe", name)?);
        }
        pipe_users.extend((!options.isolate).then_some(0));
        for allowed in &options.allow_address {
            allowed_addresses.push((uid("allow_address", &allowed.user)?, allowed.addresses));
        }
        Ok(ResolvedConfig {
            account: Account::find(&options.user).context(describe("user", &options.user))?,
            group: self.allow_group.as_deref().map(gid).transpose()?,
            allowed_addresses,
            pipe_users,
            config: self,
        })
    }
}
