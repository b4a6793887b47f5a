//! Turns the operator's permits, which name processes and static endpoints, into each interface's
//! grants, which name links.

use std::sync::Arc;
use std::{io, mem};

use super::clients::{Client, Clients};
use super::interfaces::Interfaces;
use crate::dataplane::Workers;
use crate::permits::{self, Grantee, Permit};
use crate::switch::{Grant, Grants, InterfaceId, Link};

#[derive(Default)]
pub(super) struct PermitTable {
    in_force: Vec<Permit>,
    /// The pages of the next list that have arrived so far.
    incoming: Vec<Permit>,
}

/// The tables that permits are resolved against, and the workers that get the grants.
pub(super) type Tables<'a> = (&'a Interfaces, &'a Clients, &'a Workers);

impl PermitTable {
    /// Takes one page of a new list, and applies the list after its last page. If that fails, the old
    /// list stays in force.
    pub(super) fn load(&mut self, page: Vec<Permit>, is_last: bool, to: Tables) -> io::Result<()> {
        self.incoming.extend(page);
        if !is_last {
            return Ok(());
        }
        let old = mem::replace(&mut self.in_force, mem::take(&mut self.incoming));
        let (interfaces, ..) = to;
        let applied = self.apply(&interfaces.ids(), to);
        applied.inspect_err(|_| self.in_force = old)
    }

    /// Whether a permit sets ports aside for this client.
    pub(super) fn names(&self, client: &Client) -> bool {
        let target = target_of(client);
        target.is_some() && self.in_force.iter().any(|permit| permit.to == target)
    }

    /// Replaces the grants of these interfaces. On an error, no interface is changed.
    pub(super) fn apply(&self, ids: &[InterfaceId], tables: Tables) -> io::Result<()> {
        let (all, (.., workers)) = (ids.iter().map(|&id| self.grants(id, tables)), tables);
        for (&id, grants) in ids.iter().zip(all.collect::<io::Result<Vec<_>>>()?) {
            workers.all(move |worker, now| worker.switch().set_grants(id, grants, now));
        }
        Ok(())
    }

    /// Computes an interface's grants. Fails if a port would have two holders.
    fn grants(&self, id: InterfaceId, tables: Tables) -> io::Result<Arc<Grants>> {
        let (interfaces, clients, workers) = tables;
        let names = [id, interfaces.nic_of(id)].map(|id| interfaces[id].name.as_str());
        let applicable = self.in_force.iter().filter(|it| it.applies_to(&names));
        // A process with several endpoints on the interface gets the ports on the first endpoint.
        let link_of = |target: &Grantee| match target {
            Grantee::Kernel => Some(Link::Kernel),
            Grantee::Relay => Some(Link::Relay),
            _ => clients.table.values().find_map(|client| {
                let endpoint = client.endpoint.filter(|it| it.interface == id)?;
                (target_of(client)? == *target).then_some(Link::Endpoint(endpoint.id))
            }),
        };
        let held = |ports, holder| Err(io::Error::other(format!("{ports} is held by {holder}")));
        if let Some((ports, holder)) = permits::find_conflict(applicable.clone(), link_of) {
            return held(ports, holder);
        }
        let mut numbers = 0..;
        let grants = Arc::new(Grants::from(permits::resolve(applicable, |permit| {
            let link = link_of(permit.to.as_ref()?)?;
            Some(Grant::new(link, permit.origin, numbers.next()?))
        })));
        let new = Arc::clone(&grants);
        let conflict = workers.one(0, move |it, _| it.switch().claims(id).conflict_with(&new));
        conflict.map_or(Ok(grants), |(claim, holder)| held(claim.into(), holder))
    }
}

fn target_of(client: &Client) -> Option<Grantee> {
    let user = client.user;
    let process = client.process.map(|id| Grantee::Process { id, user });
    client
        .static_name()
        .map(Grantee::StaticEndpoint)
        .or(process)
}
