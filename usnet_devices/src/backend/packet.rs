//! The NIC link on `AF_PACKET`.
//!
//! Frames arrive in a `TPACKET_V2` ring; version 3 would delay a single frame until its block timed
//! out. A frame that is too long for a slot goes on the socket's ordinary queue, and its slot is
//! marked `TP_STATUS_COPY` to keep the order. Frames leave in batches by `sendmmsg`.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering;

use nix::errno::Errno;
use nix::sys::socket::{setsockopt, sockopt};
use nix::sys::uio::readv;
use usnet_packet::{Batch, Capabilities, Frame, MAX_FRAME_LEN, Pool, ethertype};
use usnet_sys::Mapping;
use usnet_sys::socket::{self, MAX_MESSAGES, QueueShare, packet};

use super::vnet;
use crate::queue::{Flushed, Full, Queues, Receive, Transmit};

/// The `skb->mark` of a frame that the switch sent, to the wire or to the kernel. The hook that
/// sees the mark clears it, so routing and firewall rules never see it.
pub(crate) const SWITCHED: u32 = 0x7573_6e64;

const RING_LEN: usize = 8 << 20;
/// Limits the queued frames that are too long for a ring slot. The kernel doubles the value.
const RECEIVE_BUFFER: usize = 8 << 20;
/// Limits the unsent frames. The kernel doubles the value.
const SEND_BUFFER: usize = 2 << 20;
const TAG_LEN: usize = 4;

/// The size of a ring slot: room for the kernel's headers and an MTU-sized frame.
fn slot_len(mtu: usize) -> usize {
    (mtu + 128).next_power_of_two().clamp(2048, 16_384)
}

/// Opens and binds a socket, which needs privileges. With a `share`, it gets only the frames from
/// some of the NIC's queues.
pub(crate) fn prepare(nic: u32, mtu: usize, share: Option<QueueShare>) -> io::Result<OwnedFd> {
    let socket = sending_socket()?;
    let fd = socket.as_fd();
    packet::add_receive_ring(fd, RING_LEN as u32, slot_len(mtu) as u32)?;
    setsockopt(&fd, sockopt::RcvBufForce, &RECEIVE_BUFFER)?;
    // The filter keeps the frames that we reinject for the kernel from coming back to us.
    socket::drop_where(fd, libc::SKF_AD_MARK, &[SWITCHED], share)?;
    packet::bind(fd, nic, libc::ETH_P_ALL as u16)?;
    Ok(socket)
}

/// As [`prepare`], for a socket that only sends.
pub(super) fn prepare_sender(nic: u32) -> io::Result<OwnedFd> {
    let socket = sending_socket()?;
    packet::bind(socket.as_fd(), nic, 0).map(|()| socket)
}

fn sending_socket() -> io::Result<OwnedFd> {
    let socket = packet::open()?;
    packet::use_vnet_header(socket.as_fd())?;
    setsockopt(&socket, sockopt::SndBufForce, &SEND_BUFFER)?;
    // The mark lets our frames past the egress hook.
    setsockopt(&socket, sockopt::Mark, &SWITCHED)?;
    Ok(socket)
}

pub(super) fn open(socket: OwnedFd, mtu: usize) -> io::Result<Queues> {
    let sender = PacketSender::new(socket.try_clone()?, mtu);
    let receiver = PacketReceiver {
        ring: Mapping::shared(socket.as_fd(), 0, RING_LEN)?,
        socket,
        slot_len: slot_len(mtu),
        slot: 0,
        lost: 0,
    };
    Ok(Queues::pair(receiver, sender))
}

struct PacketReceiver {
    socket: OwnedFd,
    ring: Mapping,
    slot_len: usize,
    /// The offset of the next slot to read.
    slot: usize,
    lost: u64,
}

impl PacketReceiver {
    /// The next slot's status, if the kernel has put a frame there.
    fn filled(&self) -> Option<u32> {
        let status = self.ring.word(self.slot).load(Ordering::Acquire);
        (status & libc::TP_STATUS_USER != 0).then_some(status)
    }

    /// Copies out the next slot's frame. Returns `None` if the kernel had to truncate it.
    fn read_slot(&self, status: u32, pool: &mut Pool) -> Option<Frame> {
        // The fields of `struct tpacket2_hdr`.
        let word = |offset| u32::from_ne_bytes(self.ring.read_array(self.slot + offset)) as usize;
        let half_word = |offset| u16::from_ne_bytes(self.ring.read_array(self.slot + offset));
        let (len, captured, start) = (word(4), word(8), self.slot + usize::from(half_word(12)));
        let tag_len = TAG_LEN * usize::from(status & libc::TP_STATUS_VLAN_VALID != 0);

        let mut frame = pool.take((tag_len + len).min(MAX_FRAME_LEN));
        let header = if status & libc::TP_STATUS_COPY != 0 {
            self.read_queued(&mut frame[tag_len..])
        } else if captured == len {
            self.ring.read(start, &mut frame[tag_len..]);
            Some(self.ring.read_array(start - vnet::LEN))
        } else {
            None
        };
        let Some(header) = header.filter(|_| frame.len() == tag_len + len && len >= 12) else {
            pool.recycle(frame);
            return None;
        };
        if tag_len != 0 {
            // The kernel has stripped the VLAN tag. Put it back, or the frame would be treated as
            // untagged.
            let protocol = match status & libc::TP_STATUS_VLAN_TPID_VALID {
                0 => ethertype::VLAN,
                _ => half_word(26),
            };
            frame.copy_within(TAG_LEN..TAG_LEN + 12, 0);
            frame[12..14].copy_from_slice(&protocol.to_be_bytes());
            frame[14..16].copy_from_slice(&half_word(24).to_be_bytes());
        }
        vnet::decode(header, tag_len as u16, &mut frame);
        Some(frame)
    }

    fn read_queued(&self, frame: &mut [u8]) -> Option<[u8; vnet::LEN]> {
        let (mut header, expected) = ([0; vnet::LEN], vnet::LEN + frame.len());
        let parts = &mut [IoSliceMut::new(&mut header), IoSliceMut::new(frame)];
        let len = match readv(&self.socket, parts) {
            // After the link has gone down, one read returns this error instead of the frame.
            Err(Errno::ENETDOWN) => readv(&self.socket, parts),
            result => result,
        };
        (len == Ok(expected)).then_some(header)
    }
}

impl Receive for PacketReceiver {
    fn dequeue(&mut self, batch: &mut Batch, pool: &mut Pool) -> io::Result<()> {
        for _ in 0..Batch::MAX_FRAMES {
            let Some(status) = self.filled().filter(|_| !batch.is_full()) else {
                break;
            };
            match self.read_slot(status, pool) {
                Some(frame) => batch.push(frame),
                None => self.lost += 1,
            }
            let status = self.ring.word(self.slot);
            status.store(libc::TP_STATUS_KERNEL, Ordering::Release);
            self.slot = (self.slot + self.slot_len) % RING_LEN;
        }
        Ok(())
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.filled().is_none()
    }

    fn readiness(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    fn take_lost(&mut self) -> u64 {
        let dropped = packet::take_dropped(self.socket.as_fd()).unwrap_or(0);
        mem::take(&mut self.lost) + u64::from(dropped)
    }
}

pub(super) struct PacketSender {
    socket: OwnedFd,
    mtu: usize,
    waiting: Vec<([u8; vnet::LEN], Frame)>,
    lost: u64,
}

impl PacketSender {
    pub(super) fn new(socket: OwnedFd, mtu: usize) -> Self {
        Self {
            socket,
            mtu,
            waiting: Vec::with_capacity(MAX_MESSAGES),
            lost: 0,
        }
    }

    fn send_waiting(&mut self, pool: &mut Pool) {
        let mut messages = [[IoSlice::new(&[]); 2]; MAX_MESSAGES];
        for (message, (header, frame)) in messages.iter_mut().zip(&self.waiting) {
            *message = [IoSlice::new(header), IoSlice::new(frame)];
        }
        let mut rest = &messages[..self.waiting.len()];
        while !rest.is_empty() {
            let (sent, refused) = match socket::send_many(self.socket.as_fd(), rest) {
                Ok(sent) => (sent, 0),
                // A full socket would refuse the rest too; other errors concern one frame.
                Err(Errno::EAGAIN) => (0, rest.len()),
                Err(_) => (0, 1),
            };
            self.lost += refused as u64;
            rest = &rest[sent + refused..];
        }
        self.waiting
            .drain(..)
            .for_each(|(_, frame)| pool.recycle(frame));
    }
}

impl Transmit for PacketSender {
    fn capabilities(&self) -> Capabilities {
        // Where the NIC has these offloads off, the kernel does the work on the way out.
        Capabilities::offloading(self.mtu)
    }

    fn enqueue(&mut self, frame: Frame, pool: &mut Pool) -> Result<(), Full> {
        if let Some((_, last)) = self.waiting.last_mut()
            && usnet_packet::offload::absorb_fin(last, &frame)
        {
            pool.recycle(frame);
            return Ok(());
        }
        self.waiting.push((vnet::encode(&frame), frame));
        if self.waiting.len() == MAX_MESSAGES {
            self.send_waiting(pool);
        }
        Ok(())
    }

    fn flush(&mut self, pool: &mut Pool) -> Flushed {
        self.send_waiting(pool);
        Flushed::new(&mut self.lost, false)
    }
}
