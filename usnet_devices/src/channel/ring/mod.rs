//! The shared-memory channel between the switch and an endpoint that it does not trust.
//!
//! A sealed memfd holds pairs of rings, one ring for each direction. The layout is in
//! `docs/reference/protocol.md`.

#[cfg(test)]
mod model;
mod protocol;

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering, fence};
use std::vec::Drain;

use nix::sys::socket::{MsgFlags, recv};
use serde::{Deserialize, Serialize};
use usnet_packet::{Batch, Capabilities, Frame, MAX_FRAME_LEN, Offload, Pool};
use usnet_sys::Mapping;

use crate::queue::{Doorbell, Flushed, Full, Queues, Receive, Transmit};
pub use protocol::Corrupt;
use protocol::{Consumer, Producer, RingMemory, Word};

/// The most ring pairs in a channel.
pub const MAX_PAIRS: usize = 8;
/// The size of the rings that [`create`] makes.
const RING_BYTES: u32 = 4 << 20;

/// What an endpoint needs, besides the descriptors, to open its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Layout {
    /// The number of ring pairs.
    pub pairs: usize,
    /// The size of each ring's data area.
    pub ring_bytes: u32,
}

impl Layout {
    fn file_len(self) -> u64 {
        2 * self.pairs as u64 * (CONTROL_LEN as u64 + u64::from(self.ring_bytes))
    }
}

/// Creates a channel of 1 to [`MAX_PAIRS`] pairs. `endpoint` says which frames the endpoint
/// accepts. Returns the switch's end, and the endpoint's arguments for [`open`].
pub fn create(pairs: usize, endpoint: Capabilities) -> io::Result<(Queues, Layout, Vec<OwnedFd>)> {
    let layout = Layout {
        pairs: pairs.clamp(1, MAX_PAIRS),
        ring_bytes: RING_BYTES,
    };
    let mut descriptors = vec![usnet_sys::sealed_memory(c"usnet-ring", layout.file_len())?];
    let mut queues = Queues::default();
    for pair in 0..layout.pairs {
        let map = |ring| SharedMemory::map(descriptors[0].as_fd(), 2 * pair + ring, RING_BYTES);
        let (to_endpoint, to_switch) = (map(0)?, map(1)?);
        // The switch never reads the eventfd and never blocks on the socket, so nothing that the
        // endpoint does with its copies of them can stall the switch.
        let event = usnet_sys::eventfd()?;
        let (ours, theirs) = UnixStream::pair()?;
        ours.shutdown(Shutdown::Read)?;
        descriptors.extend([theirs.into(), event.try_clone()?]);
        let (socket, event) = (Doorbell::Socket(ours.into()), Doorbell::Event(event));
        let sender = RingSender::boxed(to_endpoint, socket, endpoint);
        queues.transmit.push(sender);
        queues.receive.push(RingReceiver::boxed(to_switch, event));
    }
    Ok((queues, layout, descriptors))
}

/// Opens the endpoint's end of a channel. `switch` says which frames the switch accepts.
pub fn open(layout: Layout, descriptors: Vec<OwnedFd>, switch: Capabilities) -> io::Result<Queues> {
    let invalid = || io::Error::new(io::ErrorKind::InvalidData, format!("bad ring {layout:?}"));
    let mut descriptors = descriptors.into_iter();
    let file = descriptors.next().ok_or_else(invalid)?;
    let valid = (1..=MAX_PAIRS).contains(&layout.pairs)
        && layout.ring_bytes.is_power_of_two()
        && (256 << 10..=1 << 30).contains(&layout.ring_bytes)
        && nix::unistd::lseek(&file, 0, nix::unistd::Whence::SeekEnd)? as u64 == layout.file_len();
    if !valid {
        return Err(invalid());
    }
    let mut queues = Queues::default();
    for pair in 0..layout.pairs {
        let map = |ring| SharedMemory::map(file.as_fd(), 2 * pair + ring, layout.ring_bytes);
        let socket = Doorbell::Socket(descriptors.next().ok_or_else(invalid)?);
        let event = Doorbell::Event(descriptors.next().ok_or_else(invalid)?);
        queues.receive.push(RingReceiver::boxed(map(0)?, socket));
        queues
            .transmit
            .push(RingSender::boxed(map(1)?, event, switch));
    }
    Ok(queues)
}

struct RingSender {
    ring: Producer<SharedMemory>,
    doorbell: Arc<Doorbell>,
    capabilities: Capabilities,
}

impl RingSender {
    fn boxed(memory: SharedMemory, doorbell: Doorbell, capabilities: Capabilities) -> Box<Self> {
        Box::new(Self {
            ring: Producer::new(memory),
            doorbell: Arc::new(doorbell),
            capabilities,
        })
    }
}

impl Transmit for RingSender {
    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn enqueue(&mut self, frame: Frame, pool: &mut Pool) -> Result<(), Full> {
        if !self.ring.push(&frame) {
            return Err(Full(frame));
        }
        pool.recycle(frame);
        Ok(())
    }

    fn enqueue_many(&mut self, frames: &mut Drain<Frame>, count: usize, pool: &mut Pool) -> usize {
        let offered = frames.as_slice().iter().take(count);
        let accepted = offered.filter(|frame| self.ring.push(frame)).count();
        frames.take(count).for_each(|frame| pool.recycle(frame));
        accepted
    }

    fn enqueue_parts(&mut self, parts: &[&[u8]], offload: Offload) -> bool {
        let len: usize = parts.iter().map(|part| part.len()).sum();
        len <= MAX_FRAME_LEN && self.ring.push_parts(parts, offload)
    }

    fn flush(&mut self, _: &mut Pool) -> Flushed {
        Flushed::waking(self.ring.publish(), &self.doorbell)
    }
}

struct RingReceiver {
    ring: Consumer<SharedMemory>,
    doorbell: Doorbell,
    /// Wake-ups since the doorbell's socket was last emptied.
    unread: usize,
}

impl RingReceiver {
    /// Well below the 270 or so messages that fill a socket's default buffer.
    const MAX_UNREAD: usize = 32;

    fn boxed(memory: SharedMemory, doorbell: Doorbell) -> Box<Self> {
        Box::new(Self {
            ring: Consumer::new(memory),
            doorbell,
            unread: 0,
        })
    }

    /// Withdraws the request for a wake-up. Edge-triggered epoll reports each write to the doorbell
    /// whether or not the last was read, so the socket is emptied only every [`Self::MAX_UNREAD`]
    /// times.
    fn stay_awake(&mut self) {
        if self.ring.stay_awake()
            && let Doorbell::Socket(socket) = &self.doorbell
        {
            self.unread += 1;
            if self.unread == Self::MAX_UNREAD {
                self.unread = 0;
                let _ = recv(socket.as_raw_fd(), &mut [0; 256], MsgFlags::MSG_DONTWAIT);
            }
        }
    }
}

impl Receive for RingReceiver {
    fn dequeue(&mut self, batch: &mut Batch, pool: &mut Pool) -> io::Result<()> {
        self.stay_awake();
        let popped = self.ring.pop(batch, pool);
        popped.map_err(|corrupt| io::Error::new(io::ErrorKind::InvalidData, corrupt))?;
        self.ring.release();
        Ok(())
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.stay_awake();
        self.ring.prepare_to_sleep()
    }

    fn readiness(&self) -> BorrowedFd<'_> {
        let (Doorbell::Event(descriptor) | Doorbell::Socket(descriptor)) = &self.doorbell;
        descriptor.as_fd()
    }
}

/// The size of the area for the shared words, before the data. It is a multiple of the page size on
/// every architecture.
const CONTROL_LEN: usize = 64 * 1024;

/// One ring of a channel's file.
struct SharedMemory {
    mapping: Mapping,
    capacity: u32,
}

impl SharedMemory {
    /// Maps the ring with the given index.
    fn map(file: BorrowedFd<'_>, index: usize, capacity: u32) -> io::Result<Self> {
        let len = CONTROL_LEN + capacity as usize;
        let mapping = Mapping::shared(file, (index * len) as u64, len)?;
        Ok(Self { mapping, capacity })
    }

    /// Each word has two cache lines to itself, since processors prefetch them in pairs.
    #[inline]
    fn word(&self, word: Word) -> &AtomicU32 {
        self.mapping.word(128 * word as usize)
    }
}

impl RingMemory for SharedMemory {
    #[inline]
    fn capacity(&self) -> u32 {
        self.capacity
    }

    #[inline]
    fn load(&self, word: Word, order: Ordering) -> u32 {
        self.word(word).load(order)
    }

    #[inline]
    fn store(&self, word: Word, value: u32, order: Ordering) {
        self.word(word).store(value, order);
    }

    #[inline]
    fn swap(&self, word: Word, value: u32, order: Ordering) -> u32 {
        self.word(word).swap(value, order)
    }

    #[inline]
    fn fence(&self) {
        fence(Ordering::SeqCst);
    }

    #[inline]
    fn read(&self, offset: usize, bytes: &mut [u8]) {
        self.mapping.read(CONTROL_LEN + offset, bytes);
    }

    #[inline]
    fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.mapping.write(CONTROL_LEN + offset, bytes);
    }
}
