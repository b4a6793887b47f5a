//! Decides where each frame goes. Pure: a frame and the time go in, and a verdict comes out.

mod claims;
mod flows;
mod outbound;
mod verdict;

use usnet_devices::Frame;
use usnet_devices::packet::{
    Complaint, Content, Ip, Mac, NeighbourKind, Packet, Transport, Tuple, is_group, is_peer,
};

pub use claims::{Claims, Denied, Holder};
use flows::{Flows, Sender};
pub use verdict::{Audience, EndpointId, Link, Reason, Verdict};

/// Time on a clock that never goes back.
pub type Seconds = u32;

/// What an endpoint may do beyond sending from its claims on the host's addresses.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rights {
    /// It may have Ethernet and IP addresses of its own.
    pub root: bool,
    /// It may send from ports that nobody has, and gets the answers.
    pub learns: bool,
}

/// The switch of one interface.
#[derive(Debug)]
pub struct Switch {
    /// The host's Ethernet addresses.
    macs: Vec<Mac>,
    /// Whether the kernel takes part at all.
    kernel: bool,
    /// Who has which port.
    pub claims: Claims,
    flows: Flows,
    /// By number; `None` where that is free.
    endpoints: Vec<Option<Rights>>,
    /// The endpoints that have an Ethernet address of their own, one each.
    stations: Vec<(Mac, EndpointId)>,
}

impl Switch {
    /// A switch for a host with these Ethernet addresses, and no IP addresses yet.
    pub fn new(macs: Vec<Mac>, kernel: bool) -> Self {
        Self {
            macs,
            kernel,
            claims: Claims::default(),
            flows: Flows::default(),
            endpoints: Vec::new(),
            stations: Vec::new(),
        }
    }

    /// Adds an endpoint under the lowest free number.
    pub fn attach(&mut self, rights: Rights) -> EndpointId {
        let number = self
            .endpoints
            .iter()
            .position(Option::is_none)
            .unwrap_or(self.endpoints.len());
        self.endpoints
            .resize(self.endpoints.len().max(number + 1), None);
        self.endpoints[number] = Some(rights);
        EndpointId(number as u16)
    }

    /// Makes an endpoint another program's. It keeps its claims and nothing that it has learned.
    pub fn reset(&mut self, endpoint: EndpointId, rights: Rights) {
        if self.rights(endpoint).learns {
            self.flows.remove_all(Link::Endpoint(endpoint));
        }
        self.stations.retain(|&(_, owner)| owner != endpoint);
        self.endpoints[usize::from(endpoint.0)] = Some(rights);
    }

    /// Removes an endpoint with all that it had.
    pub fn detach(&mut self, endpoint: EndpointId) {
        self.reset(endpoint, Rights::default());
        self.claims.remove_all(Link::Endpoint(endpoint));
        self.endpoints[usize::from(endpoint.0)] = None;
    }

    /// The attached endpoints.
    pub fn endpoints(&self) -> impl Iterator<Item = EndpointId> {
        (0..)
            .zip(&self.endpoints)
            .filter(|(_, slot)| slot.is_some())
            .map(|(number, _)| EndpointId(number))
    }

    #[inline]
    fn rights(&self, endpoint: EndpointId) -> Rights {
        self.endpoints
            .get(usize::from(endpoint.0))
            .copied()
            .flatten()
            .unwrap_or_default()
    }

    #[inline]
    fn station(&self, mac: Mac) -> Option<EndpointId> {
        self.stations
            .iter()
            .find(|(known, _)| *known == mac)
            .map(|&(_, owner)| owner)
    }

    /// The links that a flooded frame from `sender` goes to.
    pub fn audience(&self, audience: Audience, sender: Link) -> impl Iterator<Item = Link> {
        let all = audience != Audience::Stations;
        let ends = [
            (Link::Nic, all),
            (Link::Host, audience == Audience::All && self.kernel),
        ];
        let endpoints = self.endpoints().filter(move |&endpoint| {
            all || self.stations.iter().any(|&(_, owner)| owner == endpoint)
        });
        let ends = ends
            .into_iter()
            .filter_map(|(link, included)| included.then_some(link));
        ends.chain(endpoints.map(Link::Endpoint))
            .filter(move |&link| link != sender)
    }

    /// The flows in the table.
    pub fn flows(&self) -> impl ExactSizeIterator<Item = &Tuple> {
        self.flows.tuples()
    }

    /// Frees the room of expired flows. They stop matching whether or not this is called.
    pub fn expire(&mut self, now: Seconds) {
        self.flows.expire(now);
    }

    /// Judges a frame that came from `from`.
    #[inline]
    pub fn judge(&mut self, from: Link, frame: &Frame, now: Seconds) -> Verdict {
        let verdict = match (from, Packet::parse(frame)) {
            (Link::Host, packet) => self.judge_kernel(packet.ok(), frame, now),
            (_, Err(unparsed)) => Err(unparsed.into()),
            (Link::Nic, Ok(packet)) => self.judge_wire(&packet, frame, now),
            (Link::Endpoint(sender), Ok(packet)) => {
                self.judge_endpoint(sender, &packet, frame, now)
            }
        };
        verdict.unwrap_or_else(Verdict::Drop)
    }

    #[inline]
    fn judge_wire(
        &mut self,
        packet: &Packet,
        frame: &Frame,
        now: Seconds,
    ) -> Result<Verdict, Reason> {
        match &packet.content {
            Content::Neighbour(neighbour) if neighbour.kind != NeighbourKind::Router => {
                Ok(Verdict::Flood(Audience::All))
            }
            Content::Neighbour(_) if self.kernel => Ok(Verdict::Forward {
                to: Link::Host,
                hash: 0,
            }),
            Content::Neighbour(_) => Err(Reason::NoKernel),
            Content::Ip(ip) if !is_peer(ip.source) || self.claims.is_ours(ip.source) => {
                Err(Reason::Martian)
            }
            // A station may be waiting for DHCP.
            Content::Ip(_) if is_group(packet.destination_mac) && !self.stations.is_empty() => {
                Ok(Verdict::Flood(Audience::Stations))
            }
            Content::Ip(ip) => self.deliver(packet, ip, frame, now),
        }
    }

    /// Finds the stack on this host that a packet is for: by station, by flow, and then by claim.
    #[inline]
    fn deliver(
        &mut self,
        packet: &Packet,
        ip: &Ip,
        frame: &Frame,
        now: Seconds,
    ) -> Result<Verdict, Reason> {
        if let Some(station) = self.station(packet.destination_mac) {
            return Ok(forward(Link::Endpoint(station), ip));
        }
        // An endpoint checks the checksum itself. The kernel may have further Ethernet addresses.
        let admit = |to| match to {
            Link::Host if !ip.checksum_holds(frame) => Err(Reason::BadChecksum),
            Link::Endpoint(_) if !self.macs.contains(&packet.destination_mac) => {
                Err(Reason::Unsolicited)
            }
            _ => Ok(forward(to, ip)),
        };
        // An endpoint checks for itself that it has sent what an error quotes.
        if let Some(Complaint { tuple, .. }) = ip.complaint(frame)
            && let flow = self.flows.find(&tuple, now).map(|flow| flow.owner)
            && let Some(to @ Link::Endpoint(_)) = flow.or_else(|| self.claims.holder(&tuple))
        {
            let hash = tuple.symmetric_hash();
            return admit(to).and(Ok(Verdict::Forward { to, hash }));
        }
        let tuple = ip.inbound();
        let may_answer = matches!(
            ip.transport,
            Transport::Tcp(_) | Transport::Udp | Transport::EchoReply
        );
        let flow = self.flows.find(&tuple, now).filter(|_| may_answer);
        match flow {
            None => admit(self.claims.holder(&tuple).ok_or(Reason::Unsolicited)?),
            // A request for a connection is never an answer, so no flow opens a listening port.
            Some(flow) if !opens(ip) => {
                admit(flow.owner).inspect(|_| flow.note(Sender::Peer, ip.transport, now))
            }
            Some(flow) => {
                let holder = self
                    .claims
                    .holder(&tuple)
                    .filter(|&holder| holder == flow.owner || flow.is_over());
                admit(holder.ok_or(Reason::Unsolicited)?).inspect(|_| self.flows.remove(&tuple))
            }
        }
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

#[cfg(test)]
mod tests;
