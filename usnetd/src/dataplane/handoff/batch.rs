//! A batch of frames that one worker hands to another.
//!
//! The cost of a hand-off is the cache lines that move between the two cores. Short frames are
//! therefore copied into one contiguous buffer, and their own buffers stay in the sender's cache. A
//! long frame moves with its buffer, and the receiver returns an empty buffer in exchange, so that the
//! sender's pool does not run out.

use std::{mem, slice};

use usnet_packet::{Frame, Offload, Pool};

use crate::dataplane::meta::LinkRef;
use crate::switch::EndpointMac;

/// The longest frame that is copied.
const MAX_COPIED_LEN: usize = 256;

/// What the receiving worker is to do with a frame.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Message {
    /// Classify the frame, which came from the header's link.
    Classify,
    /// Send the frame on this queue of the header's link.
    Transmit(u32),
    /// Record an endpoint's own MAC address. The frame is empty.
    AddMac(EndpointMac),
    /// The frame's bytes are a [`FirewallEvent`](crate::switch::FirewallEvent) in postcard's format.
    FirewallEvent,
}

pub(in crate::dataplane) type Header = (Message, LinkRef);

#[derive(Default)]
pub(crate) struct HandoffBatch {
    /// Each header, with the number of consecutive frames that it applies to.
    headers: Vec<(Header, usize)>,
    /// Each frame's length and offload state.
    frames: Vec<(u32, Offload)>,
    copied: Vec<u8>,
    moved: Vec<Frame>,
    /// The total capacity of the frames' buffers.
    bytes: usize,
}

impl HandoffBatch {
    pub(super) fn is_empty(&self) -> bool {
        self.headers.is_empty()
    }

    #[inline(always)]
    pub(super) fn push(&mut self, header: Header, frame: Frame, pool: &mut Pool) {
        match self.headers.last_mut() {
            Some((last, count)) if *last == header => *count += 1,
            _ => self.headers.push((header, 1)),
        }
        self.bytes += frame.capacity();
        self.frames.push((frame.len() as u32, frame.offload));
        if frame.len() > MAX_COPIED_LEN {
            return self.moved.push(frame);
        }
        self.copied.extend_from_slice(&frame);
        pool.recycle(frame);
    }

    pub(crate) fn reader(&mut self) -> Reader<'_> {
        Reader {
            headers: self.headers.iter(),
            frames: self.frames.iter(),
            copied: &self.copied,
            moved: self.moved.iter_mut(),
        }
    }

    /// Empties a returned batch for reuse. Returns how many bytes of buffers it had stood for.
    pub(super) fn clear(&mut self, pool: &mut Pool) -> usize {
        self.headers.clear();
        self.frames.clear();
        self.copied.clear();
        self.moved.drain(..).for_each(|spare| pool.recycle(spare));
        mem::take(&mut self.bytes)
    }
}

/// Takes the frames out of a batch.
pub(crate) struct Reader<'a> {
    headers: slice::Iter<'a, (Header, usize)>,
    frames: slice::Iter<'a, (u32, Offload)>,
    copied: &'a [u8],
    moved: slice::IterMut<'a, Frame>,
}

impl Reader<'_> {
    /// Returns the next header, and appends its frames to `frames`.
    #[inline]
    pub(in crate::dataplane) fn read(
        &mut self,
        frames: &mut Vec<Frame>,
        pool: &mut Pool,
    ) -> Option<Header> {
        let &(header, count) = self.headers.next()?;
        for &(len, offload) in self.frames.by_ref().take(count) {
            let (len, index) = (len as usize, frames.len());
            frames.resize_with(index + 1, || pool.take(len));
            let frame = &mut frames[index];
            if len > MAX_COPIED_LEN {
                mem::swap(frame, self.moved.next()?);
            } else {
                frame.copy_from_slice(self.copied.split_off(..len)?);
                frame.offload = offload;
            }
        }
        Some(header)
    }
}
