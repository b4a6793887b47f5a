//! The connections' state in the host's netfilter: admissions, conntrack entries and NAT.

use std::collections::{HashMap, VecDeque};

use usnet_packet::Tuple;

use super::connection::{Connection, ConntrackState};
use super::owners::Owner;
use crate::switch::FirewallEvent::{AddNatAlias, Admit, RemoveNatAlias};
use crate::switch::FirewallEvent::{DeleteConntrack, RefreshConntrack};
use crate::switch::table::{Slot, Table};
use crate::switch::{Admission, FirewallEvent, Seconds, Translation};

/// How many half-open connections keep their conntrack entries, and for how long.
const MAX_HALF_OPEN: usize = 1024;
const HALF_OPEN_TIMEOUT: Seconds = 2;

#[derive(Debug, Default)]
pub(crate) struct Conntrack {
    /// Keyed by the tuple that the endpoint knows.
    translations: HashMap<Tuple, Translation>,
    /// Maps a tuple on the wire to the one that the endpoint knows. The connection itself belongs
    /// to the worker of the latter.
    pub(crate) nat_aliases: HashMap<Tuple, Tuple>,
    /// The permission for the held frames that are now being classified again.
    admission: Option<Admission>,
    /// The connections that have recently got a conntrack entry, with the time, oldest first.
    recent: VecDeque<(Slot, Seconds)>,
    /// The events that the data plane has yet to deliver.
    pub(super) events: VecDeque<FirewallEvent>,
}

impl Conntrack {
    pub(super) fn handle(&mut self, event: FirewallEvent) {
        match event {
            AddNatAlias(wire, tuple) => {
                self.nat_aliases.insert(wire, tuple);
            }
            RemoveNatAlias(wire, tuple) if self.nat_aliases.get(&wire) == Some(&tuple) => {
                self.nat_aliases.remove(&wire);
            }
            Admit(admission) => {
                self.end_admission();
                self.admission = Some(admission);
            }
            _ => {}
        }
    }

    #[inline]
    pub(super) fn end_admission(&mut self) {
        if let Some(admission) = self.admission.take().filter(|ended| ended.in_conntrack) {
            self.events
                .push_back(DeleteConntrack(admission.wire_tuple()));
        }
    }

    pub(crate) fn admission_for(&self, tuple: &Tuple) -> Option<&Admission> {
        (self.admission.as_ref()).filter(|admission| admission.tuple == *tuple)
    }

    /// The current admission, if it is for `tuple`. Only the first caller gets its conntrack entry.
    pub(super) fn use_admission(&mut self, tuple: &Tuple) -> Option<Admission> {
        let admission = *self.admission_for(tuple)?;
        self.admission.as_mut()?.in_conntrack = false;
        Some(admission)
    }

    /// The tuple on the wire, if the current admission or else the connection has a translation.
    pub(crate) fn translated_tuple(&self, tuple: &Tuple) -> Option<Tuple> {
        let admitted = self.admission_for(tuple).map(|new| new.translation);
        Some(admitted.unwrap_or_else(|| self.translation(tuple))?.wire)
    }

    pub(crate) fn translation(&self, tuple: &Tuple) -> Option<Translation> {
        self.translations.get(tuple).copied()
    }

    pub(super) fn wire_tuple(&self, tuple: &Tuple) -> Tuple {
        self.translation(tuple).map_or(*tuple, |nat| nat.wire)
    }

    /// Records the firewall's answer for the connection in `slot`.
    pub(super) fn admit(
        &mut self,
        table: &mut Table<Connection>,
        slot: Slot,
        admission: &Admission,
        now: Seconds,
    ) {
        let (connection, tuple) = (&mut table[slot], admission.tuple);
        connection.admitted = now;
        connection.is_translated = admission.translation.is_some();
        if self.translation(&tuple) != admission.translation {
            self.end_translation(&tuple);
            if let Some(nat) = admission.translation {
                self.translations.insert(tuple, nat);
                self.events.push_back(AddNatAlias(nat.wire, tuple));
            }
        }
        if admission.in_conntrack {
            connection.conntrack = ConntrackState::Kept;
            if let Owner::Endpoint(_) | Owner::Dead = connection.owner {
                self.recent.push_back((slot, now));
            }
            self.expire_half_open(table, now);
        } else if connection.conntrack != ConntrackState::Kept {
            connection.conntrack = ConntrackState::None;
        }
    }

    /// Deletes old half-open connections' entries, so that a SYN flood cannot fill conntrack. An
    /// established connection's entry is refreshed instead: conntrack has seen only the probe, and would
    /// soon time it out in `SYN_SENT`.
    pub(super) fn expire_half_open(&mut self, table: &mut Table<Connection>, now: Seconds) {
        while let Some(&(slot, since)) = self.recent.front()
            && (self.recent.len() > MAX_HALF_OPEN || since + HALF_OPEN_TIMEOUT < now)
        {
            self.recent.pop_front();
            match table.get(slot) {
                Some((tuple, open)) if open.is_established() && open.owns_conntrack_entry() => {
                    self.events
                        .push_back(RefreshConntrack(self.wire_tuple(tuple)));
                }
                Some((&tuple, _)) => self.delete_entry(&mut table[slot], &tuple),
                None => {}
            }
        }
    }

    pub(super) fn delete_entry(&mut self, connection: &mut Connection, tuple: &Tuple) {
        if connection.owns_conntrack_entry() {
            connection.conntrack = ConntrackState::Deleted;
            self.events
                .push_back(DeleteConntrack(self.wire_tuple(tuple)));
        }
    }

    pub(super) fn end_translation(&mut self, tuple: &Tuple) {
        if let Some(nat) = self.translations.remove(tuple) {
            self.events.push_back(RemoveNatAlias(nat.wire, *tuple));
        }
    }
}
