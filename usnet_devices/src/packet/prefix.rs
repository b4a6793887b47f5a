//! A range of addresses in CIDR notation.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The addresses that share their leading bits with one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Prefix {
    first: IpAddr,
    bits: u8,
}

/// `address` with all bits after the leading `bits` set or cleared.
fn fill(address: IpAddr, bits: u8, ones: bool) -> IpAddr {
    match address {
        IpAddr::V4(address) => {
            let rest = u32::MAX.checked_shr(bits.into()).unwrap_or(0);
            IpAddr::V4((address.to_bits() & !rest | if ones { rest } else { 0 }).into())
        }
        IpAddr::V6(address) => {
            let rest = u128::MAX.checked_shr(bits.into()).unwrap_or(0);
            IpAddr::V6((address.to_bits() & !rest | if ones { rest } else { 0 }).into())
        }
    }
}

impl Prefix {
    /// The range around `address`. More bits than it has mean all of them.
    #[inline]
    pub fn new(address: IpAddr, bits: u8) -> Self {
        Self {
            first: fill(address, bits, false),
            bits: bits.min(if address.is_ipv4() { 32 } else { 128 }),
        }
    }

    /// Its lowest address.
    pub fn first(self) -> IpAddr {
        self.first
    }

    /// Its highest address.
    pub fn last(self) -> IpAddr {
        fill(self.first, self.bits, true)
    }

    /// How many leading bits its addresses share.
    pub fn bits(self) -> u8 {
        self.bits
    }

    /// Whether it has just one address.
    pub fn is_single(self) -> bool {
        self.first == self.last()
    }

    /// Whether `address` is in it.
    pub fn contains(self, address: IpAddr) -> bool {
        fill(address, self.bits, false) == self.first
    }
}

impl From<IpAddr> for Prefix {
    #[inline]
    fn from(address: IpAddr) -> Self {
        Self::new(address, u8::MAX)
    }
}

impl FromStr for Prefix {
    type Err = String;

    /// A bare address stands for itself.
    fn from_str(text: &str) -> Result<Self, String> {
        let (address, bits) = text
            .split_once('/')
            .map_or((text, None), |(address, bits)| (address, Some(bits)));
        let address: IpAddr = address.trim().parse().map_err(|_| {
            format!("{text:?} is not an address or a prefix, such as 198.51.100.0/24")
        })?;
        let most = Self::from(address).bits;
        let bits = bits.map_or(Some(most), |bits| bits.trim().parse().ok());
        let bits = bits
            .filter(|&bits| bits <= most)
            .ok_or_else(|| format!("{text:?}: the length of the prefix must be 0 to {most}"))?;
        // Whoever writes 198.51.100.7/24 may mean the one host.
        let prefix = Self::new(address, bits);
        if prefix.first != address {
            return Err(format!(
                "{text:?} has bits set beyond its prefix; write {prefix} or {address}"
            ));
        }
        Ok(prefix)
    }
}

impl TryFrom<String> for Prefix {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Prefix> for String {
    fn from(prefix: Prefix) -> Self {
        prefix.to_string()
    }
}

impl fmt::Display for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.is_single() {
            true => self.first.fmt(f),
            false => write!(f, "{}/{}", self.first, self.bits),
        }
    }
}
