//! The frames that one worker hands to another at a time.
//!
//! What costs is each cache line that moves between their cores. So short frames are copied side by
//! side, and their buffers stay where they are warm. A long one travels in its own buffer, and the sack
//! comes back with a spare one for it, so that no worker's pool runs dry.

use usnet_packet::{Frame, Offload, Pool};

use super::outlet::Lane;
use crate::switch::{EndpointMac, Link};

/// The longest frame that is copied.
const SHORT: usize = 256;

/// What the other worker is to do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Errand {
    /// Judge the frame, which has come from the label's link.
    Judge,
    /// Send it to that link, on the queue with this number.
    Send(u32),
    /// Take note.
    Learn(EndpointMac),
    /// Give the switch the [notice](crate::switch::FirewallEvent) that the frame's bytes encode.
    Note,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Label {
    pub(super) errand: Errand,
    pub(super) lane: Lane,
    pub(super) link: Link,
    /// That of the link, so that nothing is taken for a later endpoint with the same number.
    pub(super) generation: u32,
}

#[derive(Default)]
pub(super) struct Sack {
    /// Each with the number of frames in a row that it is for.
    labels: Vec<(Label, usize)>,
    /// Each frame's length and state.
    frames: Vec<(u32, Offload)>,
    short: Vec<u8>,
    long: Vec<Frame>,
}

impl Sack {
    pub(super) fn is_empty(&self) -> bool {
        self.labels.is_empty()
    }

    #[inline(always)]
    pub(super) fn pack(&mut self, label: Label, frame: Frame, pool: &mut Pool) {
        match self.labels.last_mut() {
            Some((last, count)) if *last == label => *count += 1,
            _ => self.labels.push((label, 1)),
        }
        self.frames.push((frame.len() as u32, frame.offload));
        if frame.len() > SHORT {
            return self.long.push(frame);
        }
        self.short.extend_from_slice(&frame);
        pool.recycle(frame);
    }

    /// Begins to take the frames out.
    pub(super) fn open(&mut self) -> Opened<'_> {
        Opened {
            labels: self.labels.iter(),
            frames: self.frames.iter(),
            short: &self.short,
            long: self.long.iter_mut(),
        }
    }

    /// Makes one that has come back ready to be packed again.
    pub(super) fn empty(&mut self, pool: &mut Pool) {
        self.labels.clear();
        self.frames.clear();
        self.short.clear();
        self.long.drain(..).for_each(|spare| pool.recycle(spare));
    }
}

pub(super) struct Opened<'a> {
    labels: std::slice::Iter<'a, (Label, usize)>,
    frames: std::slice::Iter<'a, (u32, Offload)>,
    short: &'a [u8],
    long: std::slice::IterMut<'a, Frame>,
}

impl Opened<'_> {
    /// Adds the next label's frames to `frames`.
    #[inline]
    pub(super) fn unpack(&mut self, frames: &mut Vec<Frame>, pool: &mut Pool) -> Option<Label> {
        let &(label, count) = self.labels.next()?;
        for &(len, offload) in self.frames.by_ref().take(count) {
            let (len, place) = (len as usize, frames.len());
            frames.resize_with(place + 1, || pool.take(len));
            let frame = &mut frames[place];
            if len > SHORT {
                std::mem::swap(frame, self.long.next()?);
            } else {
                frame.copy_from_slice(self.short.split_off(..len)?);
                frame.offload = offload;
            }
        }
        Some(label)
    }
}
