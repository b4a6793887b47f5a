//! The input and the output that the steps of the slow path share.

use usnet_packet::{Frame, Ip, Packet, TcpFlags, Transport, Tuple, is_peer};

use crate::switch::claims::Match;
use crate::switch::connections::Connections;
use crate::switch::flows::{Flow, Flows};
use crate::switch::table::Slot;
use crate::switch::topology::{Interface, Topology};
use crate::switch::verdict::OrDrop;
use crate::switch::{Arrival, DropReason, ForwardReason, Link, Translation, Verdict};

/// What a step decides. Steps only read the frame; the slow path makes the changes.
pub(super) enum NextStep {
    Verdict(Verdict),
    /// No stack takes the packet. The switch may answer it.
    Unclaimed,
    /// A rule gives the peer's segment to the relay, unless it waits for a service's next listener.
    ForRelay,
    /// The segment is for a connection of a dead endpoint, and gets a RST.
    Orphaned,
    /// The segment waits for its port's next listener, and counts against that `user`.
    Park {
        user: u32,
    },
    /// The sender of this SYN is told that it cannot have the tuple.
    Taken,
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

/// The IP packet that is being classified, and the tables that decide it.
pub(super) struct Context<'a> {
    pub(super) at: Arrival,
    pub(super) topology: &'a Topology,
    pub(super) flows: &'a mut Flows,
    pub(super) connections: &'a mut Connections,
    pub(super) packet: &'a Packet,
    pub(super) ip: &'a Ip,
    pub(super) frame: &'a Frame,
}

impl<'a> Context<'a> {
    #[inline]
    pub(super) fn interface(&self) -> &'a Interface {
        &self.topology[self.at.interface]
    }

    #[inline]
    pub(super) fn claim_for(&self, tuple: &Tuple) -> Option<Match<'a>> {
        self.topology.claim_for(self.at.interface, tuple)
    }

    #[inline]
    pub(super) fn forward(&self, to: Link, reason: ForwardReason) -> NextStep {
        NextStep::Verdict(self.topology.forward(to, &self.ip.inbound(), reason))
    }

    /// Checks that `to` may get the packet. The kernel gets only validated packets, for any MAC address
    /// since it may bridge. An endpoint validates packets itself, but gets only those for the host's
    /// MAC.
    #[inline]
    pub(super) fn validate_for(&self, to: Link) -> OrDrop<()> {
        match to {
            Link::Kernel if !self.topology.kernel_enabled => Err(DropReason::NoKernel),
            Link::Kernel => Ok(self.ip.validate(self.frame)?),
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

    /// Whether the packet can start a flow. A RST, an ICMP error or an echo reply cannot.
    #[inline]
    pub(super) fn expects_reply(&self) -> bool {
        !is_reset(self.ip) && !matches!(self.ip.transport, Transport::EchoReply | Transport::Icmp)
    }

    /// Looks a flow up, and removes it instead if it is [stale](Flow::is_stale).
    #[inline]
    pub(super) fn find_flow(&mut self, tuple: &Tuple) -> Option<Slot> {
        let interface = self.at.interface;
        let slot = self.flows.find(tuple, Some(interface), self.at.now)?;
        if self.flows.table[slot].is_stale(self.topology, interface, tuple) {
            self.flows.remove(slot);
            return None;
        }
        Some(slot)
    }

    /// The flow with the tuple of an outgoing packet, whoever owns it.
    #[inline]
    pub(super) fn find_outbound_flow(&mut self) -> Option<Slot> {
        match self.ip.transport {
            Transport::EchoReply | Transport::Icmp => None,
            _ => self.find_flow(&self.ip.outbound()),
        }
    }

    /// Starts a flow for the sender, if a reply to this outgoing packet can come.
    #[inline]
    pub(super) fn learn_flow(&mut self) -> OrDrop<()> {
        let (at, ip) = (self.at, self.ip);
        if self.expects_reply() && is_peer(ip.destination) {
            let mut flow = Flow::new(self.topology.user_of(at.from), at);
            flow.send(ip, self.frame, at.now);
            (self.flows.add(ip.outbound(), flow, at.now)).ok_or(DropReason::FlowTableFull)?;
        }
        Ok(())
    }
}
