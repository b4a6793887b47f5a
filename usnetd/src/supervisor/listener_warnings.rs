//! Logs a warning for each kernel listener that the settings make unreachable from the wire.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use usnet_control::{Claim, Protocol};

use super::settings::Settings;
use crate::host::listeners::{self, Claims, Doubt, Unreachable};

/// How long services get to attach again before their shadow sockets count as kernel listeners.
const REATTACH_TIME: Duration = Duration::from_secs(1);

type Ports = BTreeSet<(Protocol, u16)>;

/// Clones share their state.
#[derive(Clone, Default)]
pub(super) struct ListenerWarnings {
    /// The TCP and UDP ports on which a service has shown a shadow socket. These need no warning.
    shadow_ports: Arc<Mutex<Ports>>,
}

impl ListenerWarnings {
    pub(super) fn note_shadow_socket(&self, claim: &Claim) {
        if let (Protocol::TCP | Protocol::UDP, Some(port)) = (claim.protocol, claim.port) {
            self.shadow_ports().insert((claim.protocol, port));
        }
    }

    /// Uses a thread, since naming a socket's owner means reading every process's fds in /proc.
    pub(super) fn log_in_background(&self, settings: &Settings) {
        let (this, permits) = (self.clone(), settings.permits());
        let names = settings.nic_names().to_vec();
        let _ = std::thread::Builder::new().spawn(move || {
            if let Err(error) = this.log(&listeners::claims_of_permits(&names, &permits)) {
                tracing::warn!("listing the kernel's listeners: {error}");
            }
        });
    }

    fn log(&self, claims: &Claims) -> io::Result<()> {
        let (mut maybe_shadows, others): (Vec<_>, Vec<_>) = listeners::unreachable(claims)?
            .into_iter()
            .partition(|listener| listener.doubt == Some(Doubt::ShadowSocket));
        warn_of(&others);
        if !maybe_shadows.is_empty() {
            std::thread::sleep(REATTACH_TIME);
            maybe_shadows.retain(|listener| !self.shadow_ports().contains(&listener.port));
            warn_of(&maybe_shadows);
        }
        Ok(())
    }

    fn shadow_ports(&self) -> MutexGuard<'_, Ports> {
        (self.shadow_ports.lock()).unwrap_or_else(PoisonError::into_inner)
    }
}

fn warn_of(unreachable: &[Unreachable]) {
    for warning in listeners::describe(unreachable) {
        tracing::warn!("{warning}");
    }
}
