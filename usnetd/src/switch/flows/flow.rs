//! One flow: its owner, its state and its timeout.

use usnet_control::{FlowStatus, Protocol};
use usnet_packet::{IcmpError, Ip, Transport, Tuple, protocol};

use super::tcp::Tracker;
use crate::switch::topology::Topology;
use crate::switch::{Arrival, InterfaceId, Link, Seconds};

// Idle timeouts, as in conntrack.
const UDP_ANSWERED_TIMEOUT: Seconds = 120;
const UNANSWERED_OR_ECHO_TIMEOUT: Seconds = 30;
const GENERIC_TIMEOUT: Seconds = 600;

// The bits of `Flow::seen`.
const OWNER: u8 = 1;
const PEER: u8 = 2;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Flow {
    pub(crate) owner: Link,
    /// Whose quota the flow counts against. The kernel's flows are root's.
    pub(super) user: u32,
    interface: u8,
    pub(super) expires: Seconds,
    /// Which ends have sent. Two `bool`s, written separately and read together, would cause a
    /// store-forwarding stall.
    seen: u8,
    /// Whether it is UDP from one of the host's sockets, and not from a container behind NAT.
    pub(crate) is_kernel_udp_socket: bool,
    tcp: Tracker,
}

impl Flow {
    pub(crate) fn new(user: u32, at: Arrival) -> Self {
        Self {
            owner: at.from,
            user,
            interface: at.interface.0 as u8,
            expires: at.now.saturating_add(UNANSWERED_OR_ECHO_TIMEOUT),
            seen: 0,
            is_kernel_udp_socket: false,
            tcp: Tracker::default(),
        }
    }

    /// A kernel flow that began before the switch saw it.
    pub(super) fn adopted(expires: Seconds, is_kernel_udp_socket: bool) -> Self {
        Self {
            expires,
            seen: OWNER | PEER,
            is_kernel_udp_socket,
            ..Self::new(0, Arrival::new(InterfaceId(0), Link::Kernel, 0))
        }
    }

    /// The kernel's flows are valid on all interfaces, an endpoint's only on its own.
    #[inline]
    pub(super) fn is_valid_on(&self, interface: Option<InterfaceId>) -> bool {
        self.owner == Link::Kernel || interface == Some(InterfaceId(self.interface.into()))
    }

    /// Whether both ends have sent, and the flow has not been closed.
    pub(crate) fn is_established(&self) -> bool {
        self.seen == OWNER | PEER && !self.is_closed()
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.tcp.is_closed()
    }

    /// Whether another local stack's SYN replaces the flow. An unanswered flow may be a `connect`
    /// in progress, and yields only to a stack that holds the port.
    pub(crate) fn yields_to_syn(&self, sender_holds_port: bool) -> bool {
        self.is_closed() || (sender_holds_port && !self.is_established())
    }

    /// Whether the kernel's UDP socket has been closed. No packet signals that, but it must be so if an
    /// endpoint has since claimed the port.
    #[inline]
    pub(crate) fn is_stale(&self, topology: &Topology, on: InterfaceId, tuple: &Tuple) -> bool {
        self.is_kernel_udp_socket
            && (topology.claim_for(on, tuple)).is_some_and(|claim| claim.excludes(Link::Kernel))
    }

    pub(crate) fn is_visible_to(&self, viewer: u32) -> bool {
        viewer == 0 || viewer == self.user
    }

    pub(crate) fn status(&self, tuple: &Tuple, now: Seconds) -> FlowStatus {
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

    /// Tracks a packet from the owner.
    #[inline]
    pub(crate) fn send(&mut self, ip: &Ip, frame: &[u8], now: Seconds) {
        let is_new = ip.tcp(frame).is_some_and(|tcp| self.tcp.send(&tcp));
        self.seen = OWNER | if is_new { 0 } else { self.seen };
        // A container's packet was routed, so its TTL is below the usual initial values. A container
        // that fakes such a TTL can only lose its own flow.
        self.is_kernel_udp_socket = ip.transport == Transport::Udp
            && self.owner == Link::Kernel
            && matches!(ip.hop_limit(frame), 64 | 128 | 255);
        self.restart_timeout(ip, now);
    }

    /// Tracks a packet from the peer, or returns false if it cannot belong to the flow.
    #[inline]
    pub(crate) fn receive(&mut self, ip: &Ip, frame: &[u8], now: Seconds) -> bool {
        let segment = ip.tcp(frame);
        let Some(peer_is_alive) = segment.map_or(Some(true), |tcp| self.tcp.receive(&tcp)) else {
            return false;
        };
        self.seen |= if peer_is_alive { PEER } else { 0 };
        // A segment that anyone could have forged may shorten the timeout, but not extend it.
        let before = self.expires;
        self.restart_timeout(ip, now);
        if !peer_is_alive {
            self.expires = self.expires.min(before);
        }
        true
    }

    /// Whether an ICMP error can be about a packet of this flow (RFC 5927 §4.1).
    pub(crate) fn may_have_caused(&self, error: &IcmpError) -> bool {
        error.tuple.protocol != protocol::TCP || self.tcp.may_be_in_flight(error.sequence)
    }

    fn restart_timeout(&mut self, ip: &Ip, now: Seconds) {
        let answered = self.seen == OWNER | PEER;
        self.expires = now.saturating_add(match ip.transport {
            Transport::Tcp(_) => self.tcp.timeout(answered),
            Transport::Udp if answered => UDP_ANSWERED_TIMEOUT,
            Transport::Other => GENERIC_TIMEOUT,
            _ => UNANSWERED_OR_ECHO_TIMEOUT,
        });
    }
}
