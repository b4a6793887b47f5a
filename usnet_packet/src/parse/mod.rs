//! Parses and validates frames. Any byte may come from an attacker, so nothing here may panic.

pub(crate) mod dhcp;
pub(crate) mod icmp_error;
pub(crate) mod ip;
mod membership;
pub(crate) mod neighbour;
mod options;
pub(crate) mod packet;
pub(crate) mod transport;

/// Why a frame was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ParseError {
    /// A header is truncated, or its fields contradict each other or another header.
    Malformed,
    /// A checksum is wrong.
    Checksum,
    /// The frame has a VLAN tag.
    Vlan,
    /// The frame carries none of IP, ARP and EAPOL.
    Ethertype,
    /// The packet has a source route: an IPv4 option, or an IPv6 routing header.
    SourceRoute,
    /// The packet has an IPv4 or IPv6 option that we do not know.
    Options,
}

/// Refuses a frame as malformed unless `condition` holds.
#[inline]
pub(crate) fn ensure(condition: bool) -> Result<(), ParseError> {
    condition.then_some(()).ok_or(ParseError::Malformed)
}

impl From<smoltcp::wire::Error> for ParseError {
    fn from(_: smoltcp::wire::Error) -> Self {
        Self::Malformed
    }
}
