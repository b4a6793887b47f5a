//! The types of the settings' values, and the adapters with which clap and serde share one parser
//! for each value and one set of defaults.

use std::fmt::Display;
use std::str::FromStr;

use clap::{Args, Command, ValueEnum};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use usnet_packet::{Cidr, Mac, parse_mac};

use crate::log;
use crate::permits::{Grantee, Permit, Rule};
use crate::switch::MAX_WORKERS;

/// The value of `--backend`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum BackendChoice {
    /// packet, or netmap if the settings use its pipes
    Auto,
    /// netmap, with its host rings
    Netmap,
    /// AF_XDP, on every queue
    Xdp,
    /// AF_PACKET, on any Ethernet interface
    Packet,
    /// A macvtap in passthru mode; the addresses and routes move to a TAP while usnetd runs
    Macvtap,
    /// Our own driver for virtio-net, which needs an IOMMU; if usnetd is killed, the host is offline
    Virtio,
}

/// The value of `--on-crash`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum OnCrash {
    /// A BPF filter passes only what --allow-kernel opens, and the kernel's own connections;
    /// services' connections wait for the next daemon
    #[default]
    Shield,
    /// The kernel gets all traffic, unfiltered
    Open,
    /// No traffic passes until the next start or --release; all connections wait
    Closed,
}

/// The value of `--workers`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WorkerCount {
    /// One for each NIC queue, but no more than there are CPUs.
    Auto,
    Count(usize),
}

impl FromStr for WorkerCount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = || format!("{text:?} is neither auto nor a number from 1 to {MAX_WORKERS}");
        match text.trim().parse() {
            Ok(count @ 1..=MAX_WORKERS) => Ok(Self::Count(count)),
            _ if text.trim().eq_ignore_ascii_case("auto") => Ok(Self::Auto),
            _ => Err(wrong()),
        }
    }
}

/// A name that Linux would accept for an interface.
#[derive(Clone, Debug)]
pub(super) struct InterfaceName(pub(super) String);

impl FromStr for InterfaceName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim();
        let is_forbidden = |c: char| c.is_whitespace() || "/:".contains(c);
        if !(1..libc::IFNAMSIZ).contains(&name.len()) || name.contains(is_forbidden) {
            let expected = "1 to 15 bytes, with no space, slash or colon";
            return Err(format!("{name:?} is not an interface's name: {expected}"));
        }
        Ok(Self(name.into()))
    }
}

/// Parses a value of `--allow-kernel`, which applies to all interfaces.
impl FromStr for Permit {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(Self::configured(text.parse()?, None, Grantee::Kernel))
    }
}

/// A value of `--relay`, which applies to all interfaces.
#[derive(Clone, Debug)]
pub(super) struct RelayRule(pub(super) Permit);

impl FromStr for RelayRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let permit =
            Permit::configured(Rule::parse_with_optional_ports(text)?, None, Grantee::Relay);
        permit.validate().map(|()| Self(permit))
    }
}

/// A value of `--allow-address`: addresses that a user's endpoints may use as their own.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct UserAddresses {
    pub(super) user: String,
    pub(super) addresses: Cidr,
}

impl FromStr for UserAddresses {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let split = text.rsplit_once('@').filter(|(user, _)| !user.is_empty());
        let (user, addresses) =
            split.ok_or("expected a user and addresses, as in web@198.51.100.80")?;
        let (user, addresses) = (user.trim().into(), trimmed(addresses)?);
        Ok(Self { user, addresses })
    }
}

/// A unicast Ethernet address.
#[derive(Clone, Debug)]
pub(super) struct MacAddress(pub(super) Mac);

impl FromStr for MacAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse_mac(text).map(Self)
    }
}

/// A valid argument for [`log::set_filter`].
#[derive(Clone, Debug)]
pub(super) struct LogFilter(pub(super) String);

impl FromStr for LogFilter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        log::parse_filter(text).map(Self)
    }
}

/// The settings that an empty command line gives, ignoring the environment.
pub(super) fn defaults<T: Args>() -> T {
    let command = T::augment_args(Command::new("usnetd")).mut_args(|option| option.env(None));
    T::from_arg_matches(&command.get_matches_from(["usnetd"])).expect("no setting is required")
}

/// Parses a value that may have spaces around it, as in a comma-separated list.
pub(super) fn trimmed<T: FromStr<Err: Display>>(text: &str) -> Result<T, String> {
    let value = text.trim().parse();
    value.map_err(|error: T::Err| error.to_string())
}

/// Deserialises a string with [`FromStr`].
pub(super) fn one<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
    input: D,
) -> Result<T, D::Error> {
    trimmed(&String::deserialize(input)?).map_err(Error::custom)
}

/// Deserialises an array of strings with [`FromStr`].
pub(super) fn list<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
    input: D,
) -> Result<Vec<T>, D::Error> {
    // Each element is parsed in its own `Deserialize`, so that an error has the element's line.
    #[derive(Deserialize)]
    struct Element<T: FromStr<Err: Display>>(#[serde(deserialize_with = "one")] T);

    let elements = Vec::<Element<T>>::deserialize(input)?;
    Ok(elements.into_iter().map(|element| element.0).collect())
}

/// Deserialises the name of an enum's variant, ignoring case.
pub(super) fn choice<'de, D: Deserializer<'de>, T: ValueEnum>(input: D) -> Result<T, D::Error> {
    let text = String::deserialize(input)?;
    T::from_str(&text, true).map_err(|_| {
        let choices = T::value_variants().iter().filter_map(T::to_possible_value);
        let names = Vec::from_iter(choices.map(|choice| choice.get_name().to_owned()));
        Error::custom(format!("{text:?} is none of {}", names.join(", ")))
    })
}
