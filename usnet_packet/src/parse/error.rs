//! The reasons for which the parser refuses a frame.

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

impl From<smoltcp::wire::Error> for ParseError {
    fn from(_: smoltcp::wire::Error) -> Self {
        Self::Malformed
    }
}
