//! The queues of a TAP or a macvtap. Each frame takes one system call.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::uio::{readv, writev};
use usnet_packet::signal::SWITCH_MAC;
use usnet_packet::{Batch, Capabilities, Frame, MAX_FRAME_LEN, Pool};

use super::vnet;
use crate::queue::{Flushed, Full, Queues, Receive, Transmit};

pub(crate) fn open(device: OwnedFd, mtu: usize) -> io::Result<Queues> {
    let sender = TapSender {
        device: device.try_clone()?,
        mtu,
        lost: 0,
    };
    let receiver = TapReceiver {
        device,
        drained: false,
        lost: 0,
    };
    Ok(Queues::pair(receiver, sender))
}

/// Makes `queues` to the kernel pass the TAP the frames that the kernel is to send on another device.
pub(super) fn beside(
    queues: Vec<Box<dyn Transmit>>,
    device: &OwnedFd,
    mtu: usize,
) -> io::Result<Vec<Box<dyn Transmit>>> {
    let wrap = |queue| {
        let (device, lost) = (device.try_clone()?, 0);
        Ok(Box::new(BesideTap(queue, TapSender { device, mtu, lost })) as _)
    };
    queues.into_iter().map(wrap).collect()
}

struct BesideTap(Box<dyn Transmit>, TapSender);

impl Transmit for BesideTap {
    fn capabilities(&self) -> Capabilities {
        self.0.capabilities()
    }

    fn enqueue(&mut self, frame: Frame, pool: &mut Pool) -> Result<(), Full> {
        match frame.starts_with(&SWITCH_MAC) {
            true => self.1.enqueue(frame, pool),
            false => self.0.enqueue(frame, pool),
        }
    }

    fn flush(&mut self, pool: &mut Pool) -> Flushed {
        let mut flushed = self.0.flush(pool);
        flushed.lost += self.1.flush(pool).lost;
        flushed
    }
}

struct TapReceiver {
    device: OwnedFd,
    drained: bool,
    lost: u64,
}

impl Receive for TapReceiver {
    fn dequeue(&mut self, batch: &mut Batch, pool: &mut Pool) -> io::Result<()> {
        self.drained = false;
        while !batch.is_full() {
            let (mut header, mut frame) = ([0; vnet::LEN], pool.take(MAX_FRAME_LEN));
            let parts = &mut [IoSliceMut::new(&mut header), IoSliceMut::new(&mut frame)];
            let result = readv(&self.device, parts);
            if let Ok(len) = result {
                frame.truncate(len.saturating_sub(vnet::LEN));
                vnet::decode(header, 0, &mut frame);
                batch.push(frame);
                continue;
            }
            pool.recycle(frame);
            match result {
                Err(Errno::EAGAIN) => self.drained = true,
                // The kernel could not describe one frame's offloads, and dropped it.
                Err(Errno::EINVAL) => self.lost += 1,
                Ok(_) | Err(Errno::EINTR) => {}
                Err(error) => return Err(error.into()),
            }
            break;
        }
        Ok(())
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.drained
    }

    fn readiness(&self) -> BorrowedFd<'_> {
        self.device.as_fd()
    }

    fn take_lost(&mut self) -> u64 {
        std::mem::take(&mut self.lost)
    }
}

struct TapSender {
    device: OwnedFd,
    mtu: usize,
    lost: u64,
}

impl Transmit for TapSender {
    fn capabilities(&self) -> Capabilities {
        Capabilities::offloading(self.mtu)
    }

    fn enqueue(&mut self, frame: Frame, pool: &mut Pool) -> Result<(), Full> {
        let header = vnet::encode(&frame);
        let written = writev(&self.device, &[IoSlice::new(&header), IoSlice::new(&frame)]);
        self.lost += u64::from(written.is_err());
        pool.recycle(frame);
        Ok(())
    }

    fn flush(&mut self, _: &mut Pool) -> Flushed {
        Flushed::new(&mut self.lost, false)
    }
}
