//! One flow: whose it is, how far it has come, and when it ends.

use usnet_control::{FlowStatus, Protocol};
use usnet_packet::{IcmpError, Ip, Transport, Tuple, protocol};

use super::tcp::Tracker;
use super::{InterfaceId, Link, Seconds};

/// How long a flow outlives its last packet, as in conntrack.
const UDP_ANSWERED: Seconds = 120;
const UNANSWERED_OR_ECHO: Seconds = 30;
const OTHER_PROTOCOLS: Seconds = 600;

const OWNER: u8 = 1;
const PEER: u8 = 2;

#[derive(Clone, Copy, Debug)]
pub(in crate::switch) struct Flow {
    pub(in crate::switch) owner: Link,
    /// Whose allowance an endpoint's flow counts against.
    pub(super) user: u32,
    /// An endpoint's flow counts only on its interface.
    interface: u8,
    pub(super) expires: Seconds,
    /// Who has taken part. Two flags that are set apart and read together would stall the processor.
    heard: u8,
    /// Whether it is UDP from one of the kernel's own sockets, and not from a container behind NAT.
    pub(in crate::switch) is_sockets: bool,
    tcp: Tracker,
}

impl Flow {
    pub(in crate::switch) fn new(
        owner: Link,
        user: u32,
        interface: InterfaceId,
        now: Seconds,
    ) -> Self {
        Self {
            owner,
            user,
            interface: interface.0 as u8,
            expires: now.saturating_add(UNANSWERED_OR_ECHO),
            heard: 0,
            is_sockets: false,
            tcp: Tracker::default(),
        }
    }

    /// One of the kernel's that began before the switch did.
    pub(super) fn adopted(expires: Seconds) -> Self {
        Self {
            expires,
            heard: OWNER | PEER,
            ..Self::new(Link::Host, 0, InterfaceId(0), 0)
        }
    }

    #[inline]
    pub(super) fn counts_on(&self, interface: Option<InterfaceId>) -> bool {
        self.owner == Link::Host || interface == Some(InterfaceId(self.interface.into()))
    }

    /// Whether both ends have spoken, and it has not been closed.
    pub(in crate::switch) fn is_established(&self) -> bool {
        self.heard == OWNER | PEER && !self.is_closed()
    }

    pub(in crate::switch) fn is_closed(&self) -> bool {
        self.tcp.is_closed()
    }

    /// The kernel's flows count as root's.
    pub(in crate::switch) fn is_shown_to(&self, viewer: u32) -> bool {
        viewer == 0 || viewer == self.user
    }

    pub(in crate::switch) fn status(&self, tuple: &Tuple, now: Seconds) -> FlowStatus {
        let state = match (self.is_closed(), self.is_established()) {
            (true, _) => "closed",
            (_, true) => "established",
            _ => "unanswered",
        };
        FlowStatus {
            protocol: Protocol(tuple.protocol),
            local: (tuple.local, tuple.local_port).into(),
            remote: (tuple.remote, tuple.remote_port).into(),
            owner: self.owner.into(),
            user: self.user,
            state: state.into(),
            expires: self.expires.saturating_sub(now),
        }
    }

    /// Notes a packet from the owner.
    #[inline]
    pub(in crate::switch) fn send(&mut self, ip: &Ip, frame: &[u8], now: Seconds) {
        let is_new = ip.tcp(frame).is_some_and(|tcp| self.tcp.send(&tcp));
        self.heard = OWNER | if is_new { 0 } else { self.heard };
        // What was routed has lost a hop. A container that makes up for that harms only itself.
        self.is_sockets = ip.transport == Transport::Udp
            && self.owner == Link::Host
            && matches!(ip.hop_limit(frame), 64 | 128 | 255);
        self.renew(ip, now);
    }

    /// Notes a packet from the peer, or returns `false` if it cannot belong to the flow.
    #[inline]
    pub(in crate::switch) fn receive(&mut self, ip: &Ip, frame: &[u8], now: Seconds) -> bool {
        let Some(takes_part) = ip
            .tcp(frame)
            .map_or(Some(true), |tcp| self.tcp.receive(&tcp))
        else {
            return false;
        };
        self.heard |= if takes_part { PEER } else { 0 };
        // What anyone could have sent keeps no flow alive, though it may end one sooner.
        let before = self.expires;
        self.renew(ip, now);
        if !takes_part {
            self.expires = self.expires.min(before);
        }
        true
    }

    /// Whether an ICMP error can be about a packet of this flow (RFC 5927 §4.1).
    pub(in crate::switch) fn explains(&self, complaint: &IcmpError) -> bool {
        complaint.tuple.protocol != protocol::TCP || self.tcp.may_be_in_flight(complaint.sequence)
    }

    fn renew(&mut self, ip: &Ip, now: Seconds) {
        let answered = self.heard == OWNER | PEER;
        self.expires = now.saturating_add(match ip.transport {
            Transport::Tcp(_) => self.tcp.life(answered),
            Transport::Udp if answered => UDP_ANSWERED,
            Transport::Other => OTHER_PROTOCOLS,
            _ => UNANSWERED_OR_ECHO,
        });
    }
}
