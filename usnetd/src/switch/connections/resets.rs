//! Connections that lose their owner: they wait for another, or their peers are reset.

use usnet_packet::Tuple;

use super::{Connection, Connections, Owner};
use crate::switch::table::Slot;
use crate::switch::{EndpointId, Seconds, Stack};

impl Connections {
    fn owned_by(&self, id: EndpointId) -> Vec<Slot> {
        let all = self.table.iter();
        let owned = all.filter(|(_, _, connection)| connection.owner == Owner::Endpoint(id));
        owned.map(|(slot, ..)| slot).collect()
    }

    /// Keeps an endpoint's connections for its `stack`, or else for whoever sends on them next.
    pub(crate) fn disown(&mut self, id: EndpointId, stack: Option<Stack>) {
        let heir = stack.map_or(Owner::Unknown, |stack| self.owners.awaiting(stack));
        for slot in self.owned_by(id) {
            let connection = &mut self.table[slot];
            connection.owner = if connection.is_tcp {
                heir
            } else {
                Owner::Unknown
            };
        }
    }

    /// [Aborts](Self::abort) the connections of a dead endpoint.
    pub(crate) fn orphan(&mut self, id: EndpointId, now: Seconds) {
        for slot in self.owned_by(id) {
            self.abort(slot, now);
        }
    }

    /// Schedules RSTs for the peer: one now, and another 1 s later in case the first is lost. After a
    /// FIN only the later RST is sent, since the ACK for the FIN may be on its way.
    pub(crate) fn abort(&mut self, slot: Slot, now: Seconds) {
        let Some((&tuple, _)) = self
            .table
            .get(slot)
            .filter(|(_, it)| it.leaves_peer_waiting())
        else {
            return self.remove(slot);
        };
        let connection = &mut self.table[slot];
        (connection.owner, connection.moves) = (Owner::Dead, 0);
        connection.restart_timeout(now);
        self.resets
            .extend((!connection.has_sent_fin()).then_some((now, tuple)));
        self.resets.insert((now + 1, tuple));
        self.conntrack.delete_entry(connection, &tuple);
        self.owners.record(slot, None);
    }

    /// Aborts a connection that has been handed over, unless a new owner sends on it by `deadline`.
    pub(crate) fn await_adoption(&mut self, slot: Slot, deadline: Seconds) {
        self.table[slot].moves = self.table[slot].moves.saturating_add(1);
        if let Some((&tuple, _)) = self.table.get(slot)
            && self.adoption_deadlines.len() < self.capacity
        {
            if let Some(earlier) = self.adoption_deadlines.insert(tuple, deadline) {
                self.resets.remove(&(earlier, tuple));
            }
            self.resets.insert((deadline, tuple));
        }
    }

    /// As [`Self::await_adoption`], when there is no new owner yet.
    pub(crate) fn park(&mut self, slot: Slot, deadline: Seconds) {
        self.table[slot].owner = Owner::Unknown;
        self.owners.record(slot, None);
        self.await_adoption(slot, deadline);
    }

    #[inline]
    pub(crate) fn has_resets_due(&self, now: Seconds) -> bool {
        self.resets.first().is_some_and(|&(due, _)| due <= now)
    }

    pub(crate) fn next_to_reset(&mut self, now: Seconds) -> Option<(Tuple, Connection)> {
        while self.has_resets_due(now) {
            let (due, tuple) = self.resets.pop_first()?;
            let is_adoption = self.adoption_deadlines.get(&tuple) == Some(&due);
            if is_adoption {
                self.adoption_deadlines.remove(&tuple);
            }
            if let Some((slot, _)) = self.table.find(&tuple, Connection::is_unclaimed_kernel_leg) {
                self.table[slot].owner = Owner::Dead;
                self.owners.record(slot, None);
                return Some((tuple, self.table[slot]));
            }
            match self.table.find(&tuple, Connection::leaves_peer_waiting) {
                Some((_, &dead)) if dead.owner == Owner::Dead => return Some((tuple, dead)),
                Some((slot, moved)) if is_adoption && moved.moves > 0 => self.abort(slot, now),
                _ => {}
            }
        }
        None
    }
}
