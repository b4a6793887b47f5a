//! Keeps the switch's claims in line with the operator's permits.

use std::collections::BTreeMap;
use std::io;
use std::mem;

use usnet_devices::control::Claim;

use super::clients::{Client, Tie};
use super::server::Server;
use crate::permits::{self, Origin, Permit, Target};
use crate::switch::{Denied, InterfaceId, Link};

/// The most claims that are changed between two rounds of forwarding.
const STEP: usize = 256;

type Holder = (InterfaceId, Link);

#[derive(Default)]
pub(super) struct Grants {
    permits: Vec<Permit>,
    /// The first parts of the next list.
    coming: Vec<Permit>,
    /// As the switch has them.
    given: BTreeMap<Holder, BTreeMap<Claim, Origin>>,
}

impl Grants {
    pub(super) fn origin(&self, holder: Holder, claim: &Claim) -> Option<Origin> {
        self.given.get(&holder)?.get(claim).copied()
    }

    /// For a link whose claims the switch has removed.
    pub(super) fn forget(&mut self, holder: Holder) {
        self.given.remove(&holder);
    }
}

fn target_of(client: &Client) -> Option<Target> {
    match &client.tie {
        Tie::Static(name, _) => Some(Target::Fixture(name.clone())),
        _ => client.process.map(|id| Target::Process {
            id,
            user: client.user,
        }),
    }
}

impl Server {
    /// Takes a part of a new list. After an error the old one is in force.
    pub(super) fn take_permits(&mut self, list: Vec<Permit>, is_last: bool) -> io::Result<()> {
        self.grants.coming.extend(list);
        if !is_last {
            return Ok(());
        }
        let old = mem::replace(&mut self.grants.permits, mem::take(&mut self.grants.coming));
        let kernels = self.switched.keys().map(|&id| (id, Link::Host));
        let endpoints = self.clients.values().filter_map(|client| client.endpoint);
        let endpoints = endpoints.map(|own| (own.interface, Link::Endpoint(own.id)));
        let holders = Vec::from_iter(kernels.chain(endpoints));
        self.regrant(&holders).inspect_err(|_| {
            self.grants.permits = old;
            if let Err(error) = self.regrant(&holders) {
                tracing::error!("restoring the earlier rules: {error}");
            }
        })
    }

    /// Gives these links what the permits say, and takes away what they no longer do.
    pub(super) fn regrant(&mut self, holders: &[Holder]) -> io::Result<()> {
        let wanted = Vec::from_iter(holders.iter().map(|&holder| (holder, self.due(holder))));
        for (holder @ (interface, link), claims) in &wanted {
            let given = self.grants.given.entry(*holder).or_default();
            let gone = given.extract_if(.., |claim, _| !claims.contains_key(claim));
            for step in Vec::from_iter(gone.map(|(claim, _)| claim)).chunks(STEP) {
                let (step, interface, link) = (step.to_vec(), *interface, *link);
                self.workers.all(move |plane, now| {
                    for claim in &step {
                        plane.switch().revoke(interface, claim, link, now);
                    }
                });
            }
        }
        (wanted.into_iter()).try_for_each(|(holder, claims)| self.give(holder, &claims))
    }

    fn give(&mut self, holder: Holder, claims: &BTreeMap<Claim, Origin>) -> io::Result<()> {
        let ((interface, link), given) = (holder, self.grants.given.entry(holder).or_default());
        given
            .iter_mut()
            .for_each(|(claim, its)| *its = claims[claim]);
        let new = claims.keys().filter(|claim| !given.contains_key(claim));
        for step in Vec::from_iter(new.copied()).chunks(STEP) {
            let asked = step.to_vec();
            let refused = self.workers.all(move |plane, _| {
                let mut grant = |claim| plane.switch().grant(interface, claim, link).err();
                (0..asked.len()).find_map(|place| Some((place, grant(asked[place])?)))
            });
            let done = &step[..refused.as_ref().map_or(step.len(), |&(place, _)| place)];
            given.extend(done.iter().map(|claim| (*claim, claims[claim])));
            if let Some((place, denied)) = refused {
                return Err(io::Error::other(match denied {
                    Denied::Held(rival) => format!("{} is held by {rival}", step[place]),
                    Denied::Refused(refusal) => refusal.message,
                }));
            }
        }
        Ok(())
    }

    fn due(&self, (interface, link): Holder) -> BTreeMap<Claim, Origin> {
        let name = |id| self.switched[&id].interface.name.as_str();
        let names = [name(interface), name(self.switched[&interface].nic)];
        let target = match self.client_of(link) {
            None => Some(Target::Kernel),
            Some((token, client)) => target_of(client).filter(|target| {
                let is_on_it =
                    |other: &Client| other.endpoint.is_some_and(|own| own.interface == interface);
                let mut older = self.clients.range(..token).map(|(_, other)| other);
                !older.any(|other| is_on_it(other) && target_of(other).as_ref() == Some(target))
            }),
        };
        let there = self
            .grants
            .permits
            .iter()
            .filter(|each| each.is_for(&names));
        target.map_or_else(BTreeMap::new, |target| permits::claims_of(&target, there))
    }
}
