//! The 2019 prototype's settings: environment variables, or the same as `KEY=value` lines in a file.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;

use usnet_control::Protocol;

use super::capture::CaptureFormat;
use super::file::ConfigFile;
use super::location::Location;
use super::settings::{PROTOTYPE_SOCKET, RawSettings};
use super::static_endpoint::StaticEndpoint;
use super::values::defaults;
use crate::permits::{Grantee, Permit, Rule};

/// Each variable, and the field of [`RawSettings`] that it sets.
const VARIABLES: [(&str, &str); 9] = [
    ("INTERFACES", "interfaces"),
    ("ALLOW_GID", "allow_group"),
    ("DEBUG_PORTS", "allow_kernel"),
    ("STATIC_PIPES", "static_pipes"),
    ("ADD_MACS", "macs"),
    ("NO_HOST_RINGS", "no_host_rings"),
    ("NO_ZERO_COPY", "no_zero_copy"),
    ("PCAP_LOG", "pcap"),
    ("RUST_LOG", "log"),
];

/// True if the file is not named `*.toml`, and assigns something other than a TOML array to one of
/// the prototype's variables.
pub(super) fn is_prototype_format(file: &&ConfigFile) -> bool {
    let is_known = |key| VARIABLES.iter().any(|(name, _)| *name == key);
    let mut assignments = file.text.lines().filter_map(|line| parse_line(line).ok()?);
    let extension = file.path.extension().unwrap_or_default();
    !extension.eq_ignore_ascii_case("toml")
        && assignments.any(|(key, value)| is_known(key) && !value.trim_start().starts_with('['))
}

/// Maps a field's name to the value and location of the variable that sets it.
pub(super) struct Variables(BTreeMap<&'static str, (String, Location)>);

impl Variables {
    /// The environment overrides the file. An empty value counts as unset.
    pub(super) fn read(
        file: Option<&ConfigFile>,
        environment: impl Fn(&str) -> Option<String>,
        warnings: &mut Vec<String>,
    ) -> io::Result<Self> {
        let mut values = BTreeMap::new();
        if let Some(ConfigFile { path, text }) = file {
            for (number, line) in (1..).zip(text.lines()) {
                let here = Location::line(path, number);
                let Some((key, value)) = parse_line(line).map_err(|why| here.error(why))? else {
                    continue;
                };
                match (VARIABLES.iter()).find(|(name, _)| name.eq_ignore_ascii_case(key)) {
                    Some(&(name, field)) => {
                        values.insert(field, (value.into(), Location::key(path, number, name)));
                    }
                    // The prototype exported every line, so its files may set other variables.
                    None => warnings.push(here.annotate(format!("ignoring the unknown key {key}"))),
                }
            }
        }
        for (name, field) in VARIABLES {
            if let Some(value) = environment(name) {
                values.insert(field, (value, Location::Variable(name.into())));
            }
        }
        values.retain(|_, (value, _)| !value.trim().is_empty());
        Ok(Self(values))
    }

    pub(super) fn location(&self, field: &str) -> Option<&Location> {
        self.0.get(field).map(|(_, location)| location)
    }

    /// Drops a variable that a flag overrides. Unless it is a boolean, it must still be valid.
    pub(super) fn discard(&mut self, field: &str) -> io::Result<()> {
        match self.0.remove_entry(field) {
            None | Some(("no_host_rings" | "no_zero_copy", _)) => Ok(()),
            Some(variable) => Self([variable].into()).apply(&mut defaults()),
        }
    }

    pub(super) fn apply(&self, settings: &mut RawSettings) -> io::Result<()> {
        for (field, (value, location)) in &self.0 {
            set(settings, field, value.trim()).map_err(|why| location.error(why))?;
        }
        Ok(())
    }
}

fn set(settings: &mut RawSettings, field: &str, text: &str) -> Result<(), String> {
    match field {
        "interfaces" => {
            settings.interfaces = parse_list(text, str::parse)?;
            // `INTERFACES` implies `--prototype-socket`: such a host runs the prototype's clients.
            if !settings.interfaces.is_empty() {
                (settings.prototype_socket).get_or_insert(PROTOTYPE_SOCKET.into());
            }
        }
        "allow_group" => settings.allow_group = Some(text.into()),
        "allow_kernel" => {
            let permit = |(name, rule)| Permit::configured(rule, Some(name), Grantee::Kernel);
            settings.allow_kernel = parse_list(text, |text| parse_port(text).map(permit))?;
        }
        "static_pipes" => {
            let pipe = |(name, rule)| StaticEndpoint::new(name, vec![rule]);
            settings.static_pipes = parse_list(text, |text| parse_port(text).map(pipe))?;
        }
        "macs" => settings.macs = parse_list(text, str::parse)?,
        "no_host_rings" => settings.no_host_rings = parse_bool(text)?,
        "no_zero_copy" => settings.no_zero_copy = parse_bool(text)?,
        "pcap" => {
            settings.pcap = Some(text.into());
            settings.capture.format.get_or_insert(CaptureFormat::Pcap);
        }
        "log" => settings.log = text.parse()?,
        _ => unreachable!("{field} is not in VARIABLES"),
    }
    Ok(())
}

fn parse_list<T>(text: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Vec<T>, String> {
    let items = text.split(',').map(str::trim);
    items.filter(|item| !item.is_empty()).map(parse).collect()
}

fn parse_bool(text: &str) -> Result<bool, String> {
    match &*text.to_lowercase() {
        "true" | "yes" | "1" => Ok(true),
        "false" | "no" | "0" => Ok(false),
        _ => Err(format!("{text:?} is neither true nor false")),
    }
}

/// Parses `[export] KEY=value [# comment]`, where the value may be quoted. Returns `None` for a
/// blank line or a comment.
fn parse_line(line: &str) -> Result<Option<(&str, &str)>, &'static str> {
    let line = line.trim();
    if line.is_empty() || line.starts_with('#') {
        return Ok(None);
    }
    let exported = line.strip_prefix("export");
    let exported = exported.filter(|rest| rest.starts_with(char::is_whitespace));
    let (key, rest) = (exported.unwrap_or(line).split_once('=')).ok_or("expected KEY=value")?;
    let value = match rest.trim_start().split_at_checked(1) {
        Some((quote @ ("\"" | "'"), quoted)) => {
            let (value, after) = quoted.split_once(quote).ok_or("a quote is not closed")?;
            if !matches!(after.trim_start().chars().next(), None | Some('#')) {
                return Err("there is text after the closing quote");
            }
            value
        }
        // As in the shell, `#` starts a comment only after a space.
        _ => (rest.match_indices('#').map(|(at, _)| &rest[..at]))
            .find(|before| before.ends_with(char::is_whitespace))
            .unwrap_or(rest),
    };
    Ok(Some((key.trim(), value)))
}

/// Parses `eth0:TCP:22` or `eth0:ICMP`, optionally followed by `:` and a peer's address. Returns
/// the interface and the rule.
fn parse_port(text: &str) -> Result<(String, Rule), String> {
    let parts: Vec<_> = text.split(':').map(str::trim).collect();
    let [interface, protocol, rest @ ..] = &parts[..] else {
        return Err(format!("{text:?} is not like eth0:TCP:22 or eth0:ICMP"));
    };
    let has_port = [Protocol::TCP, Protocol::UDP].contains(&protocol.parse()?);
    let (ports, peer) = match rest {
        [port, peer @ ..] if has_port => (format!("{protocol}:{port}"), peer),
        peer => (protocol.to_string(), peer),
    };
    let mut rule = Rule::parse_for_any_peer(&ports)?;
    if !peer.is_empty() {
        let peer = peer.join(":");
        let address = peer.parse().ok().filter(|ip: &IpAddr| !ip.is_unspecified());
        let address = address.ok_or_else(|| format!("{peer:?} is not a peer's address"))?;
        rule.remote = Some(address.into());
    }
    Ok((interface.to_string(), rule))
}
