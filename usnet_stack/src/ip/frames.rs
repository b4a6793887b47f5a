//! Builds the frames for TCP segments and UDP datagrams, all but their Ethernet headers.

use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroU16;

use usnet_packet::{
    ETHERNET_HEADER_LEN, Frame, Offload, Pool, TransportChecksum, Tuple, checksum, ip_header_len,
    protocol,
};

use crate::ingress::UDP_HEADER_LEN;
use crate::options::IpSettings;
use crate::segment::{self, Header};

/// A TCP segment to be sent.
pub struct OutgoingSegment<'a> {
    pub(crate) header: &'a Header,
    /// In two parts, since it comes from a ring buffer.
    pub(crate) payload: [&'a [u8]; 2],
    /// A longer payload is split into segments of this size, as late as possible.
    pub(crate) mss: usize,
    pub(crate) is_retransmission: bool,
    pub(crate) settings: IpSettings,
}

impl<'a> OutgoingSegment<'a> {
    /// A segment without payload.
    #[inline]
    pub(crate) fn empty(header: &'a Header, settings: IpSettings) -> Self {
        Self {
            header,
            payload: [&[], &[]],
            mss: 0,
            is_retransmission: false,
            settings,
        }
    }

    /// How many segments it is on the wire.
    #[inline]
    pub(crate) fn count(&self) -> u64 {
        match self.payload[0].len() + self.payload[1].len() {
            len if len <= self.mss => 1,
            len => len.div_ceil(self.mss.max(1)) as u64,
        }
    }

    /// The checksum and the segmentation are left as offloads.
    pub(crate) fn to_frame(&self, tuple: &Tuple, mtu: usize, pool: &mut Pool) -> SplitFrame<'a> {
        let [first, second] = self.payload;
        let start = ETHERNET_HEADER_LEN + ip_header_len(tuple.local);
        let (headers_len, len) = (start + self.header.header_len(), first.len() + second.len());
        let mut frame = pool.take(headers_len + len);
        let packet = &mut frame[ETHERNET_HEADER_LEN..];
        segment::write_headers(tuple, self.settings, self.header, packet);

        let place = TransportChecksum {
            start: start as u16,
            field: TransportChecksum::TCP_FIELD,
        };
        let tcp_len = (frame.len() - start) as u16;
        let partial = checksum::pseudo_header(tuple.local, tuple.remote, protocol::TCP, tcp_len);
        frame[start + usize::from(place.field)..][..2].copy_from_slice(&partial.to_be_bytes());
        // The MTU may have fallen since the MSS was agreed.
        let mss = (self.mss).min((ETHERNET_HEADER_LEN + mtu).saturating_sub(headers_len));
        let split = NonZeroU16::new(mss as u16).filter(|_| len > mss);
        frame.offload = split.map_or(Offload::Partial(place), |mss| Offload::Segments(place, mss));
        let payload = self.payload;
        SplitFrame { frame, payload }
    }
}

/// A frame whose payload is still in the send buffer, so that a queue can copy it from there.
pub(crate) struct SplitFrame<'a> {
    /// The headers, followed by room for the payload. That room holds old bytes until [`Self::join`].
    frame: Frame,
    payload: [&'a [u8]; 2],
}

impl From<Frame> for SplitFrame<'_> {
    fn from(frame: Frame) -> Self {
        let payload = [&[][..]; 2];
        Self { frame, payload }
    }
}

impl SplitFrame<'_> {
    fn headers_len(&self) -> usize {
        self.frame.len() - self.payload[0].len() - self.payload[1].len()
    }

    pub(crate) fn headers_mut(&mut self) -> &mut [u8] {
        let len = self.headers_len();
        &mut self.frame[..len]
    }

    /// The headers, the payload's two parts and the offload, if the frame needs TCP segmentation (TSO).
    pub(super) fn parts(&self) -> Option<([&[u8]; 3], Offload)> {
        let ([first, second], offload) = (self.payload, self.frame.offload);
        let parts = [&self.frame[..self.headers_len()], first, second];
        matches!(offload, Offload::Segments(..)).then_some((parts, offload))
    }

    pub(super) fn recycle(self, pool: &mut Pool) {
        pool.recycle(self.frame);
    }

    /// Copies the payload in.
    #[inline]
    pub(crate) fn join(mut self) -> Frame {
        let (start, [first, second]) = (self.headers_len(), self.payload);
        let (front, back) = self.frame[start..].split_at_mut(first.len());
        front.copy_from_slice(first);
        back.copy_from_slice(second);
        self.frame
    }
}

/// Builds UDP frames, and marks for fragmentation those that exceed the path MTU.
#[derive(Default)]
pub(super) struct DatagramBuilder {
    /// A fragment's identification is this plus a keyed hash of its destination (RFC 7739 §5.3).
    counter: u32,
    key: RandomState,
}

impl DatagramBuilder {
    pub(super) fn build(
        &mut self,
        tuple: &Tuple,
        settings: IpSettings,
        payload: &[u8],
        mtu: usize,
        pool: &mut Pool,
    ) -> Frame {
        let start = ETHERNET_HEADER_LEN + ip_header_len(tuple.local);
        let len = (UDP_HEADER_LEN + payload.len()) as u16;
        let mut frame = pool.take(start + usize::from(len));
        segment::write_ip_header(tuple, settings, &mut frame[ETHERNET_HEADER_LEN..]);
        let partial = checksum::pseudo_header(tuple.local, tuple.remote, protocol::UDP, len);
        let header = [tuple.local_port, tuple.remote_port, len, partial].map(u16::to_be_bytes);
        frame[start..][..UDP_HEADER_LEN].copy_from_slice(header.as_flattened());
        frame[start + UDP_HEADER_LEN..].copy_from_slice(payload);

        frame.offload = if frame.len() <= ETHERNET_HEADER_LEN + mtu {
            let (start, field) = (start as u16, TransportChecksum::UDP_FIELD);
            Offload::Partial(TransportChecksum { start, field })
        } else {
            // A zero would mean that there is no checksum (RFC 768).
            let sum = NonZeroU16::new(!checksum::sum(&frame[start..])).unwrap_or(NonZeroU16::MAX);
            frame[start + 6..][..2].copy_from_slice(&sum.get().to_be_bytes());
            self.counter = self.counter.wrapping_add(1);
            Offload::Reassembled {
                size: NonZeroU16::new(mtu.min(0xffff) as u16),
                identification: (self.counter).wrapping_add(self.key.hash_one(tuple.remote) as u32),
            }
        };
        frame
    }
}
