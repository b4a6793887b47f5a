//! Wraps a queue to lose, duplicate and reorder frames. The same seed gives the same faults.

use usnet_devices::queue::{Flushed, Full, Transmit};
use usnet_packet::{Capabilities, Frame, Pool};

/// How likely each fault is for each frame, from 0 to 1.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// The frame is not sent.
    pub loss: f64,
    /// The frame is sent twice.
    pub duplication: f64,
    /// The frame is sent after the next one, or at the next flush.
    pub reordering: f64,
}

/// A transmit queue with faults.
pub struct Lossy {
    inner: Box<dyn Transmit>,
    faults: Faults,
    random: fastrand::Rng,
    held_back: Option<Frame>,
}

impl Lossy {
    /// Wraps `inner`.
    pub fn new(inner: Box<dyn Transmit>, faults: Faults, seed: u64) -> Self {
        Self {
            inner,
            faults,
            random: fastrand::Rng::with_seed(seed),
            held_back: None,
        }
    }

    /// Sends a frame that cannot be returned to the caller, and drops it if the queue is full.
    fn send_or_lose(&mut self, frame: Option<Frame>, pool: &mut Pool) {
        if let Some(Err(Full(frame))) = frame.map(|frame| self.inner.enqueue(frame, pool)) {
            pool.recycle(frame);
        }
    }
}

impl Transmit for Lossy {
    fn capabilities(&self) -> Capabilities {
        self.inner.capabilities()
    }

    fn enqueue(&mut self, frame: Frame, pool: &mut Pool) -> Result<(), Full> {
        if self.random.f64() < self.faults.loss {
            pool.recycle(frame);
            return Ok(());
        }
        if self.held_back.is_none() && self.random.f64() < self.faults.reordering {
            self.held_back = Some(frame);
            return Ok(());
        }
        if self.random.f64() < self.faults.duplication {
            let copy = pool.copy(&frame, frame.offload);
            self.send_or_lose(Some(copy), pool);
        }
        self.inner.enqueue(frame, pool)?;
        let late = self.held_back.take();
        self.send_or_lose(late, pool);
        Ok(())
    }

    fn flush(&mut self, pool: &mut Pool) -> Flushed {
        let late = self.held_back.take();
        self.send_or_lose(late, pool);
        self.inner.flush(pool)
    }
}
