//! Receives from one `AF_XDP` socket.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use nix::sys::socket::{MsgFlags, recv};
use usnet_packet::offload::partial_checksum;
use usnet_packet::{Batch, Frame, MAX_FRAME_LEN, Offload, Pool};
use usnet_sys::Mapping;
use usnet_sys::socket::xdp::{self, RingKind};

use crate::queue::Receive;

/// The number of entries in every ring, which is also the number of chunks.
pub(super) const ENTRIES: u32 = 2048;

/// A ring of `N`-byte entries that is shared with the kernel. Its kind says which side produces.
///
/// There are as many chunks as entries, so a producer that holds a chunk always finds room.
struct XdpRing<const N: usize> {
    mapping: Mapping,
    /// The offsets in `mapping` of our index, the kernel's index, the entries and the flags.
    ours: usize,
    theirs: usize,
    entries: usize,
    flags: usize,
    /// Our index, which the kernel sees only after [`Self::publish`].
    index: u32,
}

impl<const N: usize> XdpRing<N> {
    fn new(socket: BorrowedFd<'_>, kind: RingKind) -> io::Result<Self> {
        let (mapping, [producer, consumer, entries, flags]) =
            xdp::add_ring(socket, kind, ENTRIES, N)?;
        let (ours, theirs) = match kind {
            RingKind::Fill => (producer, consumer),
            RingKind::Receive | RingKind::Completion => (consumer, producer),
        };
        Ok(Self {
            mapping,
            ours,
            theirs,
            entries,
            flags,
            index: 0,
        })
    }

    fn next_entry(&mut self) -> usize {
        let offset = self.entries + N * (self.index % ENTRIES) as usize;
        self.index = self.index.wrapping_add(1);
        offset
    }

    /// The number of entries that were produced and not yet consumed.
    fn outstanding(&self) -> u32 {
        let theirs = self.mapping.word(self.theirs).load(Acquire);
        (self.index.wrapping_sub(theirs) as i32).unsigned_abs()
    }

    fn push(&mut self, entry: [u8; N]) {
        let offset = self.next_entry();
        self.mapping.write(offset, &entry);
    }

    /// Call this only after [`Self::outstanding`] has shown that there is an entry.
    fn pop(&mut self) -> [u8; N] {
        let offset = self.next_entry();
        self.mapping.read_array(offset)
    }

    fn publish(&self) {
        self.mapping.word(self.ours).store(self.index, Release);
    }

    /// Whether the driver has stopped looking at this ring until it gets a system call.
    fn needs_wakeup(&self) -> bool {
        std::sync::atomic::fence(SeqCst);
        self.mapping.word(self.flags).load(Relaxed) & libc::XDP_RING_NEED_WAKEUP != 0
    }
}

/// `XDP_PKT_CONTD`: the frame continues in the next descriptor.
const CONTINUED: u32 = 1;

pub(super) struct XdpReceiver {
    socket: OwnedFd,
    memory: Mapping,
    receive: XdpRing<16>,
    fill: XdpRing<8>,
    zero_copy: bool,
    /// On veth, partial checksums must be guessed, because XDP has no metadata for them.
    is_veth: bool,
    /// A frame whose last chunk has not arrived yet, and its length so far.
    incomplete: Option<(Frame, usize)>,
    /// The kernel's count of lost frames when we last looked.
    lost: u64,
}

impl XdpReceiver {
    /// Creates the rings, and gives the kernel every chunk of `memory`.
    pub(super) fn new(
        socket: OwnedFd,
        memory: Mapping,
        zero_copy: bool,
        is_veth: bool,
    ) -> io::Result<Self> {
        let receive = XdpRing::new(socket.as_fd(), RingKind::Receive)?;
        XdpRing::<8>::new(socket.as_fd(), RingKind::Completion)?;
        let mut fill = XdpRing::new(socket.as_fd(), RingKind::Fill)?;
        for chunk in (0..memory.size()).step_by(memory.size() / ENTRIES as usize) {
            fill.push((chunk as u64).to_ne_bytes());
        }
        fill.publish();
        Ok(Self {
            socket,
            memory,
            receive,
            fill,
            zero_copy,
            is_veth,
            incomplete: None,
            lost: 0,
        })
    }
}

impl Receive for XdpReceiver {
    fn dequeue(&mut self, batch: &mut Batch, pool: &mut Pool) -> io::Result<()> {
        for _ in 0..self.receive.outstanding() {
            if batch.is_full() {
                break;
            }
            // `struct xdp_desc`.
            let [address @ .., a, b, c, d, e, f, g, h] = self.receive.pop();
            let len = u32::from_ne_bytes([a, b, c, d]) as usize;
            let continued = u32::from_ne_bytes([e, f, g, h]) & CONTINUED != 0;
            let new = || (pool.take(if continued { MAX_FRAME_LEN } else { len }), 0);
            let (mut frame, start) = self.incomplete.take().unwrap_or_else(new);
            // A frame that is too long for any link is truncated, and the parser then refuses it.
            let end = frame.len().min(start + len);
            self.memory
                .read(u64::from_ne_bytes(address) as usize, &mut frame[start..end]);
            self.fill.push(address);
            if continued {
                self.incomplete = Some((frame, end));
                continue;
            }
            frame.truncate(end);
            if self.is_veth {
                frame.offload = guess_offload(&frame).unwrap_or_default();
            }
            batch.push(frame);
        }
        self.receive.publish();
        self.fill.publish();
        if self.zero_copy && self.fill.needs_wakeup() {
            let _ = recv(self.socket.as_raw_fd(), &mut [], MsgFlags::MSG_DONTWAIT);
        }
        Ok(())
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.receive.outstanding() == 0
    }

    fn readiness(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    fn take_lost(&mut self) -> u64 {
        let total = xdp::dropped(self.socket.as_fd()).unwrap_or(self.lost);
        total - std::mem::replace(&mut self.lost, total)
    }
}

/// Recognises a partial checksum: the field holds exactly the sum of the pseudo-header.
fn guess_offload(frame: &[u8]) -> Option<Offload> {
    let (checksum, partial) = partial_checksum(frame)?;
    (frame[checksum.position()..][..2] == partial).then_some(Offload::Partial(checksum))
}
