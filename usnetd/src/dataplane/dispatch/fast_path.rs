//! Forwards runs of frames that the switch's fast path recognises.
//!
//! The frames are first classified in place, and then moved to their queues together.

use std::vec::Drain;

use usnet_packet::Frame;

use crate::dataplane::handoff::Message;
use crate::dataplane::meta::FrameMeta;
use crate::dataplane::transmit::{Target, Transmitter};
use crate::switch::{Seconds, Switch, Verdict};

/// Scratch vectors, kept between calls so that forwarding allocates nothing.
#[derive(Default)]
pub(super) struct FastPath {
    /// The target of each frame whose flow belongs to this worker.
    targets: Vec<Target>,
    /// For each other frame: its index in the run, and the worker that owns its flow.
    handoffs: Vec<(u32, u32)>,
    /// The frames for `targets`, once the others are taken out from between them.
    local: Vec<Frame>,
}

impl FastPath {
    /// Forwards the frames up to the first that needs the slow path. Returns how many that were.
    #[inline(never)]
    pub(super) fn forward(
        &mut self,
        switch: &mut Switch,
        tx: &mut Transmitter,
        meta: FrameMeta,
        frames: &mut Drain<'_, Frame>,
        now: Seconds,
    ) -> usize {
        self.targets.clear();
        self.handoffs.clear();
        for (index, frame) in (0..).zip(frames.as_slice()) {
            match switch.fast_path(meta.arrival(now), frame) {
                Some(Verdict::Forward { to, hash, .. }) => self.targets.push((to, hash)),
                Some(Verdict::HandOff(worker)) => self.handoffs.push((index, worker as u32)),
                _ => break,
            }
        }
        let count = self.targets.len() + self.handoffs.len();
        if self.handoffs.is_empty() {
            tx.send_all(meta, &self.targets, frames);
            return count;
        }
        let (header, mut taken) = ((Message::Classify, tx.link_ref(meta)), 0);
        for &(index, worker) in &self.handoffs {
            self.local.extend(frames.take((index - taken) as usize));
            let Some(frame) = frames.next() else { break };
            tx.hand_off(worker as usize, header, frame);
            taken = index + 1;
        }
        self.local.extend(frames.take(count - taken as usize));
        tx.send_all(meta, &self.targets, &mut self.local.drain(..));
        count
    }

    /// The same target for `count` frames that another worker has classified.
    pub(super) fn repeat(&mut self, target: Target, count: usize) -> &[Target] {
        self.targets.clear();
        self.targets.resize(count, target);
        &self.targets
    }
}
