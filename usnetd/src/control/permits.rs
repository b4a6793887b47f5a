//! Turns the operator's permits into each interface's grants.

use std::io;
use std::mem;
use std::sync::Arc;

use super::clients::{Client, Tie};
use super::server::Server;
use crate::permits::{self, Permit, Target};
use crate::switch::{Grant, Grants, InterfaceId, Link};

#[derive(Default)]
pub(super) struct Permits {
    in_force: Vec<Permit>,
    /// The first parts of the next list.
    coming: Vec<Permit>,
}

fn target_of(client: &Client) -> Option<Target> {
    match &client.tie {
        Tie::Static(name, _) => Some(Target::StaticEndpoint(name.clone())),
        _ => client.process.map(|id| Target::Process {
            id,
            user: client.user,
        }),
    }
}

impl Server {
    /// Takes a part of a new list. After an error the old one is in force.
    pub(super) fn take_permits(&mut self, list: Vec<Permit>, is_last: bool) -> io::Result<()> {
        self.permits.coming.extend(list);
        if !is_last {
            return Ok(());
        }
        let new = mem::take(&mut self.permits.coming);
        let old = mem::replace(&mut self.permits.in_force, new);
        self.regrant(&Vec::from_iter(self.switched.keys().copied()))
            .inspect_err(|_| self.permits.in_force = old)
    }

    /// Gives a client that has just attached the ports that were set aside for it.
    pub(super) fn grant_to(&self, token: u64) -> io::Result<()> {
        let (client, permits) = (&self.clients[&token], &self.permits.in_force);
        let target = target_of(client);
        match client.endpoint {
            Some(own) if target.is_some() && permits.iter().any(|it| it.to == target) => {
                self.regrant(&[own.interface])
            }
            _ => Ok(()),
        }
    }

    /// Brings these interfaces in line with the permits: all of them, or after an error none.
    pub(super) fn regrant(&self, interfaces: &[InterfaceId]) -> io::Result<()> {
        let each = interfaces.iter().map(|&id| Ok((id, self.grants_on(id)?)));
        for (id, grants) in each.collect::<io::Result<Vec<_>>>()? {
            self.workers
                .all(move |plane, now| plane.switch().set_grants(id, grants, now));
        }
        Ok(())
    }

    /// Fails if a port would have two holders.
    fn grants_on(&self, interface: InterfaceId) -> io::Result<Arc<Grants>> {
        let name = |id| self.switched[&id].interface.name.as_str();
        let names = [name(interface), name(self.switched[&interface].nic)];
        let there = self
            .permits
            .in_force
            .iter()
            .filter(|it| it.applies_to(&names));
        // A process that has several endpoints here gets the ports on its first.
        let link_of = |target: &Target| match target {
            Target::Kernel => Some(Link::Host),
            _ => self.clients.values().find_map(|client| {
                let own = client.endpoint.filter(|own| own.interface == interface)?;
                (target_of(client)? == *target).then_some(Link::Endpoint(own.id))
            }),
        };
        let held = |(ports, rival)| Err(io::Error::other(format!("{ports} is held by {rival}")));
        if let Some(conflict) = permits::find_conflict(there.clone(), link_of) {
            return held(conflict);
        }
        let mut numbers = 0..;
        let grants = Arc::new(Grants::from(permits::resolve(there, |permit| {
            let link = link_of(permit.to.as_ref()?)?;
            Some(Grant::new(link, permit.origin, numbers.next()?))
        })));
        let new = Arc::clone(&grants);
        let obstacle = (self.workers).one(0, move |plane, _| {
            plane.switch().claims(interface).conflict_with(&new)
        });
        obstacle.map_or(Ok(grants), |(claim, rival)| held((claim.into(), rival)))
    }
}
