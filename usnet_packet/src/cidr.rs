//! An address range as users write it: `198.51.100.0/24`, or a bare address for one host.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use derive_more::{Deref, From};
use ipnet::IpNet;

/// An [`IpNet`] with no host bits set. Unlike `IpNet`, it reads and prints a single host without a
/// prefix length, and refuses `198.51.100.7/24`, which could mean the host or the network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deref, From)]
#[from(IpAddr)]
pub struct Cidr(IpNet);

/// Makes serde write a type with its `Display`, and read it with its `FromStr`.
#[macro_export]
macro_rules! serde_as_text {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
                output.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                let text = <String as serde::Deserialize>::deserialize(input)?;
                text.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}

serde_as_text!(Cidr);

impl Cidr {
    /// The network that contains `address`. A prefix longer than the address means that one host.
    #[inline]
    pub fn new(address: IpAddr, prefix_len: u8) -> Self {
        Self(IpNet::new(address, prefix_len).map_or(address.into(), |net| net.trunc()))
    }

    /// Whether the range is a single address.
    pub fn is_single(self) -> bool {
        self.prefix_len() == self.max_prefix_len()
    }
}

/// Why a text is not a [`Cidr`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages explain the variants")]
pub enum CidrError {
    #[error("{text:?} is not an address or a prefix, such as 198.51.100.0/24")]
    Address { text: String },
    #[error("{text:?}: the length of the prefix must be 0 to {max}")]
    PrefixLength { text: String, max: u8 },
    #[error(
        "{text:?} has bits set beyond its prefix; write {} or {}",
        Cidr(.net.trunc()), .net.addr()
    )]
    HostBits { text: String, net: IpNet },
}

impl FromStr for Cidr {
    type Err = CidrError;

    fn from_str(text: &str) -> Result<Self, CidrError> {
        let (address, prefix_len) = text.split_once('/').unzip();
        let text = text.to_owned();
        let Ok(address) = address.unwrap_or(&text).trim().parse::<IpAddr>() else {
            return Err(CidrError::Address { text });
        };
        let max = IpNet::from(address).max_prefix_len();
        let prefix_len = prefix_len.map_or(Some(max), |len| len.trim().parse().ok());
        match prefix_len.and_then(|len| IpNet::new(address, len).ok()) {
            None => Err(CidrError::PrefixLength { text, max }),
            Some(net) if net != net.trunc() => Err(CidrError::HostBits { text, net }),
            Some(net) => Ok(Self(net)),
        }
    }
}

impl fmt::Display for Cidr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.is_single() {
            true => self.addr().fmt(f),
            false => self.0.fmt(f),
        }
    }
}
