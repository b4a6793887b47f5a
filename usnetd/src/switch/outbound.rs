//! Frames from the kernel and from endpoints: may the sender send this, and where does it go?

use usnet_devices::packet::{
    Content, Ip, Neighbour, NeighbourKind, Packet, Transport, is_group, is_peer,
};
use usnet_devices::{Frame, Offload};

use super::flows::Sender;
use super::{Audience, EndpointId, Link, Reason, Rights, Seconds, Switch, Verdict, forward, opens};

/// The least payload in the pieces of an endpoint's large segment, as Linux's `tcp_min_snd_mss`.
/// It bounds the work that one frame can cause.
const MIN_SEGMENT_SIZE: u16 = 48;
/// A solicitation or advertisement with one option. Receivers disagree on which of two counts.
const MAX_NEIGHBOUR_LEN: usize = 14 + 40 + 24 + 8;

impl Switch {
    /// The kernel may send anything, even what we cannot read.
    pub(super) fn judge_kernel(
        &mut self,
        packet: Option<Packet>,
        frame: &Frame,
        now: Seconds,
    ) -> Result<Verdict, Reason> {
        if !self.kernel {
            return Err(Reason::NoKernel);
        }
        let Some(packet) = packet else {
            return Ok(Verdict::Forward {
                to: Link::Nic,
                hash: 0,
            });
        };
        if let Content::Ip(ip) = &packet.content {
            self.check_tuple(
                Link::Host,
                Rights {
                    root: true,
                    learns: true,
                },
                ip,
                now,
            )?;
        }
        self.route(Link::Host, &packet, frame, now)
    }

    #[inline]
    pub(super) fn judge_endpoint(
        &mut self,
        sender: EndpointId,
        packet: &Packet,
        frame: &Frame,
        now: Seconds,
    ) -> Result<Verdict, Reason> {
        let (link, rights @ Rights { root, .. }) = (Link::Endpoint(sender), self.rights(sender));
        check_offload(frame, packet)?;
        match &packet.content {
            _ if !self.macs.contains(&packet.source_mac) => {
                self.check_station(sender, root, packet)?
            }
            Content::Ip(ip) if root || self.claims.is_ours(ip.source) => {
                self.check_tuple(link, rights, ip, now)?
            }
            Content::Neighbour(neighbour)
                if root || self.is_the_hosts_word(neighbour, packet, frame) => {}
            _ => return Err(Reason::Spoofed),
        }
        self.route(link, packet, frame, now)
    }

    /// Root's endpoint that sends from an Ethernet address of its own is a host of its own, and
    /// gets all frames for that address.
    fn check_station(
        &mut self,
        sender: EndpointId,
        root: bool,
        packet: &Packet,
    ) -> Result<(), Reason> {
        let mac = packet.source_mac;
        match self.stations.iter().find(|(known, _)| *known == mac) {
            Some(&(_, owner)) if owner == sender => {}
            None if root && !is_group(mac) => {
                self.stations.retain(|&(_, owner)| owner != sender);
                self.stations.push((mac, sender));
            }
            _ => return Err(Reason::Spoofed),
        }
        Ok(())
    }

    /// Whether the message says only what the kernel would: that the host's address is here.
    fn is_the_hosts_word(&self, neighbour: &Neighbour, packet: &Packet, frame: &Frame) -> bool {
        neighbour.kind != NeighbourKind::Router
            && neighbour.mac == Some(packet.source_mac)
            && self.claims.is_ours(neighbour.address)
            && frame.len() <= MAX_NEIGHBOUR_LEN
    }

    /// A stack sends on its flows and claims and, if it learns, on what nobody has: any protocol if
    /// it is root, and otherwise those that have flows.
    #[inline]
    fn check_tuple(
        &mut self,
        sender: Link,
        rights: Rights,
        ip: &Ip,
        now: Seconds,
    ) -> Result<(), Reason> {
        let tuple = ip.outbound();
        let has_flows = matches!(
            ip.transport,
            Transport::Tcp(_) | Transport::Udp | Transport::EchoRequest
        );
        let (mut ended, mut learns) = (false, rights.learns && (has_flows || rights.root));
        match self.flows.find(&tuple, now).filter(|_| has_flows) {
            Some(flow) if flow.owner == sender => {
                flow.note(Sender::Owner, ip.transport, now);
                return Ok(());
            }
            Some(_) if sender == Link::Host => ended = true,
            Some(flow) if opens(ip) && flow.is_over() => {
                // One that is only unanswered may be a connection that is being made.
                (ended, learns) = (true, learns && flow.is_closed());
            }
            Some(_) => return Err(Reason::Spoofed),
            None => {}
        }
        match self.claims.holder(&tuple) {
            Some(holder) if holder == sender => {
                if ended {
                    self.flows.remove(&tuple);
                }
                Ok(())
            }
            holder if learns && (holder.is_none() || sender == Link::Host) => {
                let has_room =
                    !is_peer(ip.destination) || self.flows.learn(tuple, sender, ip.transport, now);
                has_room.then_some(()).ok_or(Reason::FlowTableFull)
            }
            _ => Err(Reason::Spoofed),
        }
    }

    /// To the wire, unless it is for another stack on this host.
    #[inline]
    fn route(
        &mut self,
        sender: Link,
        packet: &Packet,
        frame: &Frame,
        now: Seconds,
    ) -> Result<Verdict, Reason> {
        let to = packet.destination_mac;
        match &packet.content {
            Content::Neighbour(neighbour) if neighbour.kind == NeighbourKind::Router => {
                Ok(Verdict::Forward {
                    to: Link::Nic,
                    hash: 0,
                })
            }
            // The kernel would take its own address in another's mouth for a forgery.
            Content::Neighbour(neighbour) if self.claims.is_ours(neighbour.address) => {
                Ok(Verdict::Flood(Audience::AllButKernel))
            }
            Content::Neighbour(_) => Ok(Verdict::Flood(Audience::All)),
            Content::Ip(ip) if self.macs.contains(&to) || self.station(to).is_some() => {
                match self.deliver(packet, ip, frame, now)? {
                    Verdict::Forward { to, .. } if to == sender => Err(Reason::Unsolicited),
                    verdict => Ok(verdict),
                }
            }
            Content::Ip(ip) => Ok(forward(Link::Nic, ip)),
        }
    }
}

/// A checksum that is filled in later may land only in the checksum field. Anywhere else it would
/// rewrite a header after we had checked it.
#[inline]
fn check_offload(frame: &Frame, packet: &Packet) -> Result<(), Reason> {
    let place = match frame.offload {
        Offload::Unverified | Offload::Verified => return Ok(()),
        Offload::Partial(place) => place,
        Offload::Segments(place, size) if size.get() >= MIN_SEGMENT_SIZE => place,
        _ => return Err(Reason::BadOffload),
    };
    match &packet.content {
        Content::Ip(ip)
            if ip.checksum_place() == Some(place) && ip.segment().end == frame.len() =>
        {
            Ok(())
        }
        _ => Err(Reason::BadOffload),
    }
}
