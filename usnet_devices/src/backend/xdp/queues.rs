//! Frames in and out of `AF_XDP` sockets. The first half of a socket's memory is for receiving and
//! the second for sending, so the two directions share nothing.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv, send};

use super::Settings;
use super::ring::{ENTRIES, Kind, Ring};
use crate::os::{Context, Mapping, socket, while_busy};
use crate::packet::{Content, Packet};
use crate::queue::{Batch, Capabilities, Flushed, Full, Queues, Receive, Transmit};
use crate::{Frame, Offload, Pool};

/// Gives each socket its memory and rings, and binds it to its queue.
pub(in crate::backend) fn open(
    sockets: Vec<OwnedFd>,
    interface: u32,
    mtu: usize,
    settings: Settings,
) -> io::Result<Queues> {
    let mut queues = Queues::default();
    for (queue, socket) in (0..).zip(sockets) {
        let (chunk_len, fd) = (settings.chunk_len as usize, socket.as_fd());
        let half = ENTRIES as usize * chunk_len;
        let mut memory = Mapping::anonymous(2 * half)?;
        socket::register_umem(fd, &memory, settings.chunk_len).context("locking AF_XDP memory")?;
        let sender = Sender {
            socket: socket.try_clone()?,
            memory: memory.split_off(half),
            transmit: Ring::new(fd, Kind::Transmit)?,
            completion: Ring::new(fd, Kind::Completion)?,
            free: (0..half).step_by(chunk_len).collect(),
            base: half,
            chunk_len,
            mtu,
            lost: 0,
        };
        let (receive, mut fill) = (Ring::new(fd, Kind::Receive)?, Ring::new(fd, Kind::Fill)?);
        sender
            .free
            .iter()
            .for_each(|&chunk| fill.push((chunk as u64).to_ne_bytes()));
        fill.publish();

        let (mode, name) = match settings.zero_copy {
            true => (libc::XDP_ZEROCOPY, "zero-copy"),
            false => (libc::XDP_COPY, "copy"),
        };
        // A queue stays busy for some milliseconds after its last socket was closed.
        while_busy(|| socket::bind_xdp(fd, interface, queue, mode | libc::XDP_USE_NEED_WAKEUP))
            .context(format_args!(
                "binding AF_XDP to queue {queue} in {name} mode"
            ))?;
        if queue < settings.transmit_queues {
            queues.transmit.push(Box::new(sender));
        }
        queues.receive.push(Box::new(Receiver {
            socket,
            memory,
            receive,
            fill,
            settings,
            lost: 0,
        }));
    }
    Ok(queues)
}

struct Receiver {
    socket: OwnedFd,
    memory: Mapping,
    receive: Ring<16>,
    fill: Ring<8>,
    settings: Settings,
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
            let [address @ .., a, b, c, d, _, _, _, _] = self.receive.pop();
            let mut frame = pool.take(u32::from_ne_bytes([a, b, c, d]) as usize);
            self.memory
                .read(u64::from_ne_bytes(address) as usize, &mut frame);
            self.fill.push(address);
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
    let Content::Ip(ip) = Packet::parse(frame).ok()?.content else {
        return None;
    };
    let place = ip.checksum_place()?;
    (frame[place.position()..][..2] == ip.pseudo_header().to_be_bytes())
        .then_some(Offload::Partial(place))
}

struct Sender {
    socket: OwnedFd,
    memory: Mapping,
    transmit: Ring<16>,
    completion: Ring<8>,
    /// The offsets in `memory` of the chunks that we hold.
    free: Vec<usize>,
    /// Where `memory` starts in the kernel's view.
    base: usize,
    chunk_len: usize,
    mtu: usize,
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
                .push(u64::from_ne_bytes(self.completion.pop()) as usize - self.base);
        }
        self.completion.publish();
        self.transmit.outstanding() > 0 && self.transmit.needs_wakeup()
    }
}

impl Transmit for Sender {
    fn capabilities(&self) -> Capabilities {
        Capabilities::plain(self.mtu)
    }

    fn enqueue(&mut self, frame: Frame, pool: &mut Pool) -> Result<(), Full> {
        if self.free.is_empty() {
            self.kick();
        }
        if frame.len() > self.chunk_len {
            self.lost += 1;
        } else {
            let Some(chunk) = self.free.pop() else {
                return Err(Full(frame));
            };
            self.memory.write(chunk, &frame);
            let mut descriptor = [0; 16];
            descriptor[..8].copy_from_slice(&((self.base + chunk) as u64).to_ne_bytes());
            descriptor[8..12].copy_from_slice(&(frame.len() as u32).to_ne_bytes());
            self.transmit.push(descriptor);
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
