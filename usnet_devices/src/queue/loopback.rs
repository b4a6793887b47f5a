//! A queue within one process. It passes on the buffers themselves, without copying.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::{io, mem};

use parking_lot::Mutex;
use usnet_packet::{Batch, Capabilities, Frame, Pool};

use super::{Doorbell, Flushed, Full, Receive, Transmit};

/// The two ends of a queue that holds up to `capacity` frames.
pub fn loopback(
    capabilities: Capabilities,
    capacity: usize,
) -> io::Result<(Box<dyn Transmit>, Box<dyn Receive>)> {
    let shared = Arc::<Mutex<LoopbackQueue>>::default();
    let event = usnet_sys::eventfd()?;
    let sender = LoopbackSender {
        shared: Arc::clone(&shared),
        doorbell: Arc::new(Doorbell::Event(event.try_clone()?)),
        capabilities,
        capacity,
    };
    Ok((
        Box::new(sender),
        Box::new(LoopbackReceiver { shared, event }),
    ))
}

#[derive(Default)]
struct LoopbackQueue {
    frames: VecDeque<Frame>,
    sleeping: bool,
}

struct LoopbackSender {
    shared: Arc<Mutex<LoopbackQueue>>,
    doorbell: Arc<Doorbell>,
    capabilities: Capabilities,
    capacity: usize,
}

impl Transmit for LoopbackSender {
    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn enqueue(&mut self, frame: Frame, _: &mut Pool) -> Result<(), Full> {
        let mut shared = self.shared.lock();
        if shared.frames.len() >= self.capacity {
            return Err(Full(frame));
        }
        shared.frames.push_back(frame);
        Ok(())
    }

    fn flush(&mut self, _: &mut Pool) -> Flushed {
        let mut shared = self.shared.lock();
        let wake = !shared.frames.is_empty() && mem::take(&mut shared.sleeping);
        Flushed::waking(wake, &self.doorbell)
    }
}

struct LoopbackReceiver {
    shared: Arc<Mutex<LoopbackQueue>>,
    event: OwnedFd,
}

impl Receive for LoopbackReceiver {
    fn dequeue(&mut self, batch: &mut Batch, _: &mut Pool) -> io::Result<()> {
        let mut shared = self.shared.lock();
        shared.sleeping = false;
        while !batch.is_full()
            && let Some(frame) = shared.frames.pop_front()
        {
            batch.push(frame);
        }
        Ok(())
    }

    fn prepare_to_sleep(&mut self) -> bool {
        let mut shared = self.shared.lock();
        shared.sleeping = shared.frames.is_empty();
        shared.sleeping
    }

    fn readiness(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}
