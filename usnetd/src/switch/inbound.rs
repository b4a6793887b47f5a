//! Finds the stack on this host that a packet is for.

use std::net::IpAddr;

use usnet_packet::{IcmpError, Transport, Tuple, is_group, is_interface_local};

use super::claims::{Found, Scope};
use super::judge::{Arrival, Case, Decision};
use super::table::Slot;
use super::{DropReason, Flow, ForwardReason, InterfaceId, Link, Switch, Verdict};

impl Switch {
    #[inline]
    pub(super) fn judge_wire(&mut self, case: Case<'_>) -> Result<Decision, DropReason> {
        let to_group = self.host.is_group(case.ip.destination);
        if self.is_martian(case.ip.source, case.ip.destination, to_group) {
            return Err(DropReason::Martian);
        }
        if to_group || is_group(case.packet.destination_mac) {
            return self.spread(case).map(Decision::Verdict);
        }
        self.deliver(case)
    }

    #[inline]
    pub(super) fn is_martian(&self, source: IpAddr, destination: IpAddr, to_group: bool) -> bool {
        // A DHCP client has no address yet, and a switch that asks about groups may have none.
        let anonymous = to_group && source.is_unspecified() && source.is_ipv4();
        !(self.host.is_another(source) || anonymous) || is_interface_local(destination)
    }

    #[inline]
    pub(super) fn flow_of(&mut self, tuple: &Tuple, at: Arrival) -> Option<Slot> {
        let slot = self.flows.find(tuple, at.interface, at.now)?;
        if self.is_superseded(&self.flows[slot], tuple, at.interface) {
            self.flows.remove(slot);
            return None;
        }
        Some(slot)
    }

    /// UDP has no word for the end. But if an endpoint has since been granted the port, the kernel's
    /// socket is gone, and so is its flow.
    #[inline]
    pub(super) fn is_superseded(&self, flow: &Flow, tuple: &Tuple, on: InterfaceId) -> bool {
        let is_taken =
            |found: Found<'_>| found.scope == Scope::Port && found.held_by(Link::Host).is_none();
        flow.is_sockets && self.lookup(on, tuple).is_some_and(is_taken)
    }

    /// Delivers a unicast packet: by station, by what it answers, and then by claim.
    #[inline]
    pub(super) fn deliver(&mut self, case: Case<'_>) -> Result<Decision, DropReason> {
        let Case { at, ip, frame, .. } = case;
        if let Some(station) = self.interfaces[at.interface.0].station(case.packet.destination_mac)
        {
            if let Some(slot) = self.connections.find(&ip.inbound(), at.now) {
                (self.connections).update(slot, &ip.inbound(), |it| it.receive(ip, frame, at.now));
            }
            return Ok(case.forward(station, ForwardReason::EndpointMac));
        }
        if self.answers_dhcp(case) {
            return self
                .admit(case, Link::Host)
                .map(|()| case.forward(Link::Host, ForwardReason::LinkControl));
        }
        if let Some(complaint) = ip.icmp_error(frame)
            && let Some(to) = self.accused(case, &complaint)
        {
            let (hash, reason) = (complaint.tuple.symmetric_hash(), ForwardReason::IcmpError);
            let verdict = Decision::Verdict(Verdict::Forward { to, hash, reason });
            return self.admit(case, to).map(|()| verdict);
        }
        let tuple = ip.inbound();
        let may_answer = !matches!(ip.transport, Transport::EchoRequest | Transport::Icmp);
        let slot = may_answer.then(|| self.flow_of(&tuple, at)).flatten();
        if let Some(slot) = slot {
            let owner = self.flows[slot].owner;
            self.admit(case, owner)?;
            let opens = matches!(ip.transport, Transport::Tcp(flags) if flags.is_initial_syn());
            // No flow that lies in wait takes a new connection from whoever has the port.
            let is_anothers = || {
                let found = self.lookup(at.interface, &tuple);
                found.is_some_and(|found| {
                    found.scope == Scope::Port && found.held_by(owner).is_none()
                })
            };
            if !(opens && is_anothers()) && self.flows[slot].receive(ip, frame, at.now) {
                return Ok(case.forward(owner, ForwardReason::Flow));
            }
            if !opens {
                return Err(DropReason::OutOfWindow);
            }
            // A request for a connection is no answer, so no flow opens a listening port. But it is
            // for the connection's own stack to say whether that still lives (RFC 5961 §4.2).
            if self.flows[slot].is_established() {
                let found = self.lookup(at.interface, &tuple);
                let listens = found.and_then(|found| found.held_by(owner));
                return match listens.ok_or(DropReason::Unsolicited)? {
                    _ if owner == Link::Host => Ok(case.forward(owner, ForwardReason::Claim)),
                    holder => Ok(self.deliver_to_service(case, holder)),
                };
            }
        }
        let Some(found) = self.lookup(at.interface, &tuple) else {
            let may_live = slot.is_some_and(|slot| !self.flows[slot].is_closed());
            return match may_live {
                true => Err(DropReason::Unsolicited),
                false => self.judge_unclaimed(case),
            };
        };
        let holder = found.pick(&tuple);
        self.admit(case, holder.link)?;
        if let Some(ended) = slot {
            self.flows.remove(ended);
        }
        Ok(match holder.link {
            Link::Host => case.forward(Link::Host, ForwardReason::Claim),
            _ => self.deliver_to_service(case, holder),
        })
    }

    /// The kernel gets only what has passed every check, and may have further Ethernet addresses.
    /// An endpoint checks for itself.
    #[inline]
    pub(super) fn admit(&self, case: Case<'_>, to: Link) -> Result<(), DropReason> {
        let macs = &self.interfaces[case.at.interface.0].macs;
        match to {
            Link::Host if !self.settings.kernel => Err(DropReason::NoKernel),
            Link::Host => Ok(case.ip.validate(case.frame)?),
            _ if macs.contains(&case.packet.destination_mac) => Ok(()),
            _ => Err(DropReason::Unsolicited),
        }
    }

    #[inline]
    pub(super) fn answers_dhcp(&self, Case { at, ip, frame, .. }: Case<'_>) -> bool {
        let interface = &self.interfaces[at.interface.0];
        ip.dhcp(frame)
            .is_some_and(|reply| interface.expects(reply, at.now))
    }

    /// The stack that can have sent what an ICMP error quotes. One with a claim checks the rest.
    fn accused(&mut self, Case { at, .. }: Case<'_>, complaint: &IcmpError) -> Option<Link> {
        let tuple = &complaint.tuple;
        match self.flow_of(tuple, at).map(|slot| &self.flows[slot]) {
            Some(flow) => flow.explains(complaint).then_some(flow.owner),
            None => Some(self.lookup(at.interface, tuple)?.pick(tuple).link),
        }
    }
}
