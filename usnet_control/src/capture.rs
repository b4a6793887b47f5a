//! A capture's filter and counters, and the names of links.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use usnet_packet::Cidr;

/// A link as the operator names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum LinkName {
    /// The NIC link, written `wire`.
    Nic,
    /// The host link, written `kernel`.
    Host,
    /// The channel to the endpoint with this number.
    Endpoint(u16),
    /// The switch itself, as the source of its own replies.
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

/// Which frames are captured. A frame must match one entry of every list that is not empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Filter {
    /// The interfaces' names.
    pub interfaces: Vec<String>,
    /// The link that the frame comes from or goes to.
    pub links: Vec<LinkName>,
    /// The frame's source or destination address.
    pub hosts: Vec<Cidr>,
    /// The frame's source or destination port.
    pub ports: Vec<u16>,
    /// Whether to capture only dropped frames.
    pub dropped: bool,
    /// How many bytes of each frame to keep. `None` keeps all.
    pub snap_length: Option<u32>,
}

/// Counts the frames that matched a filter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CaptureCounts {
    /// Frames that were passed to the capture's reader.
    pub written: u64,
    /// Frames that were skipped because the reader was too slow.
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
