//! The Unix-socket channel: one message is one Ethernet frame, ready for the wire.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{Shutdown, SockType, getsockopt, setsockopt, shutdown, sockopt};
use usnet_packet::{Batch, Capabilities, ETHERNET_HEADER_LEN, Frame, MAX_FRAME_LEN, Pool};
use usnet_sys::socket;
use usnet_sys::socket::{MAX_MESSAGES, ScmRights};

use crate::queue::{Flushed, Full, Queues, Receive, Transmit};

/// Limits the frames that wait for the other end. The kernel doubles it, to about 1,800 full-sized
/// frames.
const SEND_BUFFER: usize = 2 << 20;
/// The waiting frames are dropped after this many consecutive flushes that send nothing.
const MAX_STALLS: u8 = 100;
/// Receive buffers allow for this MTU, since the MTU may rise while the channel is open.
const JUMBO_MTU: usize = 9216;

/// Enlarges the send buffer to hold a TCP window of frames. It needs `CAP_NET_ADMIN`.
pub fn enlarge_send_buffer(socket: BorrowedFd<'_>) -> io::Result<()> {
    Ok(setsockopt(&socket, sockopt::SndBufForce, &SEND_BUFFER)?)
}

/// The queues of a connected `SOCK_DGRAM` or `SOCK_SEQPACKET` socket, blocking or not.
pub fn open(socket: OwnedFd, mtu: usize) -> io::Result<Queues> {
    let sender = UnixSender {
        socket: socket.try_clone()?,
        mtu,
        waiting: Vec::with_capacity(MAX_MESSAGES),
        stalls: 0,
        lost: 0,
    };
    let receiver = UnixReceiver {
        is_seqpacket: getsockopt(&socket, sockopt::SockType)? == SockType::SeqPacket,
        socket,
        // The extra byte shows when a message was too long.
        buffer_len: (mtu.max(JUMBO_MTU) + ETHERNET_HEADER_LEN + 1).min(MAX_FRAME_LEN),
        empty: Vec::with_capacity(MAX_MESSAGES),
        rights: (0..MAX_MESSAGES).map(|_| ScmRights::default()).collect(),
        drained: false,
        lost: 0,
    };
    Ok(Queues::pair(receiver, sender))
}

struct UnixReceiver {
    socket: OwnedFd,
    /// On `SOCK_SEQPACKET`, an empty message means that the other end has closed.
    is_seqpacket: bool,
    buffer_len: usize,
    empty: Vec<Frame>,
    rights: Vec<ScmRights>,
    drained: bool,
    lost: u64,
}

impl Receive for UnixReceiver {
    fn dequeue(&mut self, batch: &mut Batch, pool: &mut Pool) -> io::Result<()> {
        let wanted = batch.room_for(self.buffer_len).min(MAX_MESSAGES);
        self.empty
            .extend((0..wanted).map(|_| pool.take(self.buffer_len)));
        let mut frames = self.empty.iter_mut();
        let mut buffers =
            std::array::from_fn(|_| IoSliceMut::new(frames.next().map_or(&mut [], |frame| frame)));
        let mut lengths = [0; MAX_MESSAGES];
        let (fd, rights) = (self.socket.as_fd(), &mut self.rights[..wanted]);
        let received = socket::receive_many(fd, &mut buffers, rights, &mut lengths);
        let received = received.map(|(count, descriptors)| {
            if !descriptors.is_empty() {
                // A frame never comes with descriptors, so the sender is misbehaving. Cut it off.
                let _ = shutdown(self.socket.as_raw_fd(), Shutdown::Both);
                usnet_sys::close_in_background(descriptors);
            }
            count
        });
        let lengths = &lengths[..received.unwrap_or(0)];
        self.drained = lengths.len() < wanted;

        for (index, mut frame) in self.empty.drain(..).enumerate() {
            match lengths.get(index) {
                Some(&len) if (1..self.buffer_len).contains(&len) => {
                    frame.truncate(len);
                    batch.push(frame);
                }
                other => {
                    self.lost += u64::from(other.is_some_and(|&len| len > 0));
                    pool.recycle(frame);
                }
            }
        }
        match received {
            Ok(_) if self.is_seqpacket && lengths.contains(&0) => {
                Err(io::ErrorKind::UnexpectedEof.into())
            }
            Ok(_) | Err(Errno::EAGAIN) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.drained
    }

    fn readiness(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    fn take_lost(&mut self) -> u64 {
        mem::take(&mut self.lost)
    }
}

struct UnixSender {
    socket: OwnedFd,
    mtu: usize,
    waiting: Vec<Frame>,
    stalls: u8,
    lost: u64,
}

impl UnixSender {
    fn send_waiting(&mut self, pool: &mut Pool) {
        let mut messages = [[IoSlice::new(&[]); 2]; MAX_MESSAGES];
        for (message, frame) in messages.iter_mut().zip(&self.waiting) {
            message[0] = IoSlice::new(frame);
        }
        let done = match socket::send_many(self.socket.as_fd(), &messages[..self.waiting.len()]) {
            Ok(sent) => sent,
            Err(Errno::EAGAIN) if self.stalls < MAX_STALLS => return,
            Err(_) => {
                self.lost += self.waiting.len() as u64;
                self.waiting.len()
            }
        };
        self.stalls = 0;
        self.waiting
            .drain(..done)
            .for_each(|frame| pool.recycle(frame));
    }
}

impl Transmit for UnixSender {
    fn capabilities(&self) -> Capabilities {
        Capabilities::plain(self.mtu)
    }

    fn enqueue(&mut self, frame: Frame, pool: &mut Pool) -> Result<(), Full> {
        if self.waiting.len() == MAX_MESSAGES {
            self.send_waiting(pool);
        }
        if self.waiting.len() == MAX_MESSAGES {
            return Err(Full(frame));
        }
        self.waiting.push(frame);
        Ok(())
    }

    fn flush(&mut self, pool: &mut Pool) -> Flushed {
        if !self.waiting.is_empty() {
            self.stalls += 1;
            self.send_waiting(pool);
        }
        Flushed::new(&mut self.lost, !self.waiting.is_empty())
    }
}
