//! Reassembles IP fragments, the kernel's too, because only a whole datagram shows its flow.

use std::collections::BTreeMap;

use usnet_packet::{Fragment, Frame, Offload, Pool, Reassembly, ReassemblyOutcome};

use crate::switch::{Arrival, EndpointId, InterfaceId, Link, Seconds};

/// The wire and the kernel each get this much memory for fragments. Linux allows itself 4 MiB.
const MEMORY: usize = 16 << 20;
const MEMORY_PER_ENDPOINT: usize = 256 << 10;
const MIN_IPV4_MTU: u16 = 68;
const MIN_IPV6_MTU: u16 = 1280;

/// Each link has its own memory, so none can evict another's fragments.
#[derive(Debug, Default)]
pub struct Fragments(BTreeMap<Link, Reassembly>);

impl Fragments {
    pub(super) fn add(
        &mut self,
        at: Arrival,
        fragment: &Fragment,
        frame: &Frame,
        pool: &mut Pool,
    ) -> ReassemblyOutcome {
        let table = self.0.entry(at.from).or_insert_with(|| match at.from {
            Link::Nic | Link::Kernel | Link::Relay => Reassembly::new(MEMORY),
            Link::Endpoint(_) => Reassembly::new(MEMORY_PER_ENDPOINT),
        });
        table.add(at.interface.0 as u16, fragment, frame, at.now, pool)
    }

    pub(crate) fn remove(&mut self, endpoint: EndpointId) {
        self.0.remove(&Link::Endpoint(endpoint));
    }

    /// Discards the datagrams that have timed out. Returns whether any are left.
    pub(crate) fn sweep(&mut self, now: Seconds) -> bool {
        self.0.values_mut().for_each(|table| table.expire(now));
        self.0.values().any(|table| table.memory() > 0)
    }

    /// How many of an interface's fragments have timed out or been evicted since the last call.
    pub fn take_abandoned(&mut self, interface: InterfaceId) -> u64 {
        let take = |table: &mut Reassembly| table.take_abandoned(interface.0 as u16);
        self.0.values_mut().map(take).sum()
    }
}

/// Sets the size at which a reassembled datagram is fragmented again. Unless it stays whole, it keeps
/// the sender's fragment size, which may be the path MTU.
pub(super) fn set_fragment_size(frame: &mut Frame, from: Link, stays_whole: bool) {
    // A peer must not be able to make the switch send tiny fragments.
    let min_size = match from {
        Link::Nic => MIN_IPV6_MTU,
        _ => MIN_IPV4_MTU,
    };
    if let Offload::Reassembled { size, .. } = &mut frame.offload {
        let kept = size.filter(|_| !stays_whole);
        *size = kept.and_then(|size| size.get().max(min_size).try_into().ok());
    }
}
