//! What a capture is asked for, and how it went.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use usnet_packet::Cidr;

/// A link as the operator names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum LinkName {
    /// To the wire.
    Nic,
    /// To the kernel.
    Host,
    /// To the endpoint with this number.
    Endpoint(u16),
    /// Where the switch's own answers come from.
    Switch,
}

impl FromStr for LinkName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_lowercase().as_str() {
            "nic" | "wire" => Ok(Self::Nic),
            "host" | "kernel" => Ok(Self::Host),
            "switch" => Ok(Self::Switch),
            other => {
                let number = other.strip_prefix("endpoint").unwrap_or(other).trim();
                number.parse().map(Self::Endpoint).map_err(|_| {
                    format!("{text:?} is none of wire, kernel, switch and an endpoint's number")
                })
            }
        }
    }
}

impl fmt::Display for LinkName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nic => f.write_str("wire"),
            Self::Host => f.write_str("kernel"),
            Self::Endpoint(number) => write!(f, "endpoint {number}"),
            Self::Switch => f.write_str("switch"),
        }
    }
}

impl TryFrom<String> for LinkName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<LinkName> for String {
    fn from(link: LinkName) -> Self {
        link.to_string()
    }
}

/// Which frames are captured. A frame must match one entry of each list that has any.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Filter {
    /// The interfaces' names.
    pub interfaces: Vec<String>,
    /// It comes from one of these, or goes there.
    pub links: Vec<LinkName>,
    /// Its source or its destination is in one of these.
    pub hosts: Vec<Cidr>,
    /// The same for its ports.
    pub ports: Vec<u16>,
    /// Whether it must have been dropped.
    pub dropped: bool,
    /// How many bytes of each are kept, if not all.
    pub snap_length: Option<u32>,
}

/// What has become of the frames that a filter has matched.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CaptureCounts {
    /// Passed on to whoever writes them.
    pub written: u64,
    /// Left out, because that one did not keep up.
    pub lost: u64,
}

impl std::iter::Sum for CaptureCounts {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |all, part| Self {
            written: all.written + part.written,
            lost: all.lost + part.lost,
        })
    }
}
