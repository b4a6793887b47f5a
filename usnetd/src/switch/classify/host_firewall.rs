//! Decides which packets the host's firewall must be asked about, and holds its latest answer.

use std::collections::HashMap;

use usnet_packet::probe::Kind;
use usnet_packet::{Transport, Tuple};

use super::context::{Context, is_reset, is_syn};
use crate::switch::connections::Connection;
use crate::switch::topology::Topology;
use crate::switch::{Admission, Direction, FirewallEvent, FirewallQuery, Link};

#[derive(Debug, Default)]
pub(crate) struct HostFirewall {
    /// Whether the host has any rule that could matter.
    is_active: bool,
    /// The permission for the held frames that are now being classified again.
    admission: Option<Admission>,
    /// Maps a tuple on the wire to the one that the endpoint knows. The connection itself belongs
    /// to the worker of the latter.
    nat_aliases: HashMap<Tuple, Tuple>,
}

impl HostFirewall {
    #[inline(always)]
    pub(super) fn is_active(&self) -> bool {
        self.is_active
    }

    pub(crate) fn set_active(&mut self, is_active: bool) {
        self.is_active = is_active;
    }

    pub(crate) fn handle(&mut self, event: FirewallEvent, outbox: &mut Vec<FirewallEvent>) {
        match event {
            FirewallEvent::AddNatAlias(wire, tuple) => {
                self.nat_aliases.insert(wire, tuple);
            }
            FirewallEvent::RemoveNatAlias(wire, tuple) if self.nat_alias(&wire) == Some(tuple) => {
                self.nat_aliases.remove(&wire);
            }
            FirewallEvent::Admit(admission) => {
                self.end_admission(outbox);
                self.admission = Some(admission);
            }
            _ => {}
        }
    }

    /// If no connection has taken the probe's conntrack entry over, has that entry deleted.
    #[inline]
    pub(crate) fn end_admission(&mut self, outbox: &mut Vec<FirewallEvent>) {
        if let Some(admission) = self.admission.take().filter(|ended| ended.in_conntrack) {
            outbox.push(FirewallEvent::DeleteConntrack(admission.wire_tuple()));
        }
    }

    pub(super) fn admission_for(&self, tuple: &Tuple) -> Option<&Admission> {
        (self.admission.as_ref()).filter(|admission| admission.tuple == *tuple)
    }

    /// The admission for a connection. The first caller takes the conntrack entry over.
    pub(super) fn use_admission(&mut self, tuple: &Tuple) -> Option<Admission> {
        let admission = *self.admission_for(tuple)?;
        self.admission.as_mut()?.in_conntrack = false;
        Some(admission)
    }

    #[inline]
    pub(super) fn has_nat_aliases(&self) -> bool {
        !self.nat_aliases.is_empty()
    }

    pub(super) fn nat_alias(&self, wire: &Tuple) -> Option<Tuple> {
        self.nat_aliases.get(wire).copied()
    }

    /// What must be asked before the packet may pass. `known` is its connection, and `endpoint`
    /// sends it or would receive it.
    pub(super) fn query(
        &self,
        cx: &Context,
        direction: Direction,
        known: Option<&Connection>,
        endpoint: Option<Link>,
    ) -> Option<FirewallQuery> {
        let ip = cx.ip;
        let kind = match ip.transport {
            _ if !self.is_active => return None,
            // Only a SYN probe can restore the conntrack entry of a known connection.
            Transport::Tcp(_) if is_syn(ip) || known.is_some() => Kind::Syn,
            Transport::Tcp(_) => Kind::Ack,
            Transport::Udp => Kind::Udp,
            Transport::EchoRequest if direction == Direction::Inbound => Kind::Echo,
            _ => return None,
        };
        let tuple = match direction {
            Direction::Inbound => ip.inbound(),
            Direction::Outbound => ip.outbound(),
        };
        let was_admitted = known.is_some_and(|connection| {
            !is_syn(ip) && (is_reset(ip) || !connection.needs_new_query(direction, cx.at.now))
        });
        if was_admitted || (self.admission_for(&tuple)).is_some_and(|new| new.kind == kind) {
            return None;
        }
        self.new_query(cx.topology, tuple, direction, kind, endpoint)
    }

    /// `None` if the host's rules do not apply: an endpoint with its own IP address counts as
    /// another host, and traffic between the host's addresses as loopback traffic.
    pub(crate) fn new_query(
        &self,
        topology: &Topology,
        tuple: Tuple,
        direction: Direction,
        kind: Kind,
        endpoint: Option<Link>,
    ) -> Option<FirewallQuery> {
        let host = topology.host();
        let is_for_group = direction == Direction::Inbound && host.is_group(tuple.local);
        let applies = self.is_active
            && (host.has(tuple.local) || is_for_group)
            && (!host.has(tuple.remote) || host.is_remote(tuple.remote));
        let rights = match endpoint {
            Some(Link::Endpoint(id)) if applies => Some(&topology[id].rights),
            _ => None,
        };
        applies.then(|| FirewallQuery {
            tuple,
            direction,
            kind,
            credentials: rights.map(|rights| (rights.user, rights.group)),
            sender_verified: false,
        })
    }
}
