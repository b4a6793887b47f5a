//! The claims that this process holds. The daemon forgets them when a control connection closes, so
//! each new endpoint makes them again from here.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{self, ErrorKind};

use usnet_control::{Claim, Protocol, Remote};
use usnet_stack::Path;

use super::endpoint::{Endpoint, Holder, Purpose};
use crate::events::Key;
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

/// A claim is released with its last holder.
#[derive(Default)]
pub(super) struct Claims(BTreeMap<Claim, Vec<Holder>>);

impl Claims {
    /// Makes all of `claims` on all `endpoints`, or none.
    pub(super) fn add(
        &mut self,
        endpoints: &mut [Endpoint],
        claims: &[Claim],
        holder: Option<Key>,
        purpose: &Purpose,
    ) -> io::Result<()> {
        // If the daemon is gone, a claim can wait for the next one. A bound socket's cannot, since
        // its shadow socket would be unshielded meanwhile.
        let can_wait = |error: &io::Error| {
            error.kind() == ErrorKind::NotConnected && !matches!(purpose, Purpose::Bound { .. })
        };
        for (index, &claim) in claims.iter().enumerate() {
            let holders = self.0.entry(claim).or_default();
            holders.push((holder, purpose.clone()));
            if let Err(error) = endpoints
                .iter_mut()
                .try_for_each(|it| it.claim(claim, purpose))
                && !can_wait(&error)
            {
                self.release(endpoints, &claims[..=index], holder);
                return Err(error);
            }
        }
        Ok(())
    }

    pub(super) fn release(
        &mut self,
        endpoints: &mut [Endpoint],
        claims: &[Claim],
        holder: Option<Key>,
    ) {
        for claim in claims {
            let Some(holders) = self.0.get_mut(claim) else {
                continue;
            };
            holders.extract_if(.., |(key, _)| *key == holder).next();
            if holders.is_empty() {
                self.0.remove(claim);
                endpoints.iter_mut().for_each(|it| it.release(*claim));
            }
        }
    }

    /// Makes all claims on a new endpoint. Fails only if the daemon is gone.
    pub(super) fn restore(&self, endpoint: &mut Endpoint) -> io::Result<()> {
        (self.0.iter()).try_for_each(|(&claim, holders)| endpoint.reclaim(claim, holders))
    }

    /// Asks again for the claims that an endpoint was refused.
    pub(super) fn retry_refused(&self, endpoint: &mut Endpoint) {
        for claim in Vec::from_iter(endpoint.refused()) {
            // If the daemon is gone, epoll reports that.
            let _ = endpoint.reclaim(claim, &self.0[&claim]);
        }
    }

    /// The ports of the port pool that any endpoint was refused.
    pub(super) fn refused_pool_ports(&self, endpoints: &[Endpoint]) -> BTreeSet<u16> {
        let is_for_pool = |claim: &Claim| {
            let mut holders = self.0.get(claim).into_iter().flatten();
            holders.any(|(_, purpose)| matches!(purpose, Purpose::PortPool))
        };
        let refused = endpoints.iter().flat_map(Endpoint::refused);
        refused
            .filter(is_for_pool)
            .filter_map(|it| it.port)
            .collect()
    }

    /// Each listener and UDP socket, with the error if all endpoints were refused one of its claims.
    pub(super) fn bound_sockets(&self, endpoints: &[Endpoint]) -> Vec<(Shadow, Option<io::Error>)> {
        let refusal = |claim| {
            let mut refusals = endpoints.iter().map(|endpoint| endpoint.refusal(claim));
            let error = refusals.try_fold(None, |_, error| error.map(Some))??;
            Some(io::Error::new(error.kind(), error.to_string()))
        };
        let mut sockets = HashMap::new();
        for (claim, holders) in &self.0 {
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
