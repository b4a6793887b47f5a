//! An IP fragment (RFC 791 §2.3, RFC 8200 §4.5).

use std::net::IpAddr;
use std::ops::Range;

/// A fragment whose IP headers are valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fragment {
    /// The datagram that the fragment belongs to.
    pub datagram: DatagramId,
    /// The protocol of the datagram's payload: IPv6's "next header".
    pub protocol: u8,
    /// The fragment's offset in the datagram's payload, in bytes.
    pub offset: u16,
    /// The "more fragments" flag.
    pub more: bool,
    pub(super) start: u16,
    pub(super) len: u16,
}

/// What the fragments of one datagram have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DatagramId {
    /// The sender's address.
    pub source: IpAddr,
    /// The receiver's address.
    pub destination: IpAddr,
    /// The IP identification. For IPv4, the upper 16 bits are the protocol.
    pub identification: u32,
}

impl Fragment {
    /// Where the fragment's payload lies in the frame.
    pub fn payload(&self) -> Range<usize> {
        let start = usize::from(self.start);
        start..start + usize::from(self.len)
    }
}
