//! Which worker classifies a frame. Each worker has its own switch, with a copy of all claims and
//! the flows whose [hash](Topology::flow_hash) selects it.

use usnet_packet::probe::ProbeResult;
use usnet_packet::{Content, Packet};

use super::Link;
use super::topology::Topology;

/// The most workers. Each needs its own pair of rings in an endpoint's channel.
pub(crate) const MAX_WORKERS: usize = usnet_devices::channel::ring::MAX_PAIRS;

/// Selects the worker for a frame. `index` is this worker's number, out of `count`.
#[derive(Clone, Copy, Debug)]
pub struct WorkerSelector {
    pub(crate) index: usize,
    pub(crate) count: usize,
}

impl WorkerSelector {
    /// The worker that owns the flow with this hash, unless that is this worker.
    #[inline(always)]
    pub(crate) fn hand_off_flow(&self, hash: u32) -> Option<usize> {
        let count = Some(self.count as u32).filter(|&count| count > 1)?;
        Some((hash % count) as usize).filter(|&owner| owner != self.index)
    }

    /// As [`Self::hand_off_flow`], for any packet. An ICMP error goes with the flow that it quotes.
    /// Worker 0 gets what has no flow, and DHCP, whose replies do not mirror the requests' addresses.
    #[inline]
    pub(crate) fn hand_off(
        &self,
        topology: &Topology,
        from: Link,
        packet: &Packet,
        frame: &[u8],
    ) -> Option<usize> {
        if self.count == 1 {
            return None;
        }
        self.hand_off_flow(match &packet.content {
            Content::Ip(ip) if ip.dhcp(frame).is_none() => {
                let quoted = ip.icmp_error(frame).map(|error| error.tuple);
                topology.flow_hash(&quoted.unwrap_or(ip.inbound()))
            }
            // A local stack's fragments are reassembled where they arrive, which keeps its flows in
            // order. A NIC may spread one datagram over its queues, so worker 0 gets the wire's.
            Content::Fragment(_) if from != Link::Nic => return None,
            _ => 0,
        })
    }

    /// The worker that sent a probe. Its index is in the token, since NAT may change the tuple.
    pub(crate) fn sender_of(&self, topology: &Topology, result: &ProbeResult) -> usize {
        match result {
            ProbeResult::Probe { token, .. }
            | ProbeResult::EchoReply { token }
            | ProbeResult::Error { token, .. } => *token as usize % MAX_WORKERS % self.count,
            ProbeResult::Reset(tuple) | ProbeResult::SynAck(tuple) => {
                topology.flow_hash(tuple) as usize % self.count
            }
        }
    }
}
