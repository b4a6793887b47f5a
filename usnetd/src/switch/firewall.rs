//! Which packets the host's firewall must be asked about, and what follows from its answers.
//!
//! The switch only decides that. The forwarder holds the packet back, asks the kernel, and has the
//! packet judged again under an [`Admission`].

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use usnet_packet::probe::Kind;
use usnet_packet::{Ip, Mac, TcpFlags, Transport, Tuple, protocol};

use super::connections::{Connection, OpenConnection, Owner};
use super::judge::Case;
use super::table::Slot;
use super::{InterfaceId, Link, Seconds, Switch};

/// Whether a packet comes to this host or leaves it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Direction {
    /// It is for the input rules.
    Inbound,
    /// It is for the output rules.
    Outbound,
}

/// A packet that the host's firewall has to rule on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FirewallQuery {
    /// As the packet has it.
    pub tuple: Tuple,
    /// Which way it goes.
    pub direction: Direction,
    /// What kind of packet it is.
    pub kind: Kind,
    /// The user and group of the service, if the port has one.
    pub credentials: Option<(u32, u32)>,
    /// Whether its sender's right to send it has been checked. That of one without a claim is checked later.
    pub sender_verified: bool,
}

/// What NAT makes of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Translation {
    /// Its tuple on the wire.
    pub wire: Tuple,
    /// Where its frames go, if that is not where the service sends them.
    pub next_hop: Option<Mac>,
}

/// The firewall's permission for a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Admission {
    /// As the service knows it.
    pub tuple: Tuple,
    /// The kind of packet that was asked about.
    pub kind: Kind,
    /// What NAT does to it.
    pub translation: Option<Translation>,
    /// Whether it has an entry in conntrack, which the switch is to see to the end of.
    pub in_conntrack: bool,
}

impl Admission {
    /// The tuple that the flow has on the wire, and so in conntrack.
    pub fn wire_tuple(&self) -> Tuple {
        self.translation.map_or(self.tuple, |it| it.wire)
    }
}

/// What a switch needs done outside itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FirewallEvent {
    /// Conntrack is to forget this tuple of the wire's.
    DeleteConntrack(Tuple),
    /// It is to keep that one for a while longer.
    RefreshConntrack(Tuple),
    /// The worker of the first tuple is to translate it to the second.
    AddNatAlias(Tuple, Tuple),
    /// It is to do so no longer.
    RemoveNatAlias(Tuple, Tuple),
    /// The frames that follow, for that worker, have this permission.
    Admit(Admission),
}

/// What a switch knows of the host's firewall.
#[derive(Debug, Default)]
pub(super) struct Firewall {
    /// Whether the host has any rule that could matter.
    pub(super) is_asked: bool,
    admission: Option<Admission>,
    /// The tuples that services know, by those that NAT gives them on the wire.
    pub(super) aliases: HashMap<Tuple, Tuple>,
}

fn kind_of(ip: &Ip) -> Option<Kind> {
    match ip.transport {
        Transport::Tcp(flags) if flags.is_initial_syn() => Some(Kind::Syn),
        Transport::Tcp(_) => Some(Kind::Ack),
        Transport::Udp => Some(Kind::Udp),
        Transport::EchoRequest => Some(Kind::Echo),
        _ => None,
    }
}

impl Switch {
    /// Says whether the host has rules, so that new flows must be asked about.
    pub fn set_firewall_active(&mut self, is_asked: bool) {
        self.firewall.is_asked = is_asked;
    }

    /// Takes in a notice that is for this worker.
    pub fn handle_firewall_event(&mut self, notice: FirewallEvent) {
        match notice {
            FirewallEvent::AddNatAlias(wire, own) => drop(self.firewall.aliases.insert(wire, own)),
            FirewallEvent::RemoveNatAlias(wire, own)
                if self.firewall.aliases.get(&wire) == Some(&own) =>
            {
                self.firewall.aliases.remove(&wire);
            }
            FirewallEvent::Admit(admission) => {
                self.end_admission();
                self.firewall.admission = Some(admission);
            }
            _ => {}
        }
    }

    /// Ends the last admission. If no connection has come of it, conntrack can forget it.
    #[inline]
    pub fn end_admission(&mut self) {
        if let Some(unused) = self.firewall.admission.take().filter(|it| it.in_conntrack) {
            let wire = unused.wire_tuple();
            self.connections
                .notices
                .push(FirewallEvent::DeleteConntrack(wire));
        }
    }

    /// What has come up since the last call.
    #[inline]
    pub fn firewall_events(&mut self) -> &mut Vec<FirewallEvent> {
        &mut self.connections.notices
    }

    /// Whether the host's rules are for this tuple. An endpoint with an address of its own is another
    /// host, and what stays on this host is the loopback interface's business.
    fn is_subject(&self, tuple: &Tuple, direction: Direction) -> bool {
        let is_for_group = direction == Direction::Inbound && self.host.is_group(tuple.local);
        self.firewall.is_asked
            && (self.host.has(tuple.local) || is_for_group)
            && (!self.host.has(tuple.remote) || self.host.is_another(tuple.remote))
    }

    /// What must be asked before the packet may pass. `known` is its connection, and `service` the
    /// endpoint that sends it or would get it.
    pub(super) fn query(
        &self,
        Case { at, ip, .. }: Case<'_>,
        direction: Direction,
        known: Option<Slot>,
        service: Option<Link>,
    ) -> Option<FirewallQuery> {
        let tuple = match direction {
            Direction::Inbound => ip.inbound(),
            Direction::Outbound => ip.outbound(),
        };
        self.is_subject(&tuple, direction).then_some(())?;
        let kind = kind_of(ip).filter(|&it| it != Kind::Echo || direction == Direction::Inbound)?;
        let is_due = |slot| self.connections[slot].needs_asking_again(direction, at.now);
        let resets = matches!(ip.transport, Transport::Tcp(flags) if flags.has(TcpFlags::RST));
        let is_open = known.is_some_and(|slot| kind != Kind::Syn && (resets || !is_due(slot)));
        // Only a SYN gives a known connection its entry in conntrack back.
        let kind = match kind {
            Kind::Ack if known.is_some() => Kind::Syn,
            _ => kind,
        };
        let is_admitted =
            (self.firewall.admission).is_some_and(|it| (it.tuple, it.kind) == (tuple, kind));
        (!is_open && !is_admitted).then(|| FirewallQuery {
            tuple,
            direction,
            kind,
            credentials: self.credentials(service),
            sender_verified: false,
        })
    }

    fn credentials(&self, link: Option<Link>) -> Option<(u32, u32)> {
        let Link::Endpoint(id) = link? else {
            return None;
        };
        let rights = &self.endpoint(id).rights;
        Some((rights.user, rights.group))
    }

    /// What would be asked about the first packet of a flow, unless that flow is open.
    pub fn query_for_new_flow(
        &self,
        tuple: Tuple,
        direction: Direction,
        kind: Kind,
        service: Option<Link>,
        now: Seconds,
    ) -> Option<FirewallQuery> {
        let known = self.connections.find(&tuple, now);
        let is_open = known.is_some_and(|slot| self.connections[slot].is_established());
        (self.is_subject(&tuple, direction) && !is_open).then(|| FirewallQuery {
            tuple,
            direction,
            kind,
            credentials: self.credentials(service),
            sender_verified: false,
        })
    }

    /// What NAT makes of a tuple, by the admission for it or by its connection.
    pub(super) fn tuple_on_wire(&self, tuple: &Tuple) -> Option<Tuple> {
        let admitted = self.firewall.admission.filter(|it| it.tuple == *tuple);
        let translation =
            admitted.map_or_else(|| self.connections.translation(tuple), |it| it.translation);
        translation.map(|it| it.wire)
    }

    /// The tuple with which a packet has come from the wire, if NAT has changed that since.
    pub(super) fn before_nat(&self, ip: &Ip, now: Seconds) -> Option<Tuple> {
        let tuple = ip.inbound();
        (kind_of(ip)? != Kind::Syn).then_some(())?;
        self.connections.find(&tuple, now)?;
        Some(self.connections.translation(&tuple)?.wire)
    }

    /// Whether a new flow with this tuple would be the kernel's.
    pub fn is_open_to_kernel(&self, interface: InterfaceId, tuple: &Tuple) -> bool {
        let found = self.lookup(interface, tuple);
        found.is_some_and(|it| it.pick(tuple).link == Link::Host)
    }

    /// Gives the admission, if there is one for this tuple, to its connection.
    pub(super) fn apply_admission(&mut self, slot: Slot, tuple: &Tuple, now: Seconds) {
        if let Some(admission) = self
            .firewall
            .admission
            .as_mut()
            .filter(|it| it.tuple == *tuple)
        {
            self.connections.admit(slot, admission, now);
            admission.in_conntrack = false;
        }
    }

    /// Enters a connection that an earlier switch had admitted, and that conntrack still has.
    pub(super) fn inherit(&mut self, tuple: Tuple, wire: Tuple, now: Seconds) {
        let is_tcp = tuple.protocol == protocol::TCP;
        let connection = Connection::new(Owner::Unknown, 0, InterfaceId(0), is_tcp, now);
        if self.connections.find(&tuple, now).is_none()
            && let Some(slot) = self.connections.add(tuple, connection)
        {
            let admission = Admission {
                tuple,
                kind: Kind::Syn,
                translation: (wire != tuple).then_some(Translation {
                    wire,
                    next_hop: None,
                }),
                in_conntrack: true,
            };
            self.connections.admit(slot, &admission, now);
        }
    }

    /// Forgets a connection, so that its next packet is asked about.
    pub fn remove_connection(&mut self, tuple: &Tuple, now: Seconds) {
        if let Some(slot) = self.connections.find(tuple, now) {
            self.connections.remove(slot);
        }
    }

    /// The open connections in a part of the table. `None` beyond its end.
    pub fn connection_page(
        &self,
        index: usize,
        count: usize,
        now: Seconds,
    ) -> Option<Vec<OpenConnection>> {
        self.connections.page(index, count, now)
    }
}
