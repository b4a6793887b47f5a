//! Frames for several stacks: broadcasts, multicasts, and messages about neighbours.

use usnet_packet::{Neighbour, Transport, is_interface_local};

use super::allowance::Extra;
use super::connections::Owner;
use super::judge::{Arrival, Case};
use super::{Direction, DropReason, FirewallQuery, Link, Switch, Verdict};

impl Switch {
    /// Starts the audience with the wire and, of the endpoints, either all or the stations.
    fn gather(&mut self, at: Arrival, everyone: bool) {
        let interface = &self.interfaces[at.interface.0];
        let stations = interface.stations.iter().map(|&(_, station)| station);
        let all = interface.endpoints.iter().copied().filter(|_| everyone);
        self.audience.clear();
        self.audience.push(Link::Nic);
        self.audience
            .extend(stations.chain(all).map(Link::Endpoint));
    }

    fn flood(&mut self, at: Arrival, len: usize, to_kernel: bool) -> Result<Verdict, DropReason> {
        self.audience.retain(|&link| link != Link::Host);
        self.audience
            .extend((to_kernel && self.settings.kernel).then_some(Link::Host));
        self.audience.retain(|&link| link != at.from);
        self.audience.sort_unstable();
        self.audience.dedup();
        let copies = self.audience.len().saturating_sub(1);
        self.charge(at, Extra::Copies, copies * (1 + len / 128))?;
        (!self.audience.is_empty())
            .then_some(Verdict::Flood)
            .ok_or(DropReason::Unsolicited)
    }

    pub(super) fn spread_neighbour(
        &mut self,
        at: Arrival,
        neighbour: &Neighbour,
        len: usize,
    ) -> Result<Verdict, DropReason> {
        self.charge(at, Extra::Neighbours, 1)?;
        self.gather(at, true);
        // The kernel would take its own address in an endpoint's mouth for a forgery.
        self.flood(
            at,
            len,
            at.from == Link::Nic || !self.host.has(neighbour.address),
        )
    }

    /// What the host's firewall must be asked before `service` and others get a group's datagram.
    fn query_for_group(&mut self, case: Case<'_>, service: Link) -> Option<FirewallQuery> {
        (self.firewall.is_asked && case.ip.transport == Transport::Udp).then_some(())?;
        let known = self.connections.find(&case.ip.inbound(), case.at.now);
        let query = self.query(case, Direction::Inbound, known, Some(service));
        if query.is_none() {
            self.note_arrival(case, known, Owner::Unknown, 0);
        }
        query
    }

    /// Gives a packet for a group, or in a frame for one, to all who have asked for it.
    pub(super) fn spread(&mut self, case: Case<'_>) -> Result<Verdict, DropReason> {
        let Case { at, ip, frame, .. } = case;
        let is_query = ip.is_membership_query(frame);
        self.gather(at, is_query);
        if ip.hop_limit(frame) == 0 || is_interface_local(ip.destination) {
            self.audience.retain(|&link| link != Link::Nic);
        }
        // Nothing else for one host may come in a frame for many (RFC 1122 §3.3.6).
        if self.host.is_group(ip.destination) && !matches!(ip.transport, Transport::Tcp(_)) {
            let (claims, tuple) = (&self.interfaces[at.interface.0].claims, ip.inbound());
            let others = self.audience.len();
            self.audience.extend(claims.members(&tuple));
            let service = self.audience[others..]
                .iter()
                .copied()
                .find(|&it| it != Link::Host);
            match service.and_then(|service| self.query_for_group(case, service)) {
                // The kernel's DHCP client reads its replies before the firewall does.
                Some(_) if self.answers_dhcp(case) => self.audience.truncate(others),
                Some(query) => return Ok(Verdict::AskFirewall(query)),
                None => {}
            }
        }
        let wanted = is_query || self.answers_dhcp(case) || self.audience.contains(&Link::Host);
        let is_ours = at.from != Link::Nic && self.host.has(ip.source);
        let admitted = wanted.then(|| self.admit(case, Link::Host));
        self.flood(at, frame.len(), admitted == Some(Ok(())) && !is_ours)
            .map_err(|reason| admitted.and_then(Result::err).unwrap_or(reason))
    }
}
