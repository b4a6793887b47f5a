//! Decides where each frame goes. Pure: a frame and the time go in, and a verdict comes out.

mod claims;
mod flows;
mod verdict;

use std::net::IpAddr;

use usnet_devices::packet::{Content, Ip, Mac, NeighbourKind, Packet, Transport};
use usnet_devices::{Frame, Offload};

pub use claims::{Claims, Denied, Holder};
use flows::{Flows, Sender};
pub use verdict::{EndpointId, Link, Reason, Verdict};

/// Time on a clock that never goes back.
pub type Seconds = u32;

/// The least payload in the pieces of an endpoint's large segment, as Linux's `tcp_min_snd_mss`.
/// It bounds the work that one frame can cause.
const MIN_SEGMENT_SIZE: u16 = 48;

/// The switch of one interface.
#[derive(Debug)]
pub struct Switch {
    mac: Mac,
    /// Sorted.
    addresses: Vec<IpAddr>,
    /// The endpoints' ports.
    pub claims: Claims,
    flows: Flows,
}

impl Switch {
    /// A switch for the interface with this Ethernet address, on a host with no addresses yet.
    pub fn new(mac: Mac) -> Self {
        Self {
            mac,
            addresses: Vec::new(),
            claims: Claims::default(),
            flows: Flows::default(),
        }
    }

    /// Sets the host's addresses. Claims apply to these only, and not to what the kernel routes.
    pub fn set_addresses(&mut self, addresses: &[IpAddr]) {
        self.addresses = addresses.to_vec();
        self.addresses.sort();
    }

    /// How many flows are in the table.
    pub fn flows(&self) -> usize {
        self.flows.count()
    }

    /// Frees the room of expired flows. They stop matching whether or not this is called.
    pub fn expire(&mut self, now: Seconds) {
        self.flows.expire(now);
    }

    /// Judges a frame that came from `from`.
    #[inline]
    pub fn judge(&mut self, from: Link, frame: &Frame, now: Seconds) -> Verdict {
        let verdict = match (from, Packet::parse(frame)) {
            (Link::Host, packet) => self.judge_kernel(packet.ok(), now),
            (_, Err(unparsed)) => Err(unparsed.into()),
            (Link::Nic, Ok(packet)) => self.judge_wire(&packet, frame, now),
            (Link::Endpoint(sender), Ok(packet)) => {
                self.judge_endpoint(sender, &packet, frame, now)
            }
        };
        verdict.unwrap_or_else(Verdict::Drop)
    }

    /// The kernel may send anything, even what we cannot read.
    fn judge_kernel(&mut self, packet: Option<Packet>, now: Seconds) -> Result<Verdict, Reason> {
        let Some(Packet {
            content: Content::Ip(ip),
            ..
        }) = packet
        else {
            return Ok(Verdict::Forward {
                to: Link::Nic,
                hash: 0,
            });
        };
        let expects_answer = matches!(
            ip.transport,
            Transport::Tcp(_) | Transport::Udp | Transport::EchoRequest
        );
        if expects_answer
            && is_peer(ip.destination)
            && !self.flows.learn(ip.outbound(), ip.transport, now)
        {
            return Err(Reason::FlowTableFull);
        }
        Ok(forward(Link::Nic, &ip))
    }

    #[inline]
    fn judge_wire(
        &mut self,
        packet: &Packet,
        frame: &Frame,
        now: Seconds,
    ) -> Result<Verdict, Reason> {
        let ip = match &packet.content {
            Content::Neighbour(neighbour) if neighbour.kind == NeighbourKind::Router => {
                return Ok(Verdict::Forward {
                    to: Link::Host,
                    hash: 0,
                });
            }
            Content::Neighbour(_) => return Ok(Verdict::Flood),
            Content::Ip(ip) => ip,
        };
        if !is_peer(ip.source) || self.is_ours(ip.source) {
            return Err(Reason::Martian);
        }
        if !matches!(
            ip.transport,
            Transport::Tcp(_) | Transport::Udp | Transport::EchoReply
        ) {
            return Err(Reason::Unsolicited);
        }
        let tuple = ip.inbound();
        if let Some(flow) = self.flows.find(&tuple, now) {
            // A request for a connection is never an answer, so it cannot reach a kernel listener.
            if !opens(ip) {
                if !ip.checksum_holds(frame) {
                    return Err(Reason::BadChecksum);
                }
                flow.note(Sender::Peer, ip.transport, now);
                return Ok(forward(Link::Host, ip));
            }
            if !flow.is_over() || self.claims.holder(&tuple).is_none() {
                return Err(Reason::Unsolicited);
            }
            self.flows.remove(&tuple);
        }
        match self.claims.holder(&tuple) {
            Some(endpoint) if packet.destination_mac == self.mac && self.is_ours(tuple.local) => {
                Ok(forward(Link::Endpoint(endpoint), ip))
            }
            _ => Err(Reason::Unsolicited),
        }
    }

    #[inline]
    fn judge_endpoint(
        &mut self,
        sender: EndpointId,
        packet: &Packet,
        frame: &Frame,
        now: Seconds,
    ) -> Result<Verdict, Reason> {
        if packet.source_mac != self.mac {
            return Err(Reason::Spoofed);
        }
        let ip = match &packet.content {
            Content::Ip(ip) => ip,
            // An endpoint may ask in the host's name. Answering is left to the kernel.
            Content::Neighbour(neighbour) => {
                let asks = neighbour.kind == NeighbourKind::Solicitation;
                if !asks || neighbour.mac != Some(self.mac) || !self.is_ours(neighbour.address) {
                    return Err(Reason::Spoofed);
                }
                check_offload(frame, None)?;
                return Ok(Verdict::Forward {
                    to: Link::Nic,
                    hash: 0,
                });
            }
        };
        let tuple = ip.outbound();
        if !self.is_ours(tuple.local) || self.claims.holder(&tuple) != Some(sender) {
            return Err(Reason::Spoofed);
        }
        if let Some(flow) = self.flows.find(&tuple, now) {
            if !(opens(ip) && flow.is_over()) {
                return Err(Reason::Spoofed);
            }
            self.flows.remove(&tuple);
        }
        check_offload(frame, Some(ip))?;
        Ok(forward(Link::Nic, ip))
    }

    #[inline]
    fn is_ours(&self, address: IpAddr) -> bool {
        self.addresses.binary_search(&address).is_ok()
    }
}

#[inline]
fn forward(to: Link, ip: &Ip) -> Verdict {
    Verdict::Forward {
        to,
        hash: ip.inbound().symmetric_hash(),
    }
}

fn opens(ip: &Ip) -> bool {
    matches!(ip.transport, Transport::Tcp(flags) if flags.opens())
}

/// Whether one other host could have this address (RFC 1122 §3.2.1.3, RFC 4291 §2.5).
#[inline]
fn is_peer(address: IpAddr) -> bool {
    let special = match address {
        IpAddr::V4(address) => address.is_broadcast(),
        IpAddr::V6(address) => address.to_ipv4_mapped().is_some(),
    };
    !(special || address.is_unspecified() || address.is_loopback() || address.is_multicast())
}

/// A checksum that is filled in later may land only in the checksum field. Anywhere else it would
/// rewrite a header after we had checked it.
#[inline]
fn check_offload(frame: &Frame, ip: Option<&Ip>) -> Result<(), Reason> {
    let place = match frame.offload {
        Offload::Unverified | Offload::Verified => return Ok(()),
        Offload::Partial(place) => place,
        Offload::Segments(place, size) if size.get() >= MIN_SEGMENT_SIZE => place,
        _ => return Err(Reason::BadOffload),
    };
    match ip {
        Some(ip) if ip.checksum_place() == Some(place) && ip.segment().end == frame.len() => Ok(()),
        _ => Err(Reason::BadOffload),
    }
}

#[cfg(test)]
mod tests;
