//! The hand-off queues, which pass frames between workers in order, in batches and without locks.
//!
//! A worker hands a frame off if another worker owns its flow or its transmit queue. The receiver
//! returns each batch after use, and only then do its bytes stop counting against the sender's limit.
//!
//! The queue causes under a tenth of a hand-off's cost. A second parse and two copies cause the rest.

use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::sync::{Arc, mpsc};
use std::{mem, slice};

use usnet_packet::{Frame, Offload, Pool};
use usnet_sys::Notifier;

use super::meta::LinkRef;
use crate::switch::EndpointMac;

/// The most bytes of frame buffers in flight from one worker to another.
const MAX_IN_FLIGHT: usize = 8 << 20;
/// Extra room for messages that update the receiver's switch, since nobody retransmits those.
const RESERVE: usize = 1 << 20;
const MAX_SPARE_BATCHES: usize = 64;
/// Longer frames move with their buffers.
const MAX_COPIED_LEN: usize = 256;

/// What the receiving worker is to do with a frame.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Message {
    /// Classify the frame, which came from the header's link.
    Classify,
    /// Send the frame on this queue of the header's link.
    Transmit(u32),
    /// Record an endpoint's own MAC address. The frame is empty.
    AddMac(EndpointMac),
    /// The frame's bytes are a [`FirewallEvent`](crate::switch::FirewallEvent) in postcard's format.
    FirewallEvent,
}

pub(super) type Header = (Message, LinkRef);

/// The cost of a hand-off is the cache lines that move between the two cores. Short frames are
/// therefore copied into `copied`, and their buffers stay in the sender's cache. A long frame moves with
/// its buffer, and the receiver returns an empty one, so that the sender's pool does not run out.
#[derive(Default)]
pub(super) struct HandoffBatch {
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
    pub(super) fn reader(&mut self) -> BatchReader<'_> {
        BatchReader {
            headers: self.headers.iter(),
            frames: self.frames.iter(),
            copied: &self.copied,
            moved: self.moved.iter_mut(),
        }
    }
}

/// Takes the frames out of a batch.
pub(super) struct BatchReader<'a> {
    headers: slice::Iter<'a, (Header, usize)>,
    frames: slice::Iter<'a, (u32, Offload)>,
    copied: &'a [u8],
    moved: slice::IterMut<'a, Frame>,
}

impl BatchReader<'_> {
    /// Returns the next header, and appends its frames to `frames`.
    #[inline]
    pub(super) fn read(&mut self, frames: &mut Vec<Frame>, pool: &mut Pool) -> Option<Header> {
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

/// An item in a worker's inbox. The number is that of the worker which put it there.
enum InboxItem {
    Batch(usize, HandoffBatch),
    Returned(usize, HandoffBatch),
    Marker,
}

/// What other workers need to send to one worker and to wake it.
struct WorkerHandle {
    inbox: mpsc::Sender<InboxItem>,
    is_sleeping: AtomicBool,
    notifier: Notifier,
}

/// One worker's ends of the hand-off queues to and from all other workers.
pub(super) struct Handoff {
    worker: usize,
    handles: Arc<[WorkerHandle]>,
    inbox: mpsc::Receiver<InboxItem>,
    /// An item that [`Self::prepare_to_sleep`] has taken from the inbox.
    peeked: Option<InboxItem>,
    /// For each worker: the batch that is being filled, and the bytes in flight, which include it.
    outgoing: Vec<HandoffBatch>,
    in_flight: Vec<usize>,
    spare: Vec<HandoffBatch>,
}

impl Handoff {
    /// Creates the queues between all workers. Notifier `n` wakes worker `n` when a batch arrives.
    pub(super) fn connect(notifiers: Vec<Notifier>) -> Vec<Self> {
        let new_handle = |notifier| {
            let (inbox, receiver) = mpsc::channel();
            let handle = WorkerHandle {
                inbox,
                is_sleeping: AtomicBool::new(false),
                notifier,
            };
            (handle, receiver)
        };
        let (handles, inboxes): (Vec<_>, Vec<_>) = notifiers.into_iter().map(new_handle).unzip();
        let handles = Arc::<[WorkerHandle]>::from(handles);
        let new = |(worker, inbox)| Self {
            worker,
            handles: Arc::clone(&handles),
            inbox,
            peeked: None,
            outgoing: handles.iter().map(|_| HandoffBatch::default()).collect(),
            in_flight: vec![0; handles.len()],
            spare: Vec::new(),
        };
        inboxes.into_iter().enumerate().map(new).collect()
    }

    pub(super) fn other_workers(&self) -> impl Iterator<Item = usize> + use<> {
        let own = self.worker;
        (0..self.handles.len()).filter(move |&other| other != own)
    }

    pub(super) fn bytes_in_flight(&self) -> usize {
        self.in_flight.iter().sum()
    }

    /// Whether the queue to some worker is more than half full.
    pub(super) fn is_congested(&self) -> bool {
        self.in_flight.iter().any(|&it| it > MAX_IN_FLIGHT / 2)
    }

    #[inline(always)]
    pub(super) fn has_room(&self, worker: usize, message: Message) -> bool {
        let is_update = matches!(message, Message::AddMac(_) | Message::FirewallEvent);
        self.in_flight[worker] < MAX_IN_FLIGHT + RESERVE * usize::from(is_update)
    }

    #[inline(always)]
    pub(super) fn push(&mut self, worker: usize, header: Header, frame: Frame, pool: &mut Pool) {
        self.in_flight[worker] += frame.capacity();
        let batch = &mut self.outgoing[worker];
        match batch.headers.last_mut() {
            Some((last, count)) if *last == header => *count += 1,
            _ => batch.headers.push((header, 1)),
        }
        batch.bytes += frame.capacity();
        batch.frames.push((frame.len() as u32, frame.offload));
        if frame.len() > MAX_COPIED_LEN {
            return batch.moved.push(frame);
        }
        batch.copied.extend_from_slice(&frame);
        pool.recycle(frame);
    }

    /// Sends everything that was pushed, and wakes the receivers that sleep.
    pub(super) fn flush(&mut self) {
        for (batch, handle) in self.outgoing.iter_mut().zip(self.handles.iter()) {
            if batch.headers.is_empty() {
                continue;
            }
            let full = mem::replace(batch, self.spare.pop().unwrap_or_default());
            // A send fails only while the process is exiting.
            let _ = handle.inbox.send(InboxItem::Batch(self.worker, full));
            // Pairs with the fence in `prepare_to_sleep`: either we see the receiver's flag, or the
            // receiver sees our batch.
            fence(Ordering::SeqCst);
            let is_sleeping = &handle.is_sleeping;
            if is_sleeping.load(Ordering::Relaxed) && is_sleeping.swap(false, Ordering::Relaxed) {
                handle.notifier.notify();
            }
        }
    }

    /// The next batch and its sender. The caller must [give it back](Self::give_back).
    pub(super) fn receive(&mut self, pool: &mut Pool) -> Option<(usize, HandoffBatch)> {
        loop {
            match self.next_item()? {
                InboxItem::Batch(sender, batch) => return Some((sender, batch)),
                InboxItem::Marker => return None,
                InboxItem::Returned(receiver, mut batch) => {
                    self.in_flight[receiver] -= mem::take(&mut batch.bytes);
                    batch.headers.clear();
                    batch.frames.clear();
                    batch.copied.clear();
                    batch.moved.drain(..).for_each(|spare| pool.recycle(spare));
                    if self.spare.len() < MAX_SPARE_BATCHES {
                        self.spare.push(batch);
                    }
                }
            }
        }
    }

    fn next_item(&mut self) -> Option<InboxItem> {
        self.peeked.take().or_else(|| self.inbox.try_recv().ok())
    }

    /// Returns a batch to its sender, without waking that worker.
    pub(super) fn give_back(&self, sender: usize, batch: HandoffBatch) {
        let returned = InboxItem::Returned(self.worker, batch);
        let _ = self.handles[sender].inbox.send(returned);
    }

    /// Makes [`Self::receive`] return `None` once, after the batches that are waiting now.
    pub(super) fn mark_end(&self) {
        let _ = self.handles[self.worker].inbox.send(InboxItem::Marker);
    }

    /// Asks the senders to wake this worker. Returns `false` if the inbox is not empty.
    pub(super) fn prepare_to_sleep(&mut self) -> bool {
        let own = &self.handles[self.worker];
        own.is_sleeping.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        self.peeked = self.next_item();
        self.peeked.is_none()
    }
}

#[cfg(test)]
mod tests {
    use usnet_sys::Poller;

    use super::*;
    use crate::dataplane::meta::FrameMeta;
    use crate::switch::{InterfaceId, Link};

    #[test]
    fn receiving_stops_at_the_marker_however_many_batches_follow() {
        let poller = Poller::new().unwrap();
        let notifiers = Vec::from([0, 1].map(|token| Notifier::new(&poller, token).unwrap()));
        let (mut ends, pool) = (Handoff::connect(notifiers), &mut Pool::default());
        let (mut receiver, mut sender) = (ends.remove(1), ends.remove(0));
        let meta = FrameMeta::untagged(InterfaceId(0), Link::Nic);
        let header = (
            Message::Classify,
            LinkRef {
                meta,
                generation: 0,
            },
        );
        for is_first in [true, false] {
            sender.push(1, header, pool.take(60), pool);
            sender.flush();
            is_first.then(|| receiver.mark_end());
        }
        let found = [(); 4].map(|()| receiver.receive(pool).is_some());
        assert_eq!(found, [true, false, true, false]);
    }
}
