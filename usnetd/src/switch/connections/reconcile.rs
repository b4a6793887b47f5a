//! What a change to the claims or the grants does to the connections on their ports.

use usnet_control::{Claim, Protocol};
use usnet_packet::Tuple;

use super::{Connection, Connections, Owner};
use crate::switch::table::Slot;
use crate::switch::topology::Topology;
use crate::switch::{InterfaceId, Link};

impl Connections {
    /// Follows a change to a claim: removes the UDP flows on its port whose owner has lost it, and
    /// spreads the rest over its current sharers.
    pub(crate) fn reconcile_claim(&mut self, topology: &Topology, on: InterfaceId, claim: &Claim) {
        if ![Protocol::UDP, Protocol::ANY].contains(&claim.protocol) {
            return;
        }
        let slots = match (single_tuple(claim), claim.port) {
            (Some(tuple), _) => Vec::from_iter(self.find(&tuple, 0)),
            (_, port) => {
                let from_port = self.udp_by_port.range((port.unwrap_or(0), Slot::at(0))..);
                let on_port = from_port.take_while(|it| port.is_none_or(|port| port == it.0));
                on_port.map(|&(_, slot)| slot).collect()
            }
        };
        slots
            .into_iter()
            .for_each(|slot| self.reconcile(slot, topology, on));
    }

    /// The same for all ports, after a change to the grants. The operator may have taken a port away
    /// from an endpoint, so TCP connections end too, but for the open ones of named stacks.
    pub(crate) fn reconcile_grants(&mut self, topology: &Topology, on: InterfaceId) {
        let stays = |it: &Connection| {
            let is_named =
                matches!(it.owner, Owner::Endpoint(id) if topology[id].rights.stack_id.is_some());
            it.is_tcp && is_named && it.has_owner_sent()
        };
        let doubtful = self.table.iter().filter(|(_, tuple, it)| {
            !stays(it)
                || (it.is_outgoing() && !it.is_live() && topology.is_open_to_kernel(on, tuple))
        });
        for slot in Vec::from_iter(doubtful.map(|(slot, ..)| slot)) {
            self.reconcile(slot, topology, on);
        }
    }

    fn reconcile(&mut self, slot: Slot, topology: &Topology, on: InterfaceId) {
        let Some((
            &tuple,
            &connection @ Connection {
                owner: Owner::Endpoint(owner),
                ..
            },
        )) = self.table.get(slot)
        else {
            return;
        };
        // An endpoint with its own MAC address needs no claims.
        let has_own_mac = topology[on].endpoint_with_mac(connection.macs[0]).is_some();
        if connection.interface() != on || has_own_mac || connection.relay.is_some() {
            return;
        }
        let held = topology.claim_for(on, &tuple);
        match held.filter(|held| held.held_by(Link::Endpoint(owner)).is_some()) {
            None => self.remove(slot),
            Some(held)
                if !connection.is_tcp
                    && let Link::Endpoint(id) = held.pick(&tuple).link =>
            {
                self.assign(slot, id, topology)
            }
            Some(_) => {}
        }
    }
}

/// The tuple of a claim that covers exactly one.
fn single_tuple(claim: &Claim) -> Option<Tuple> {
    let remote = claim.remote.filter(|_| !claim.address.is_unspecified())?;
    Some(Tuple {
        protocol: claim.protocol.0,
        local: claim.address,
        local_port: claim.port?,
        remote: remote.address.network(),
        remote_port: remote.port?,
    })
}
