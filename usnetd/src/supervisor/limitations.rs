//! Logs each part of the host's configuration that usnet cannot carry, once, when it appears.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use usnet_devices::host::{Change, limitations};

/// The least time between two warnings about new routes, of which a routing daemon may add many.
const ROUTE_WARNING_INTERVAL: Duration = Duration::from_secs(60);

pub(super) struct LimitationLog {
    logged: BTreeSet<String>,
    last_route_warning: Option<Instant>,
}

impl LimitationLog {
    /// Checks the existing routes on a thread, since there may be a million.
    pub(super) fn start() -> Self {
        let _ = std::thread::Builder::new().spawn(|| {
            if let Ok(Some(text)) = limitations::of_routes() {
                tracing::warn!("{text}");
            }
        });
        Self {
            logged: BTreeSet::new(),
            last_route_warning: None,
        }
    }

    pub(super) fn check_routes(&mut self, changes: &[Change]) {
        for change in changes {
            if let &Change::EncapsulatingRoute(range) = change
                && (self.last_route_warning).is_none_or(|at| at.elapsed() > ROUTE_WARNING_INTERVAL)
            {
                self.last_route_warning = Some(Instant::now());
                tracing::warn!("{}", limitations::of_encapsulating_route(range));
            }
        }
    }

    /// Checks the policy rules and these interfaces. One that is gone is reported elsewhere.
    pub(super) fn check_configuration(&mut self, interfaces: &[String]) {
        let mut found = BTreeSet::from_iter(limitations::of_rules().unwrap_or_default());
        for name in interfaces {
            let texts = limitations::of_interface(name).unwrap_or_default();
            found.extend(texts.into_iter().map(|text| format!("{name}: {text}")));
        }
        (found.difference(&self.logged)).for_each(|text| tracing::warn!("{text}"));
        self.logged = found;
    }
}
