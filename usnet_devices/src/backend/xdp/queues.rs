//! Frames in and out of `AF_XDP` sockets. The first half of a socket's memory is for receiving and
//! the second for sending, so the two directions share nothing.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv, send};
use usnet_packet::offload::partial_checksum;
use usnet_packet::{Batch, Capabilities};
use usnet_packet::{Frame, MAX_FRAME_LEN, Offload, Pool};
use usnet_sys::{Context, Mapping, retry_while_busy, socket};

use super::ring::{Kind, Ring};
use super::{OVERHEAD, Settings};
use crate::queue::{Flushed, Full, Queues, Receive, Transmit};

/// `XDP_USE_SG`, from Linux 6.6: a frame may fill several chunks.
const SEVERAL_CHUNKS: u16 = 1 << 4;
/// `XDP_PKT_CONTD`: the frame goes on in the next descriptor.
const CONTINUED: u32 = 1;

impl Settings {
    /// Gives each socket its rings, and binds it to its queue. Also returns the greatest MTU that
    /// the queues can carry, if there is one.
    pub fn open(self, mut sockets: Vec<OwnedFd>) -> io::Result<(Queues, Option<usize>)> {
        let file = sockets.pop().ok_or(io::ErrorKind::InvalidInput)?;
        let (chunk_len, half) = (self.chunk_len as usize, self.half());
        let (mut queues, mut limit) = (Queues::default(), None);
        for (place, socket) in sockets.into_iter().enumerate() {
            let (queue, fd) = (self.first_queue + place as u32, socket.as_fd());
            let map =
                |part| Mapping::shared(file.as_fd(), ((2 * place + part) * half) as u64, half);
            let mut sender = Sender {
                socket: socket.try_clone()?,
                memory: map(1)?,
                transmit: Ring::new(fd, Kind::Transmit)?,
                completion: Ring::new(fd, Kind::Completion)?,
                free: (0..half).step_by(chunk_len).collect(),
                settings: self,
                longest: MAX_FRAME_LEN,
                lost: 0,
            };
            let (receive, mut fill) = (Ring::new(fd, Kind::Receive)?, Ring::new(fd, Kind::Fill)?);
            sender
                .free
                .iter()
                .for_each(|&chunk| fill.push((chunk as u64).to_ne_bytes()));
            fill.publish();
            if self.bind(fd, queue, SEVERAL_CHUNKS).is_err() {
                self.bind(fd, queue, 0)?;
                (sender.longest, limit) = (chunk_len, Some(chunk_len - OVERHEAD));
            }
            if queue < self.transmit_queues {
                queues.transmit.push(Box::new(sender));
            }
            queues.receive.push(Box::new(Receiver {
                socket,
                memory: map(0)?,
                receive,
                fill,
                settings: self,
                begun: None,
                lost: 0,
            }));
        }
        match limit.filter(|&limit| self.mtu > limit) {
            None => Ok((queues, limit)),
            Some(limit) => Err(io::Error::new(
                io::ErrorKind::Unsupported,
                format!("an MTU above {limit} needs Linux 6.6 and a driver that takes it"),
            )),
        }
    }

    fn bind(self, socket: BorrowedFd<'_>, queue: u32, flags: u16) -> io::Result<()> {
        let (mode, name) = match self.zero_copy {
            true => (libc::XDP_ZEROCOPY, "zero-copy"),
            false => (libc::XDP_COPY, "copy"),
        };
        let flags = flags | mode | libc::XDP_USE_NEED_WAKEUP;
        // A queue stays busy for some milliseconds after its last socket was closed.
        retry_while_busy(|| socket::bind_xdp(socket, self.interface, queue, flags)).context(
            format_args!("binding AF_XDP to queue {queue} in {name} mode"),
        )
    }
}

struct Receiver {
    socket: OwnedFd,
    memory: Mapping,
    receive: Ring<16>,
    fill: Ring<8>,
    settings: Settings,
    /// A frame whose last chunk is still to come, and how much of it is there.
    begun: Option<(Frame, usize)>,
    /// The kernel's count of lost frames when we last looked.
    lost: u64,
}

impl Receive for Receiver {
    fn dequeue(&mut self, batch: &mut Batch, pool: &mut Pool) -> io::Result<()> {
        for _ in 0..self.receive.outstanding() {
            if batch.is_full() {
                break;
            }
            // `struct xdp_desc`.
            let [address @ .., a, b, c, d, e, f, g, h] = self.receive.pop();
            let len = u32::from_ne_bytes([a, b, c, d]) as usize;
            let continued = u32::from_ne_bytes([e, f, g, h]) & CONTINUED != 0;
            let (mut frame, start) = self
                .begun
                .take()
                .unwrap_or_else(|| (pool.take(if continued { MAX_FRAME_LEN } else { len }), 0));
            // One that is too long for any link is cut short, and the parser refuses it.
            let end = frame.len().min(start + len);
            self.memory
                .read(u64::from_ne_bytes(address) as usize, &mut frame[start..end]);
            self.fill.push(address);
            if continued {
                self.begun = Some((frame, end));
                continue;
            }
            frame.truncate(end);
            if self.settings.veth {
                frame.offload = guess_offload(&frame).unwrap_or_default();
            }
            batch.push(frame);
        }
        self.receive.publish();
        self.fill.publish();
        if self.settings.zero_copy && self.fill.needs_wakeup() {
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
        // `rx_dropped` and `rx_ring_full` of `struct xdp_statistics`.
        let Ok(statistics) =
            socket::option::<48>(self.socket.as_fd(), libc::SOL_XDP, libc::XDP_STATISTICS)
        else {
            return 0;
        };
        let total = [0, 3]
            .iter()
            .map(|&field| u64::from_ne_bytes(statistics.as_chunks().0[field]))
            .sum();
        total - std::mem::replace(&mut self.lost, total)
    }
}

/// Recognises a checksum field that holds just the sum of the pseudo-header.
fn guess_offload(frame: &[u8]) -> Option<Offload> {
    let (place, partial) = partial_checksum(frame)?;
    (frame[place.position()..][..2] == partial).then_some(Offload::Partial(place))
}

struct Sender {
    socket: OwnedFd,
    memory: Mapping,
    transmit: Ring<16>,
    completion: Ring<8>,
    /// The offsets in `memory` of the chunks that we hold.
    free: Vec<usize>,
    settings: Settings,
    /// The longest frame that the socket takes.
    longest: usize,
    lost: u64,
}

impl Sender {
    /// Has the kernel send what it can, and takes back the chunks that it is done with. Returns
    /// whether frames are left that it will not send unless it is asked again.
    fn kick(&mut self) -> bool {
        self.transmit.publish();
        // In copy mode a call sends at most 32 frames, and Linux 6.1 shows no progress until all
        // are gone. It may also stop early at a frame that the device refused.
        for _ in 0..=self.transmit.outstanding() / 32 {
            if self.transmit.outstanding() > 0 && self.transmit.needs_wakeup() {
                let result = send(self.socket.as_raw_fd(), &[], MsgFlags::MSG_DONTWAIT);
                self.lost += u64::from(result == Err(Errno::EBUSY));
            }
        }
        for _ in 0..self.completion.outstanding() {
            self.free
                .push(u64::from_ne_bytes(self.completion.pop()) as usize - self.settings.half());
        }
        self.completion.publish();
        self.transmit.outstanding() > 0 && self.transmit.needs_wakeup()
    }
}

impl Transmit for Sender {
    fn capabilities(&self) -> Capabilities {
        Capabilities::plain(self.settings.mtu)
    }

    fn enqueue(&mut self, frame: Frame, pool: &mut Pool) -> Result<(), Full> {
        let chunks = frame.chunks(self.settings.chunk_len as usize);
        if self.free.len() < chunks.len() {
            self.kick();
        }
        if frame.len() > self.longest {
            self.lost += 1;
        } else {
            let Some(kept) = self.free.len().checked_sub(chunks.len()) else {
                return Err(Full(frame));
            };
            let left = (0..chunks.len()).rev();
            for ((bytes, chunk), left) in chunks.zip(self.free.drain(kept..)).zip(left) {
                self.memory.write(chunk, bytes);
                let address = (self.settings.half() + chunk) as u64;
                let mut descriptor = [0; 16];
                descriptor[..8].copy_from_slice(&address.to_ne_bytes());
                descriptor[8..12].copy_from_slice(&(bytes.len() as u32).to_ne_bytes());
                descriptor[12..].copy_from_slice(&(CONTINUED * u32::from(left > 0)).to_ne_bytes());
                self.transmit.push(descriptor);
            }
        }
        pool.recycle(frame);
        Ok(())
    }

    fn flush(&mut self, _: &mut Pool) -> Flushed {
        let unfinished = self.kick();
        Flushed {
            lost: std::mem::take(&mut self.lost),
            unfinished,
            ..Flushed::default()
        }
    }
}
