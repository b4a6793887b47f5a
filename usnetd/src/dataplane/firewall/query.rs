//! One query to the host's firewall: its held frames, its probe, and what the results mean.

use std::sync::mpsc;

use usnet_packet::probe::{Kind, Probe, ProbeResult};
use usnet_packet::{ETHERNET_HEADER_LEN, Frame, Mac, Offload, Pool, Tuple, write_ethernet_header};

use crate::dataplane::meta::LinkRef;
use crate::dataplane::transmit::Transmitter;
use crate::ipc::firewall::{FlowCheck, Request};
use crate::switch::Direction::{Inbound, Outbound};
use crate::switch::{Admission, FirewallQuery, Link, Switch, Translation};

pub(crate) type Decision = Result<Admission, Denial>;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Denial {
    /// A rule dropped the probe, or the kernel could not be asked.
    Dropped,
    /// A rule rejected the probe with a RST.
    Reset,
    /// A rule rejected the probe with an ICMP error of this type and code.
    IcmpError([u8; 2]),
    /// A route or an IPsec policy forbids the flow.
    Forbidden,
}

/// Where a probe, or the kernel's response to one, was seen.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SeenAt {
    /// On a raw socket, which is after the input rules.
    RawSocket,
    /// On the kernel link, addressed to this MAC address, which is after the output rules.
    Egress(Mac),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ProbeState {
    /// No probe has been sent, and perhaps none is needed.
    Unsent,
    InFlight,
    /// The probe passed the rules with this tuple, and has left an entry in conntrack.
    Passed(Tuple),
}

/// A query, with the frames that are held until it is decided.
pub(crate) struct PendingQuery {
    pub(crate) query: FirewallQuery,
    pub(crate) origin: LinkRef,
    pub(crate) frames: Vec<Frame>,
    /// The first frame's destination and source MAC addresses, for an inbound probe.
    macs: [Mac; 2],
    /// Also gets the decision. Set for `usnetctl explain`, whose query has no frames.
    pub(crate) observer: Option<mpsc::Sender<Decision>>,
    pub(super) probe: ProbeState,
}

impl PendingQuery {
    pub(crate) fn new(query: FirewallQuery, origin: LinkRef, macs: [Mac; 2]) -> Self {
        Self {
            query,
            origin,
            frames: Vec::new(),
            macs,
            observer: None,
            probe: ProbeState::Unsent,
        }
    }

    /// The total capacity of the held frames' buffers.
    pub(super) fn bytes(&self) -> usize {
        self.frames.iter().map(Frame::capacity).sum()
    }

    /// Whether the flow's next frame needs a probe of its own. An inbound probe passes at once or not at
    /// all, so one that is still in flight was probably dropped. A later datagram may still pass, for
    /// example once a rate limit allows it.
    pub(super) fn needs_new_probe(&self) -> bool {
        let query = self.query;
        self.probe == ProbeState::InFlight && (query.kind, query.direction) == (Kind::Udp, Inbound)
    }

    /// The tuple after NAT, as far as that is known.
    fn seen_tuple(&self) -> Tuple {
        match self.probe {
            ProbeState::Passed(tuple) => tuple,
            _ => self.query.tuple,
        }
    }

    pub(super) fn inbound_probe(&self, token: u64, pool: &mut Pool) -> Frame {
        let (query, [destination, source]) = (self.query, self.macs);
        let probe = Probe {
            tuple: query.tuple.reversed(),
            kind: query.kind,
            token,
            // DNAT may route an unclaimed or an opened port to a container. A TTL of 1 keeps the probe
            // out of it.
            hop_limit: match query.credentials.is_none() || query.is_open_to_kernel {
                true => 1,
                false => 64,
            },
        };
        let mut frame = pool.take(ETHERNET_HEADER_LEN + probe.packet_len());
        write_ethernet_header(&mut frame, source, destination, query.tuple.local.is_ipv4());
        probe.write(&mut frame[ETHERNET_HEADER_LEN..]);
        frame.offload = Offload::Unverified;
        frame
    }

    /// Asks the supervisor to check the routes and IPsec policies, and then to send `probe`.
    pub(super) fn flow_check(&self, token: u64, probe: Option<Kind>, tx: &Transmitter) -> Request {
        Request::Check(FlowCheck {
            token: Some(token),
            tuple: self.seen_tuple(),
            credentials: self.query.credentials.unwrap_or_default(),
            interface: tx.ifindex(self.origin.meta.interface),
            probe,
        })
    }

    /// Reads the firewall's decision from what became of the probe: it came through, or the kernel
    /// replied to it. `None` if this packet says nothing about this query.
    pub(super) fn handle_result(&mut self, result: ProbeResult, at: SeenAt) -> Option<Decision> {
        let asked = self.query.tuple;
        let unreachable = if asked.local.is_ipv4() { 3 } else { 1 };
        let (seen, next_hop) = match (result, self.query.direction, at) {
            (ProbeResult::Probe { tuple, .. }, Inbound, SeenAt::RawSocket) => {
                (tuple.reversed(), None)
            }
            (ProbeResult::Probe { tuple, .. }, Outbound, SeenAt::Egress(mac)) => (tuple, Some(mac)),
            (ProbeResult::EchoReply { .. } | ProbeResult::SynAck(_), Inbound, _) => (asked, None),
            (ProbeResult::Reset(_), ..) => return Some(Err(Denial::Reset)),
            (ProbeResult::Error { kind, .. }, ..) if kind[0] == unreachable => {
                return Some(Err(Denial::IcmpError(kind)));
            }
            // No other ICMP error is passed on: "time exceeded" is about the probe's hop limit.
            (ProbeResult::Error { .. }, ..) => return Some(Err(Denial::Dropped)),
            _ => return None,
        };
        let family = |tuple: Tuple| (tuple.protocol, tuple.local.is_ipv4());
        if family(seen) != family(asked) || self.probe != ProbeState::InFlight {
            return None;
        }
        self.probe = ProbeState::Passed(seen);
        Some(Ok(self.admission(next_hop)))
    }

    /// Builds the flow's admission. `next_hop` is the destination MAC address of an outbound probe.
    pub(super) fn admission(&self, next_hop: Option<Mac>) -> Admission {
        let query = self.query;
        let (tuple, wire) = match query.direction {
            Inbound => (self.seen_tuple(), query.tuple),
            Outbound => (query.tuple, self.seen_tuple()),
        };
        let next_hop = next_hop.filter(|_| wire.remote != tuple.remote);
        Admission {
            tuple,
            kind: query.kind,
            translation: (wire != tuple).then_some(Translation { wire, next_hop }),
            in_conntrack: matches!(self.probe, ProbeState::Passed(_)),
        }
    }

    /// Keeps DNAT from exposing the kernel on a second port. If the flow is redirected to a kernel port,
    /// it is denied if a service has the original port, and otherwise classified without the DNAT.
    pub(super) fn forbid_dnat_to_kernel(&self, admission: Admission, switch: &Switch) -> Decision {
        let (query, interface) = (self.query, self.origin.meta.interface);
        let receiver = || switch.topology.receiver(interface, &admission.tuple);
        if admission.tuple == query.tuple || receiver() != Some(Link::Kernel) {
            return Ok(admission);
        }
        match query.credentials {
            Some(_) => Err(Denial::Dropped),
            None => Ok(Admission {
                tuple: query.tuple,
                translation: None,
                ..admission
            }),
        }
    }
}
