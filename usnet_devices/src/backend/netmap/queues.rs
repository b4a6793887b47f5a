//! A port's rings behind the queue interface.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::{io, mem};

use netmap_sys::netmap::{NS_BUF_CHANGED, NS_MOREFRAG};
use usnet_packet::{Batch, Capabilities, Frame, Pool};
use usnet_sys::netmap;
use usnet_sys::netmap::SpareBuffers;

use super::ring::NetmapRing;
use crate::queue::{Flushed, Full, Receive, Transmit};

/// The system calls behind a port's rings, as a trait so that tests can simulate the kernel.
pub trait Driver: Send + Sync {
    /// `NIOCRXSYNC`: returns the slots that were read, and makes new frames visible.
    fn receive(&self) -> io::Result<()>;
    /// `NIOCTXSYNC`: sends the filled slots, and returns those that were sent.
    fn transmit(&self) -> io::Result<()>;
    /// The descriptor that becomes readable when frames arrive.
    fn readiness(&self) -> BorrowedFd<'_>;
}

impl Driver for OwnedFd {
    fn receive(&self) -> io::Result<()> {
        netmap::synchronize(self.as_fd(), false)
    }

    fn transmit(&self) -> io::Result<()> {
        netmap::synchronize(self.as_fd(), true)
    }

    fn readiness(&self) -> BorrowedFd<'_> {
        self.as_fd()
    }
}

/// After this many flushes with no new frame, `flush` stops reporting a NIC's frames as unsent.
const MAX_IDLE_FLUSHES: u8 = 100;

/// All receive rings of a port, since one system call serves them all.
pub(super) struct NetmapReceiver {
    pub(super) driver: Arc<dyn Driver>,
    /// Each ring, and whether it is in the middle of a frame that spans several slots.
    pub(super) rings: Vec<(NetmapRing, bool)>,
    /// With spare buffers, a frame takes its buffer out of the ring instead of being copied.
    pub(super) spares: Option<Arc<SpareBuffers>>,
    pub(super) lost: u64,
}

impl Receive for NetmapReceiver {
    fn dequeue(&mut self, batch: &mut Batch, pool: &mut Pool) -> io::Result<()> {
        self.driver.receive()?;
        for (ring, is_mid_frame) in &mut self.rings {
            for _ in 0..ring.space().min(Batch::MAX_FRAMES as u32) {
                if batch.is_full() {
                    break;
                }
                let (len, flags) = ring.len_and_flags();
                // A frame that spans slots is dropped. Only a sender with offloads on makes one.
                let whole = !mem::replace(is_mid_frame, flags & NS_MOREFRAG != 0) && !*is_mid_frame;
                let mut changed = 0;
                match ring.buffer(len).filter(|_| whole) {
                    None => self.lost += u64::from(!*is_mid_frame),
                    Some(offset) => {
                        let mut buffer = self.spares.as_ref().and_then(SpareBuffers::take);
                        if let Some(buffer) = buffer.take_if(|buffer| ring.swap(buffer)) {
                            changed = NS_BUF_CHANGED;
                            batch.push(pool.adopt(buffer, len));
                        } else {
                            let mut frame = pool.take(len);
                            ring.region.read(offset, &mut frame);
                            batch.push(frame);
                        }
                    }
                }
                ring.advance(len, changed);
            }
            ring.publish();
        }
        // The next batch starts with another ring.
        self.rings.rotate_left(1);
        Ok(())
    }

    fn prepare_to_sleep(&mut self) -> bool {
        // This also gives the slots that we have read back to the sender.
        self.driver.receive().is_ok() && self.rings.iter().all(|(ring, _)| ring.space() == 0)
    }

    fn readiness(&self) -> BorrowedFd<'_> {
        self.driver.readiness()
    }

    fn take_lost(&mut self) -> u64 {
        mem::take(&mut self.lost)
    }
}

pub(super) struct NetmapSender {
    driver: Arc<dyn Driver>,
    ring: NetmapRing,
    mtu: usize,
    /// A NIC may send only some frames in one call. A pipe or the host ring takes all.
    is_nic: bool,
    idle_flushes: u8,
    lost: u64,
}

impl NetmapSender {
    pub(super) fn new(driver: Arc<dyn Driver>, ring: NetmapRing, mtu: usize, is_nic: bool) -> Self {
        Self {
            driver,
            ring,
            mtu,
            is_nic,
            idle_flushes: 0,
            lost: 0,
        }
    }

    /// Passes the filled slots to the kernel. Errors are left for the receiving side to report.
    fn synchronize(&self) {
        self.ring.publish();
        let _ = self.driver.transmit();
    }
}

impl Transmit for NetmapSender {
    fn capabilities(&self) -> Capabilities {
        Capabilities::plain(self.mtu)
    }

    fn enqueue(&mut self, mut frame: Frame, pool: &mut Pool) -> Result<(), Full> {
        if self.ring.space() == 0 {
            self.synchronize();
            if self.ring.space() == 0 {
                return Err(Full(frame));
            }
        }
        let (ring, len) = (&mut self.ring, frame.len());
        if let Some(buffer) = frame.netmap_buffer()
            && ring.swap(buffer)
        {
            ring.advance(len, NS_BUF_CHANGED);
        } else if let Some(offset) = ring.buffer(len) {
            ring.region.fill(offset, &frame);
            ring.advance(len, 0);
        } else {
            self.lost += 1;
        }
        self.idle_flushes = 0;
        pool.recycle(frame);
        Ok(())
    }

    fn flush(&mut self, _: &mut Pool) -> Flushed {
        self.synchronize();
        self.idle_flushes = self.idle_flushes.saturating_add(1);
        let is_sending = self.is_nic && self.ring.has_unsent();
        Flushed::new(
            &mut self.lost,
            is_sending && self.idle_flushes < MAX_IDLE_FLUSHES,
        )
    }
}
