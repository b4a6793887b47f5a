//! Keeps new connections waiting while a listening socket passes from one process to the next, as
//! the kernel's backlog does under socket activation.

use std::collections::{BTreeMap, VecDeque};

use usnet_control::{Claim, Protocol};
use usnet_packet::{Frame, Offload, Pool, Tuple, wildcard};

use super::verdict::OrDrop;
use super::{Arrival, DropReason, InterfaceId, Seconds, Verdict};

/// How long a port, and a frame for it, waits for the next process.
pub(super) const TIMEOUT: Seconds = 30;
/// What may wait for one user. That is four frames for each connection of a backlog of Linux's default
/// `somaxconn`.
const MAX_PORTS: usize = 2048;
const MAX_FRAMES: usize = 16_384;
const MAX_BYTES: usize = 16 << 20;
/// All users together get this many times as much.
const SHARES: usize = 4;

/// A SYN, a handover, or a segment that follows one. It is copied, since a NIC's buffer must not be kept.
#[derive(Debug)]
struct ParkedFrame {
    interface: InterfaceId,
    port: u16,
    user: u32,
    bytes: Vec<u8>,
    offload: Offload,
    expires: Seconds,
}

#[derive(Clone, Copy, Debug, Default)]
struct Usage {
    frames: usize,
    bytes: usize,
}

impl Usage {
    fn has_room(self, len: usize, shares: usize) -> bool {
        self.frames < shares * MAX_FRAMES && self.bytes + len <= shares * MAX_BYTES
    }
}

#[derive(Debug, Default)]
pub struct Parking {
    /// The claims that have ended, each with its user, and the time until which it is expected back.
    ports: BTreeMap<(InterfaceId, Claim), (u32, Seconds)>,
    /// Oldest first.
    waiting: VecDeque<ParkedFrame>,
    /// Those whose wait is over.
    ready: VecDeque<ParkedFrame>,
    by_user: BTreeMap<u32, Usage>,
    total: Usage,
}

impl Parking {
    pub(super) fn expect(&mut self, on: InterfaceId, claim: Claim, user: u32, now: Seconds) {
        let own = self.ports.values().filter(|it| it.0 == user).count();
        if own < MAX_PORTS && self.ports.len() < SHARES * MAX_PORTS {
            self.ports.insert((on, claim), (user, now + TIMEOUT));
        }
    }

    /// The user whose listener is expected for this tuple. Its local address must be the host's.
    pub(super) fn expected(&self, at: Arrival, tuple: &Tuple) -> Option<u32> {
        [tuple.local, wildcard(tuple.local)]
            .iter()
            .find_map(|&address| {
                let claim = Claim::port(Protocol(tuple.protocol), address, tuple.local_port);
                let &(user, end) = self.ports.get(&(at.interface, claim))?;
                (at.now < end).then_some(user)
            })
    }

    /// Copies a frame, if there is room for it.
    pub(super) fn park(&mut self, at: Arrival, port: u16, user: u32, frame: &Frame) -> OrDrop {
        let own = self.by_user.entry(user).or_default();
        if !own.has_room(frame.len(), 1) || !self.total.has_room(frame.len(), SHARES) {
            return Err(DropReason::LinkFull);
        }
        for usage in [own, &mut self.total] {
            (usage.frames, usage.bytes) = (usage.frames + 1, usage.bytes + frame.len());
        }
        self.waiting.push_back(ParkedFrame {
            interface: at.interface,
            port,
            user,
            bytes: frame.to_vec(),
            offload: frame.offload,
            expires: at.now + TIMEOUT,
        });
        Ok(Verdict::Parked)
    }

    fn uncount(&mut self, parked: &ParkedFrame) {
        for usage in [
            self.by_user.entry(parked.user).or_default(),
            &mut self.total,
        ] {
            (usage.frames, usage.bytes) = (usage.frames - 1, usage.bytes - parked.bytes.len());
        }
    }

    /// Ends the wait for a claim, and readies the frames for its port.
    pub(super) fn resume(&mut self, on: InterfaceId, claim: Claim) {
        self.ports.remove(&(on, claim));
        let is_for_claim = |it: &ParkedFrame| (it.interface, Some(it.port)) == (on, claim.port);
        if claim.protocol == Protocol::TCP && self.waiting.iter().any(is_for_claim) {
            let (ready, rest): (VecDeque<_>, _) = self.waiting.drain(..).partition(is_for_claim);
            self.ready.extend(ready);
            self.waiting = rest;
        }
    }

    #[inline]
    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    /// The next frame for [`Switch::classify_parked`](super::Switch::classify_parked).
    pub fn next_ready(&mut self, pool: &mut Pool) -> Option<(InterfaceId, Frame)> {
        let parked = self.ready.pop_front()?;
        self.uncount(&parked);
        Some((parked.interface, pool.copy(&parked.bytes, parked.offload)))
    }

    /// Frees what has expired. Returns whether anything is left.
    pub(super) fn sweep(&mut self, now: Seconds) -> bool {
        self.ports.retain(|_, &mut (_, end)| now < end);
        while let Some(parked) = self.waiting.pop_front_if(|it| it.expires <= now) {
            self.uncount(&parked);
        }
        self.by_user.retain(|_, usage| usage.frames > 0);
        !(self.ports.is_empty() && self.waiting.is_empty())
    }
}
