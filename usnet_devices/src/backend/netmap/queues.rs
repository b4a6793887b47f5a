//! A port's rings behind the queue interface.

use std::io;
use std::mem;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use netmap_sys::netmap::{NS_BUF_CHANGED, NS_MOREFRAG};
use usnet_packet::{Batch, Capabilities};
use usnet_packet::{Frame, Pool};
use usnet_sys::netmap::Lender;

use super::Driver;
use super::ring::Ring;
use crate::queue::{Flushed, Full, Receive, Transmit};

/// How many flushes ask a NIC again for frames that it has not yet reported as sent.
const MAX_NUDGES: u8 = 100;

/// All receive rings of a port, since one system call serves them all.
pub(super) struct Receiver {
    pub(super) driver: Arc<dyn Driver>,
    /// Each with whether it is in the middle of a frame that fills several slots.
    pub(super) rings: Vec<(Ring, bool)>,
    /// Where there is one, frames take their buffers out of the ring instead of copying them.
    pub(super) lender: Option<Arc<Lender>>,
    pub(super) lost: u64,
}

impl Receive for Receiver {
    fn dequeue(&mut self, batch: &mut Batch, pool: &mut Pool) -> io::Result<()> {
        self.driver.receive()?;
        for (ring, split) in &mut self.rings {
            for _ in 0..ring.space().min(Batch::MAX_FRAMES as u32) {
                if batch.is_full() {
                    break;
                }
                let (len, flags) = ring.describe();
                // Only a sender with offloads on makes a frame that is longer than a buffer.
                let whole = !mem::replace(split, flags & NS_MOREFRAG != 0) && !*split;
                let mut changed = 0;
                match ring.buffer().filter(|_| whole && len <= ring.buffers.len) {
                    None => self.lost += u64::from(!*split),
                    Some(offset) => {
                        let mut loan = self.lender.as_ref().and_then(Lender::lend);
                        if let Some(loan) =
                            loan.take_if(|loan| loan.trade(&ring.region, ring.slot(ring.head).0))
                        {
                            changed = NS_BUF_CHANGED;
                            batch.push(pool.adopt(loan, len));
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

pub(super) struct Sender {
    pub(super) driver: Arc<dyn Driver>,
    pub(super) ring: Ring,
    pub(super) mtu: usize,
    /// A NIC may take only some frames in one call. A pipe or the kernel takes all.
    pub(super) is_nic: bool,
    pub(super) nudges: u8,
    pub(super) lost: u64,
}

impl Sender {
    /// A failure shows on the receiving side, and here as a ring that stays full.
    fn synchronize(&self) {
        self.ring.publish();
        let _ = self.driver.transmit();
    }
}

impl Transmit for Sender {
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
        if let Some(loan) = frame.netmap_buffer()
            && loan.trade(&ring.region, ring.slot(ring.head).0)
        {
            ring.advance(len, NS_BUF_CHANGED);
        } else if let Some(offset) = ring.buffer().filter(|_| len <= ring.buffers.len) {
            ring.region.fill(offset, &frame);
            ring.advance(len, 0);
        } else {
            self.lost += 1;
        }
        self.nudges = 0;
        pool.recycle(frame);
        Ok(())
    }

    fn flush(&mut self, _: &mut Pool) -> Flushed {
        self.synchronize();
        self.nudges = self.nudges.saturating_add(1);
        Flushed {
            lost: mem::take(&mut self.lost),
            unfinished: self.is_nic
                && self.ring.space() + 1 < self.ring.slots
                && self.nudges < MAX_NUDGES,
            ..Flushed::default()
        }
    }
}
