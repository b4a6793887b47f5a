//! Which worker judges a frame. Each has a switch of its own, with the same claims as the others and
//! its own part of the flows.

use usnet_packet::{Content, Mac, Packet, Tuple};

use super::{EndpointId, InterfaceId, Link, Switch};

/// An Ethernet address that an endpoint has taken as its own.
pub type EndpointMac = (InterfaceId, Mac, EndpointId);

impl Switch {
    /// The worker that has the flow with this symmetric hash, unless it is this one.
    #[inline(always)]
    pub(super) fn other_worker_of(&self, hash: u32) -> Option<usize> {
        let workers = Some(self.settings.workers as u32).filter(|&workers| workers > 1)?;
        Some((hash % workers) as usize).filter(|&worker| worker != self.worker)
    }

    /// An ICMP error goes with the flow that it quotes. What has no flow goes to the first worker, as
    /// does DHCP, whose answers have other addresses than its requests.
    #[inline]
    pub(super) fn other_worker_for(
        &self,
        from: Link,
        packet: &Packet,
        frame: &[u8],
    ) -> Option<usize> {
        (self.settings.workers > 1).then_some(())?;
        self.other_worker_of(match &packet.content {
            Content::Ip(ip) if ip.dhcp(frame).is_none() => {
                let tuple = ip
                    .icmp_error(frame)
                    .map_or(ip.inbound(), |complaint| complaint.tuple);
                tuple.symmetric_hash()
            }
            // Joined here, they keep their place in their flow. A NIC may spread a datagram's.
            Content::Fragment(_) if from != Link::Nic => return None,
            _ => 0,
        })
    }

    /// This worker's number.
    pub fn worker(&self) -> usize {
        self.worker
    }

    /// The number of the worker that has a flow.
    pub fn worker_of(&self, tuple: &Tuple) -> usize {
        tuple.symmetric_hash() as usize % self.settings.workers
    }

    /// What the other workers must be told, if one was [added](Self::add_endpoint_mac) since the last call.
    #[inline]
    pub fn take_learned_mac(&mut self) -> Option<EndpointMac> {
        self.new_station.take()
    }

    /// Gives an attached endpoint an Ethernet address in place of any that it had.
    pub fn add_endpoint_mac(&mut self, (interface, mac, owner): EndpointMac) {
        let stations = &mut self.interfaces[interface.0].stations;
        stations.retain(|&(known, its)| its != owner && known != mac);
        stations.push((mac, owner));
    }
}
