//! The claims that this process holds. The daemon forgets them when a control connection closes, so
//! each new endpoint makes them again from here.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{self, ErrorKind};

use usnet_control::{Claim, Protocol, Remote};
use usnet_stack::Path;

use super::endpoint::{Endpoint, Holder, Purpose};
use crate::events::UniqueKey;
use crate::runtime::shadow::Shadow;

/// The claim on exactly one flow.
pub(crate) fn connection_claim(Path { tuple, .. }: &Path) -> Claim {
    let remote = Some(Remote {
        address: tuple.remote.into(),
        port: Some(tuple.remote_port),
    });
    Claim {
        remote,
        ..Claim::port(Protocol(tuple.protocol), tuple.local, tuple.local_port)
    }
}

#[derive(Default)]
pub(crate) struct Claims {
    /// A claim is released when its last holder releases it.
    holders: BTreeMap<Claim, Vec<Holder>>,
    /// Every claim is made on each endpoint, unless refused. Empty while there is no daemon.
    pub(super) endpoints: Vec<Endpoint>,
}

impl Claims {
    pub(super) fn endpoint(&self, iface: u32) -> Option<&Endpoint> {
        self.endpoints
            .iter()
            .find(|endpoint| endpoint.iface == iface)
    }

    /// Makes all of `claims` on all endpoints, or none.
    pub(crate) fn add(
        &mut self,
        claims: &[Claim],
        holder: Option<UniqueKey>,
        purpose: &Purpose,
    ) -> io::Result<()> {
        // If the daemon is gone, a claim can wait for the next one. A bound socket's cannot, since
        // its shadow socket would be unfiltered meanwhile.
        let can_wait = |error: &io::Error| {
            error.kind() == ErrorKind::NotConnected && !matches!(purpose, Purpose::Bound { .. })
        };
        for (index, &claim) in claims.iter().enumerate() {
            let holders = self.holders.entry(claim).or_default();
            holders.push((holder, purpose.clone()));
            let mut endpoints = self.endpoints.iter_mut();
            if let Err(error) = endpoints.try_for_each(|it| it.claim(claim, purpose))
                && !can_wait(&error)
            {
                self.release(&claims[..=index], holder);
                return Err(error);
            }
        }
        Ok(())
    }

    pub(crate) fn release(&mut self, claims: &[Claim], holder: Option<UniqueKey>) {
        for claim in claims {
            let Some(holders) = self.holders.get_mut(claim) else {
                continue;
            };
            holders.extract_if(.., |(key, _)| *key == holder).next();
            if holders.is_empty() {
                self.holders.remove(claim);
                self.endpoints.iter_mut().for_each(|it| it.release(*claim));
            }
        }
    }

    /// Makes all claims on a new endpoint. Fails only if the daemon is gone.
    pub(super) fn restore(&self, endpoint: &mut Endpoint) -> io::Result<()> {
        (self.holders.iter()).try_for_each(|(&claim, holders)| endpoint.reclaim(claim, holders))
    }

    /// Asks again for the claims that were refused.
    pub(super) fn retry_refused(&mut self) {
        for endpoint in &mut self.endpoints {
            for claim in Vec::from_iter(endpoint.refused.keys().copied()) {
                // If the daemon is gone, epoll reports that.
                let _ = endpoint.reclaim(claim, &self.holders[&claim]);
            }
        }
    }

    /// The claims that any endpoint was refused.
    pub(super) fn refused(&self) -> impl Iterator<Item = Claim> {
        (self.endpoints.iter()).flat_map(|endpoint| endpoint.refused.keys().copied())
    }

    /// The ports of the port pool that any endpoint was refused.
    pub(super) fn refused_pool_ports(&self) -> BTreeSet<u16> {
        let is_for_pool = |claim: &Claim| {
            let mut holders = self.holders.get(claim).into_iter().flatten();
            holders.any(|(_, purpose)| matches!(purpose, Purpose::PortPool))
        };
        let refused = self.refused().filter(is_for_pool);
        refused.filter_map(|claim| claim.port).collect()
    }

    /// Each listener and UDP socket, with the error if every endpoint was refused its port.
    pub(super) fn bound_sockets(&self) -> Vec<(Shadow, Option<io::Error>)> {
        let refusal = |claim| {
            let mut refusals = (self.endpoints.iter()).map(|it| it.refused.get(claim)?.as_ref());
            let error = refusals.try_fold(None, |_, error| error.map(Some))??;
            Some(io::Error::new(error.kind(), error.to_string()))
        };
        let mut sockets = HashMap::new();
        for (claim, holders) in &self.holders {
            for (key, purpose) in holders {
                if let Purpose::Bound { shadow, .. } = purpose {
                    let (_, error) = sockets.entry(key).or_insert_with(|| (shadow.clone(), None));
                    *error = error.take().or_else(|| refusal(claim));
                }
            }
        }
        sockets.into_values().collect()
    }
}
