//! A map from port ranges to values. A range takes one entry, however many ports it has.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;

use rangemap::RangeInclusiveMap;
use usnet_control::{Claim, Port, Remote};

/// The same claim on each port of a range, or a claim on a whole protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PortRange {
    /// The claim on the first port.
    pub first: Claim,
    /// The last port, if there is more than one.
    pub last: Option<u16>,
}

impl PortRange {
    /// `claim` on each of `ports`. A claim on a whole protocol ignores `ports`.
    pub fn new(claim: Claim, ports: &RangeInclusive<u16>) -> Self {
        let port = claim.port.and(Some(*ports.start()));
        Self {
            first: Claim { port, ..claim },
            last: port.and(Some(*ports.end())).filter(|_| ports.len() > 1),
        }
    }

    /// The ports. A whole protocol is represented as port 0, which cannot be claimed.
    pub fn ports(&self) -> RangeInclusive<u16> {
        let first = self.first.port.unwrap_or(0);
        first..=self.last.unwrap_or(first)
    }

    /// The local address with the ports, as in `[::]:80-89`.
    pub fn local(&self) -> String {
        let first = Remote {
            address: self.first.address.into(),
            port: self.first.port,
        };
        match self.last {
            Some(last) => format!("{first}-{last}"),
            None => first.to_string(),
        }
    }

    /// The claim with its port zeroed. Only ranges with equal keys can overlap.
    fn key(&self) -> Claim {
        let port = self.first.port.and(Some(0));
        Claim { port, ..self.first }
    }
}

impl From<Claim> for PortRange {
    fn from(first: Claim) -> Self {
        Self { first, last: None }
    }
}

impl From<&Port> for PortRange {
    fn from(port: &Port) -> Self {
        let (first, last) = (port.claim, port.last_port);
        Self { first, last }
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.first.protocol, self.local())?;
        (self.first.remote).map_or(Ok(()), |remote| write!(f, " from {remote}"))
    }
}

/// Ranges overlap only if they have the same protocol, address and peers. Adjacent ranges with
/// equal values are merged.
#[derive(Clone, Debug)]
pub struct PortMap<T: Clone + Eq>(BTreeMap<Claim, RangeInclusiveMap<u16, T>>);

impl<T: Clone + Eq> Default for PortMap<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Clone + Eq> PortMap<T> {
    /// Maps each port of `range` to `value`, replacing any earlier value.
    pub fn insert(&mut self, range: PortRange, value: T) {
        let ranges = self.0.entry(range.key()).or_default();
        ranges.insert(range.ports(), value);
    }

    pub(crate) fn remove(&mut self, range: PortRange) {
        if let Some(ranges) = self.0.get_mut(&range.key()) {
            ranges.remove(range.ports());
        }
    }

    /// The range that includes `claim`.
    pub(crate) fn get(&self, claim: Claim) -> Option<(PortRange, &T)> {
        self.overlapping(claim.into()).next()
    }

    /// The ranges that have a port in common with `range`.
    pub(crate) fn overlapping(&self, range: PortRange) -> impl Iterator<Item = (PortRange, &T)> {
        let ranges = self.0.get(&range.key()).into_iter();
        ranges
            .flat_map(move |ranges| ranges.overlapping(range.ports()))
            .map(move |(ports, value)| (PortRange::new(range.first, ports), value))
    }

    /// Ranges with the same protocol, address and peers are yielded consecutively.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (PortRange, &T)> {
        self.0.iter().flat_map(|(&key, ranges)| {
            let ranges = ranges.iter();
            ranges.map(move |(ports, value)| (PortRange::new(key, ports), value))
        })
    }
}
