//! A capture's filter and counters, and the names of links.

use std::str::FromStr;

use derive_more::Display;
use serde::{Deserialize, Serialize};
use usnet_packet::{Cidr, serde_as_text};

/// One of the switch's links, by the name that usnetctl shows.
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, PartialOrd, Ord)]
pub enum LinkName {
    /// The NIC link, to and from the wire.
    #[display("wire")]
    Nic,
    /// The host link, to and from the kernel.
    #[display("kernel")]
    Host,
    /// The channel to the endpoint with this number.
    #[display("endpoint {_0}")]
    Endpoint(u16),
    /// The switch itself, as the source of its own replies.
    #[display("switch")]
    Switch,
}

serde_as_text!(LinkName);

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
