//! Logs a warning for each kernel listener that the settings make unreachable from the wire.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use usnet_control::{Claim, Protocol};

use super::settings::ActiveSettings;
use crate::host::listeners::{self, Doubt, Unreachable};

/// How long services get to attach again before their shadow sockets count as kernel listeners.
const REATTACH_TIME: Duration = Duration::from_secs(1);

/// The TCP and UDP ports for which a service has passed a shadow socket. These need no warning.
#[derive(Clone, Default)]
pub(super) struct ShadowPorts(Arc<Mutex<BTreeSet<(Protocol, u16)>>>);

impl ShadowPorts {
    pub(super) fn insert(&self, claim: Claim) {
        if let (Protocol::TCP | Protocol::UDP, Some(port)) = (claim.protocol, claim.port) {
            self.lock().insert((claim.protocol, port));
        }
    }

    fn lock(&self) -> MutexGuard<'_, BTreeSet<(Protocol, u16)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Logs from a thread, since naming a socket's owner means reading every process's fds in /proc.
pub(super) fn log_in_background(settings: &ActiveSettings, shadow_ports: ShadowPorts) {
    let (names, permits) = (settings.nic_names().to_vec(), settings.permits());
    let _ = std::thread::Builder::new().spawn(move || {
        let claims = listeners::claims_of_permits(&names, &permits);
        let mut found = match listeners::unreachable(&claims) {
            Ok(found) => found,
            Err(error) => return tracing::warn!("listing the kernel's listeners: {error}"),
        };
        let may_be_shadow = |it: &mut Unreachable| it.doubt == Some(Doubt::ShadowSocket);
        let mut deferred = Vec::from_iter(found.extract_if(.., may_be_shadow));
        warn_of(&found);
        if !deferred.is_empty() {
            std::thread::sleep(REATTACH_TIME);
            deferred.retain(|listener| !shadow_ports.lock().contains(&listener.port));
            warn_of(&deferred);
        }
    });
}

fn warn_of(unreachable: &[Unreachable]) {
    for warning in listeners::describe(unreachable) {
        tracing::warn!("{warning}");
    }
}
