//! A piece of an IP datagram (RFC 791 §2.3, RFC 8200 §4.5).

use std::net::IpAddr;
use std::ops::Range;

/// A fragment whose own headers are sound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fragment {
    /// Which datagram it belongs to.
    pub datagram: Datagram,
    /// The number of the header that the datagram's payload starts with.
    pub protocol: u8,
    /// Where in that payload its bytes belong.
    pub offset: u16,
    /// Whether bytes follow its own.
    pub more: bool,
    pub(super) start: u16,
    pub(super) len: u16,
}

/// What the fragments of one datagram have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Datagram {
    /// The sender's address.
    pub source: IpAddr,
    /// The receiver's address.
    pub destination: IpAddr,
    /// The sender's number for it; in IPv4, with the protocol above that.
    pub identification: u32,
}

impl Fragment {
    /// Where its bytes lie in the frame.
    pub fn payload(&self) -> Range<usize> {
        let start = usize::from(self.start);
        start..start + usize::from(self.len)
    }
}
