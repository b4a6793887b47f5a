//! Warns of the kernel's listeners that the settings cut off, going by the supervisor's own knowledge.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use usnet_control::{Claim, Protocol};

use super::Supervisor;
use crate::host::listeners::{self, Claims, Doubt, Unreachable};
use crate::permits::{self, Permit};

/// How long services are given to attach again, before their twins count as the kernel's listeners.
const REATTACHING: Duration = Duration::from_secs(1);

/// At most one entry for each TCP and UDP port.
#[derive(Clone, Default)]
pub(super) struct Twins(Arc<Mutex<BTreeSet<(Protocol, u16)>>>);

impl Twins {
    pub(super) fn note(&self, claim: &Claim) {
        let is_plain = [Protocol::TCP, Protocol::UDP].contains(&claim.protocol);
        let port = claim
            .port
            .filter(|_| is_plain)
            .map(|port| (claim.protocol, port));
        (self.0.lock().unwrap_or_else(PoisonError::into_inner)).extend(port);
    }

    fn has(&self, listener: &Unreachable) -> bool {
        (self.0.lock().unwrap_or_else(PoisonError::into_inner)).contains(&listener.port)
    }
}

/// What `permits` give to anyone on each of these interfaces.
pub(super) fn claims<'a>(names: impl Iterator<Item = &'a String>, permits: &[Permit]) -> Claims {
    let on = |name: &String| {
        let given = permits::granted_on(name, permits);
        (name.clone(), given.iter().map(|it| it.0).collect())
    };
    names.map(on).collect()
}

impl Supervisor {
    /// On a thread, since finding their names takes a look at every process.
    pub(super) fn warn_of_listeners(&self) {
        let permits = self.permits();
        let (names, twins) = (
            self.plan.config.forwarder.interfaces.clone(),
            self.twins.clone(),
        );
        let warn = |these: &[Unreachable]| {
            (listeners::describe(these).iter()).for_each(|warning| tracing::warn!("{warning}"));
        };
        let look = move || -> io::Result<()> {
            let mut all = listeners::unreachable(&claims(names.iter(), &permits))?;
            let mut filtered =
                Vec::from_iter(all.extract_if(.., |it| it.doubt == Some(Doubt::Twin)));
            warn(&all);
            if !filtered.is_empty() {
                std::thread::sleep(REATTACHING);
                filtered.retain(|listener| !twins.has(listener));
                warn(&filtered);
            }
            Ok(())
        };
        let _ = std::thread::Builder::new().spawn(move || {
            look().inspect_err(|error| tracing::warn!("listing the kernel's listeners: {error}"))
        });
    }
}
