//! One Ethernet frame in a buffer with one owner, and the work that is still to be done on it.

use std::fmt;
use std::num::NonZeroU16;
use std::ops::{Deref, DerefMut};

#[cfg(feature = "netmap")]
use usnet_sys::netmap::Loan;

/// The longest frame: an Ethernet header, one VLAN tag, and an IPv6 packet of the greatest length.
pub const MAX_FRAME_LEN: usize = 14 + 4 + 40 + 65_535;

/// An Ethernet frame without its check sequence.
///
/// It cannot be cloned, and only a [`Pool`](crate::Pool) makes one. Whoever holds the value holds
/// the buffer, and passes it on by moving it.
// In this order a frame moves in whole words even inside an `Option`. Otherwise a field is read
// back from two halves, and the processor stalls.
#[repr(C)]
pub struct Frame {
    pub(crate) buffer: Buffer,
    pub(crate) len: usize,
    /// What has been checked, or is left for a later link to do.
    pub offload: Offload,
}

pub(crate) enum Buffer {
    Heap(Box<[u8]>),
    /// Taken out of a netmap ring, to be put into another without a copy.
    #[cfg(feature = "netmap")]
    Netmap(Loan),
}

impl Frame {
    /// The size of its buffer.
    #[doc(hidden)]
    #[inline]
    pub fn capacity(&self) -> usize {
        match &self.buffer {
            Buffer::Heap(bytes) => bytes.len(),
            #[cfg(feature = "netmap")]
            Buffer::Netmap(loan) => loan.bytes().len(),
        }
    }

    /// Its buffer, if that is one of netmap's.
    #[cfg(feature = "netmap")]
    #[doc(hidden)]
    #[inline]
    pub fn netmap_buffer(&mut self) -> Option<&mut Loan> {
        match &mut self.buffer {
            Buffer::Heap(_) => None,
            Buffer::Netmap(loan) => Some(loan),
        }
    }

    /// Cuts the frame to at most `len` bytes.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }
}

impl Deref for Frame {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.buffer {
            Buffer::Heap(bytes) => &bytes[..self.len],
            #[cfg(feature = "netmap")]
            Buffer::Netmap(loan) => &loan.bytes()[..self.len],
        }
    }
}

impl DerefMut for Frame {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.buffer {
            Buffer::Heap(bytes) => &mut bytes[..self.len],
            #[cfg(feature = "netmap")]
            Buffer::Netmap(loan) => &mut loan.bytes_mut()[..self.len],
        }
    }
}

impl fmt::Debug for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Frame({} bytes, {:?})", self.len, self.offload)
    }
}

/// The state of a frame's transport checksum, and whether it is still to be cut into segments.
///
/// The offsets come from whoever sent the frame, so every use checks them against its length.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Offload {
    /// The checksum is filled in, and nobody has checked it.
    #[default]
    Unverified,
    /// The checksum is filled in, and the device found it right.
    Verified,
    /// The checksum field holds only the sum of the pseudo-header. The frame never crossed a wire.
    Partial(TransportChecksum),
    /// As `Partial`, and the payload is to be cut into pieces of the given size.
    Segments(TransportChecksum, NonZeroU16),
    /// As `Unverified`, and the datagram was put together from fragments, so it may be longer than
    /// the MTU. No queue carries this: [`fit`](crate::offload::fit) sees to it.
    Reassembled {
        /// The longest IP packet to cut it into. Without one, it stays whole where a link can take
        /// large segments.
        size: Option<NonZeroU16>,
        /// What its fragments will be known by.
        identification: u32,
    },
}

/// Where an unfinished checksum starts and where it belongs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TransportChecksum {
    /// The offset of the transport header in the frame.
    pub start: u16,
    /// The offset of the checksum field in the transport header.
    pub field: u16,
}

impl TransportChecksum {
    /// The offset of TCP's checksum field.
    pub const TCP_FIELD: u16 = 16;
    /// The offset of UDP's checksum field.
    pub const UDP_FIELD: u16 = 6;

    /// The offset of the checksum field in the frame.
    #[doc(hidden)]
    pub fn position(self) -> usize {
        usize::from(self.start) + usize::from(self.field)
    }
}
