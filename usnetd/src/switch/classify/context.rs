//! The input and the output that the steps of the slow path share.

use usnet_packet::{Frame, Ip, Packet, TcpFlags, Transport, Tuple, is_peer};

use crate::switch::claims::Match;
use crate::switch::flows::{Flow, Flows};
use crate::switch::table::Slot;
use crate::switch::topology::{HostAddresses, Interface, Topology};
use crate::switch::{DropReason, ForwardReason, InterfaceId, Link, Seconds, Translation, Verdict};

/// Where and when a frame came to the switch.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    pub(super) interface: InterfaceId,
    pub(super) from: Link,
    pub(super) now: Seconds,
}

impl Arrival {
    #[inline(always)]
    pub(crate) fn new(interface: InterfaceId, from: Link, now: Seconds) -> Self {
        Self {
            interface,
            from,
            now,
        }
    }
}

/// What a step decides. Steps only read the frame; the slow path makes the changes.
pub(super) enum Decision {
    Verdict(Verdict),
    /// No stack takes the packet. The switch may answer it.
    Unclaimed,
    /// The segment is for a connection of a dead endpoint, and gets a RST.
    Orphaned,
    /// The packet goes to the wire after NAT.
    Translate(Translation),
}

/// Whether the packet is a SYN without ACK.
#[inline(always)]
pub(super) fn is_syn(ip: &Ip) -> bool {
    matches!(ip.transport, Transport::Tcp(flags) if flags.is_initial_syn())
}

#[inline(always)]
pub(super) fn is_reset(ip: &Ip) -> bool {
    matches!(ip.transport, Transport::Tcp(flags) if flags.has(TcpFlags::RST))
}

/// The IP packet that is being classified, and the topology around it.
pub(super) struct Context<'a> {
    pub(super) at: Arrival,
    pub(super) topology: &'a Topology,
    pub(super) packet: &'a Packet,
    pub(super) ip: &'a Ip,
    pub(super) frame: &'a Frame,
}

impl Context<'_> {
    #[inline]
    pub(super) fn host(&self) -> &HostAddresses {
        self.topology.host()
    }

    #[inline]
    pub(super) fn interface(&self) -> &Interface {
        &self.topology[self.at.interface]
    }

    #[inline]
    pub(super) fn claim_for(&self, tuple: &Tuple) -> Option<Match<'_>> {
        self.topology.claim_for(self.at.interface, tuple)
    }

    #[inline]
    pub(super) fn forward(&self, to: Link, reason: ForwardReason) -> Decision {
        Decision::Verdict(Verdict::forward(to, &self.ip.inbound(), reason))
    }

    /// Checks that `to` may get the packet. The kernel gets only what is fully validated, but on
    /// any MAC address, since it may bridge. An endpoint validates for itself.
    #[inline]
    pub(super) fn validate_for(&self, to: Link) -> Result<(), DropReason> {
        match to {
            Link::Host if !self.topology.has_kernel() => Err(DropReason::NoKernel),
            Link::Host => Ok(self.ip.validate(self.frame)?),
            _ if self.interface().is_host_mac(self.packet.destination_mac) => Ok(()),
            _ => Err(DropReason::Unsolicited),
        }
    }

    /// Whether the packet replies to a recent request of the kernel's DHCP client.
    #[inline]
    pub(super) fn is_dhcp_reply(&self) -> bool {
        let dhcp = self.ip.dhcp(self.frame);
        dhcp.is_some_and(|reply| self.interface().expects_dhcp_reply(reply, self.at.now))
    }

    /// A RST, an ICMP error or an echo reply is itself a reply, and starts no flow.
    #[inline]
    pub(super) fn expects_reply(&self) -> bool {
        !is_reset(self.ip) && !matches!(self.ip.transport, Transport::EchoReply | Transport::Icmp)
    }

    /// Looks a flow up, and removes it instead if it is [stale](Flow::is_stale).
    #[inline]
    pub(super) fn find_flow(&self, flows: &mut Flows, tuple: &Tuple) -> Option<Slot> {
        let slot = flows.find(tuple, Some(self.at.interface), self.at.now)?;
        if flows[slot].is_stale(self.topology, self.at.interface, tuple) {
            flows.remove(slot);
            return None;
        }
        Some(slot)
    }

    /// The flow with the tuple of an outgoing packet, whoever owns it.
    #[inline]
    pub(super) fn find_outbound_flow(&self, flows: &mut Flows) -> Option<Slot> {
        match self.ip.transport {
            Transport::EchoReply | Transport::Icmp => None,
            _ => self.find_flow(flows, &self.ip.outbound()),
        }
    }

    /// Starts a flow for the sender, if a reply to this outgoing packet can come.
    #[inline]
    pub(super) fn learn_flow(&self, flows: &mut Flows) -> Result<(), DropReason> {
        let Self { at, ip, .. } = *self;
        if self.expects_reply() && is_peer(ip.destination) {
            let user = self.topology.user_of(at.from);
            let mut flow = Flow::new(at.from, user, at.interface, at.now);
            flow.send(ip, self.frame, at.now);
            (flows.add(ip.outbound(), flow, at.now)).ok_or(DropReason::FlowTableFull)?;
        }
        Ok(())
    }
}
