//! The 2019 prototype's settings: variables, or `KEY=value` lines in a file.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;

use usnet_control::Protocol;

use super::rule::Rule;

/// Where the prototype's clients look for the daemon.
pub(super) const SOCKET: &str = "/run/usnetd.socket";

const KEYS: [&str; 9] = [
    "INTERFACES",
    "ALLOW_GID",
    "DEBUG_PORTS",
    "STATIC_PIPES",
    "ADD_MACS",
    "NO_HOST_RINGS",
    "NO_ZERO_COPY",
    "PCAP_LOG",
    "RUST_LOG",
];

/// The option that each of those stands for.
const OPTIONS: [&str; 9] = [
    "interfaces",
    "allow_group",
    "allow_kernel",
    "static_pipes",
    "macs",
    "no_host_rings",
    "no_zero_copy",
    "pcap",
    "log",
];

/// Whether a file is in the prototype's format, and not TOML.
pub(super) fn recognises(path: &Path, text: &str) -> bool {
    let is_its = |line: &str| match assignment(line.trim()) {
        Ok(Some((key, value))) => KEYS.contains(&key) && !value.trim_start().starts_with('['),
        _ => false,
    };
    let is_toml = |ending: &std::ffi::OsStr| ending.eq_ignore_ascii_case("toml");
    !path.extension().is_some_and(is_toml) && text.lines().any(is_its)
}

/// Each setting's value, and where it was found.
#[derive(Debug, Default)]
pub(super) struct Settings {
    values: BTreeMap<&'static str, (String, String)>,
    pub(super) warnings: Vec<String>,
}

impl Settings {
    /// The environment wins over the file.
    pub(super) fn read(
        file: Option<(&Path, &str)>,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, String> {
        let mut settings = Self::default();
        if let Some((path, text)) = file {
            for (number, line) in (1..).zip(text.lines().map(str::trim)) {
                let place = format!("{}:{number}", path.display());
                let Some((key, value)) =
                    assignment(line).map_err(|fault| format!("{place}: {fault}"))?
                else {
                    continue;
                };
                match KEYS.iter().find(|known| known.eq_ignore_ascii_case(key)) {
                    Some(key) => drop(
                        settings
                            .values
                            .insert(key, (value.into(), format!("{place}: {key}"))),
                    ),
                    // The prototype made every line a variable, so files hold others too.
                    None => settings
                        .warnings
                        .push(format!("{place}: ignoring the unknown key {key}")),
                }
            }
        }
        settings.values.extend(
            KEYS.iter()
                .filter_map(|&key| Some((key, (variable(key)?, key.into())))),
        );
        Ok(settings)
    }

    /// Where an option was given in the prototype's way, if it was.
    pub(super) fn place(&self, option: &str) -> Option<&str> {
        let (key, _) = KEYS.iter().zip(OPTIONS).find(|(_, its)| *its == option)?;
        let (value, place) = self.values.get(key)?;
        (!value.trim().is_empty()).then_some(place)
    }

    /// An empty value counts as none.
    pub(super) fn one<T>(
        &self,
        key: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, String> {
        let found = self
            .values
            .get(key)
            .filter(|(value, _)| !value.trim().is_empty());
        found
            .map(|(value, place)| parse(value.trim()).map_err(|fault| format!("{place}: {fault}")))
            .transpose()
    }

    pub(super) fn text(&self, key: &str) -> Result<Option<String>, String> {
        self.one(key, |text| Ok(text.into()))
    }

    pub(super) fn list<T>(
        &self,
        key: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Vec<T>, String> {
        let items = |text: &str| {
            text.split(',')
                .map(str::trim)
                .filter(|item| !item.is_empty())
                .map(&parse)
                .collect()
        };
        self.one(key, items).map(Option::unwrap_or_default)
    }

    pub(super) fn switch(&self, key: &str) -> Result<bool, String> {
        let parse = |text: &str| match &*text.to_lowercase() {
            "true" | "yes" | "1" => Ok(true),
            "false" | "no" | "0" => Ok(false),
            _ => Err(format!("{text:?} is neither true nor false")),
        };
        self.one(key, parse).map(Option::unwrap_or_default)
    }
}

/// `None` for a blank line or a comment.
fn assignment(line: &str) -> Result<Option<(&str, &str)>, &'static str> {
    if line.is_empty() || line.starts_with('#') {
        return Ok(None);
    }
    let line = line
        .strip_prefix("export")
        .filter(|rest| rest.starts_with(char::is_whitespace))
        .unwrap_or(line);
    let (key, rest) = line.split_once('=').ok_or("expected KEY=value")?;
    let value = match rest.trim_start().chars().next() {
        Some(quote @ ('"' | '\'')) => match rest.trim_start()[1..]
            .split_once(quote)
            .ok_or("a quote is not closed")?
        {
            (value, after)
                if after.trim_start().is_empty() || after.trim_start().starts_with('#') =>
            {
                value
            }
            _ => return Err("there is text after the closing quote"),
        },
        _ => {
            let comment = rest
                .match_indices('#')
                .find(|(at, _)| rest[..*at].ends_with(char::is_whitespace));
            &rest[..comment.map_or(rest.len(), |(at, _)| at)]
        }
    };
    Ok(Some((key.trim(), value)))
}

/// Reads `eth0:TCP:22` or `eth0:ICMP`, either perhaps followed by `:` and a peer's address.
pub(super) fn entry(text: &str) -> Result<(String, Rule), String> {
    let parts: Vec<_> = text.split(':').map(str::trim).collect();
    let [interface, protocol, rest @ ..] = &parts[..] else {
        return Err(format!("{text:?} is not like eth0:TCP:22 or eth0:ICMP"));
    };
    let with_port = [Protocol::TCP, Protocol::UDP].contains(&protocol.parse()?) && !rest.is_empty();
    let (mut rule, remote) = match with_port {
        true => (
            format!("{protocol}:{}", rest[0]).parse::<Rule>()?,
            &rest[1..],
        ),
        false => (protocol.parse()?, rest),
    };
    if !remote.is_empty() {
        let remote = remote.join(":");
        let address = remote
            .parse()
            .ok()
            .filter(|address: &IpAddr| !address.is_unspecified())
            .map(Into::into);
        rule.remote = Some(address.ok_or_else(|| format!("{remote:?} is not a peer's address"))?);
    }
    Ok(((*interface).into(), rule))
}
