//! Keeps new connections waiting while a listening socket passes from one process to the next, as
//! the kernel's backlog does under socket activation.

use std::collections::{BTreeMap, VecDeque};

use usnet_control::{Claim, Protocol};
use usnet_packet::{Frame, Offload, Pool, Tuple, wildcard};

use super::verdict::OrDrop;
use super::{Arrival, DropReason, InterfaceId, Seconds, Verdict};

/// How long a port, and a frame for it, waits for the next process.
pub(super) const TIMEOUT: Seconds = 30;
const MAX_PORTS: usize = 4096;
/// Four for each connection of a backlog of Linux's default `somaxconn`.
const MAX_FRAMES: usize = 16_384;
const MAX_BYTES: usize = 16 << 20;

/// A SYN, a handover, or a segment that follows one. It is copied, since a NIC's buffer must not be kept.
#[derive(Debug)]
struct ParkedFrame {
    interface: InterfaceId,
    port: u16,
    bytes: Vec<u8>,
    offload: Offload,
    expires: Seconds,
}

#[derive(Debug, Default)]
pub struct Parking {
    /// The claims that have ended, each with the time until which it is expected back.
    ports: BTreeMap<(InterfaceId, Claim), Seconds>,
    /// Oldest first.
    waiting: VecDeque<ParkedFrame>,
    /// Those whose wait is over.
    ready: VecDeque<ParkedFrame>,
    bytes: usize,
}

impl Parking {
    pub(super) fn expect(&mut self, on: InterfaceId, claim: Claim, now: Seconds) {
        if self.ports.len() < MAX_PORTS {
            self.ports.insert((on, claim), now + TIMEOUT);
        }
    }

    /// Whether a listener is expected for this tuple, whose local address must be the host's.
    pub(super) fn expects(&self, on: InterfaceId, tuple: &Tuple, now: Seconds) -> bool {
        [tuple.local, wildcard(tuple.local)].iter().any(|&address| {
            let claim = Claim::port(Protocol(tuple.protocol), address, tuple.local_port);
            self.ports.get(&(on, claim)).is_some_and(|&end| now < end)
        })
    }

    /// Copies a frame, if there is room for it.
    pub(super) fn park(&mut self, at: Arrival, port: u16, frame: &Frame) -> OrDrop {
        if self.waiting.len() + self.ready.len() >= MAX_FRAMES
            || self.bytes + frame.len() > MAX_BYTES
        {
            return Err(DropReason::LinkFull);
        }
        self.bytes += frame.len();
        self.waiting.push_back(ParkedFrame {
            interface: at.interface,
            port,
            bytes: frame.to_vec(),
            offload: frame.offload,
            expires: at.now + TIMEOUT,
        });
        Ok(Verdict::Parked)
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
        self.bytes -= parked.bytes.len();
        Some((parked.interface, pool.copy(&parked.bytes, parked.offload)))
    }

    /// Frees what has expired. Returns whether anything is left.
    pub(super) fn sweep(&mut self, now: Seconds) -> bool {
        self.ports.retain(|_, end| now < *end);
        while let Some(parked) = self.waiting.pop_front_if(|it| it.expires <= now) {
            self.bytes -= parked.bytes.len();
        }
        !(self.ports.is_empty() && self.waiting.is_empty())
    }
}
