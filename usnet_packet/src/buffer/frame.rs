//! An Ethernet frame in a buffer with one owner, and its checksum and segmentation state.

use std::num::NonZeroU16;
use std::ops::{Deref, DerefMut};

#[cfg(feature = "netmap")]
use usnet_sys::netmap::OwnedBuffer;

/// The longest frame: an Ethernet header, one VLAN tag, and an IPv6 packet of the greatest length.
pub const MAX_FRAME_LEN: usize = 14 + 4 + 40 + 65_535;

/// An Ethernet frame without its frame check sequence.
///
/// It cannot be cloned, and only a [`Pool`](crate::Pool) makes one. Moving the value passes on the
/// buffer.
// With this field order the compiler moves a frame in whole words, even inside an `Option`.
// Otherwise one field is written in two halves and read as one, which stalls store forwarding.
#[repr(C)]
#[derive(derive_more::Debug)]
#[debug("Frame({len} bytes, {offload:?})")]
pub struct Frame {
    pub(crate) buffer: Buffer,
    pub(crate) len: usize,
    /// Whether the checksum is complete, and whether the frame still has to be segmented.
    pub offload: Offload,
}

pub(crate) enum Buffer {
    Heap(Box<[u8]>),
    /// Taken out of a netmap ring, to be put into another without a copy.
    #[cfg(feature = "netmap")]
    Netmap(OwnedBuffer),
}

impl Frame {
    /// The size of the frame's buffer.
    #[doc(hidden)]
    #[inline]
    pub fn capacity(&self) -> usize {
        match &self.buffer {
            Buffer::Heap(bytes) => bytes.len(),
            #[cfg(feature = "netmap")]
            Buffer::Netmap(buffer) => buffer.bytes().len(),
        }
    }

    /// The frame's buffer, if it belongs to netmap.
    #[cfg(feature = "netmap")]
    #[doc(hidden)]
    #[inline]
    pub fn netmap_buffer(&mut self) -> Option<&mut OwnedBuffer> {
        match &mut self.buffer {
            Buffer::Heap(_) => None,
            Buffer::Netmap(buffer) => Some(buffer),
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
            Buffer::Netmap(buffer) => &buffer.bytes()[..self.len],
        }
    }
}

impl DerefMut for Frame {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.buffer {
            Buffer::Heap(bytes) => &mut bytes[..self.len],
            #[cfg(feature = "netmap")]
            Buffer::Netmap(buffer) => &mut buffer.bytes_mut()[..self.len],
        }
    }
}

/// The state of a frame's transport checksum, and whether the frame still has to be segmented.
///
/// The offsets come from the frame's sender, so every use checks them against the frame's length.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Offload {
    /// The checksum is filled in, and nobody has checked it.
    #[default]
    Unverified,
    /// The checksum is filled in, and the device has verified it.
    Verified,
    /// The checksum field holds only the sum of the pseudo-header, as with Linux's
    /// `CHECKSUM_PARTIAL`. The frame has not crossed a wire.
    Partial(TransportChecksum),
    /// As `Partial`, and the payload still has to be cut into segments of the given size (GSO).
    Segments(TransportChecksum, NonZeroU16),
    /// As `Unverified`, for a datagram that was reassembled from fragments and may exceed the MTU.
    /// No queue carries this state: [`fit`](crate::offload::fit()) replaces it.
    Reassembled {
        /// The largest IP packet to fragment it into. With `None`, it stays whole on a link that
        /// takes large segments.
        size: Option<NonZeroU16>,
        /// The IP identification for the new fragments.
        identification: u32,
    },
}

/// Where the checksummed bytes of a frame start, and where the result goes.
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
