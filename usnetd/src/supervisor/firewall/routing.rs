//! Whether the host's routes and IPsec policies allow a flow.

use std::io;
use std::time::{Duration, Instant};

use usnet_packet::Tuple;
use usnet_sys::Context;

use super::ipsec::IpsecPolicies;
use super::reject_routes::RejectRoutes;

/// The least time between two warnings about flows that IPsec covers.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct RoutingPolicy {
    reject_routes: RejectRoutes,
    ipsec: IpsecPolicies,
    is_known: bool,
    has_rules: bool,
    changes: u32,
    last_warning: Option<Instant>,
}

impl RoutingPolicy {
    /// Nothing is read before the first [`Self::update`].
    pub(super) fn subscribe() -> io::Result<Self> {
        Ok(Self {
            reject_routes: RejectRoutes::subscribe().context("following the routes")?,
            ipsec: IpsecPolicies::subscribe().context("following the IPsec policies")?,
            is_known: true,
            has_rules: true,
            changes: 0,
            last_warning: None,
        })
    }

    pub(super) fn update(&mut self) {
        let routes_changed = self.reject_routes.update();
        let changed = routes_changed.and_then(|routes| Ok(self.ipsec.update()? || routes));
        match &changed {
            Ok(true) => self.changes = self.changes.wrapping_add(1),
            Err(error) if self.is_known => tracing::error!(
                "reading the routes and IPsec policies: {error}; services get no new peers until that works"
            ),
            _ => {}
        }
        self.is_known = changed.is_ok();
        self.has_rules = !self.is_known || self.reject_routes.exist() || self.ipsec.exist();
    }

    /// Whether the last update succeeded. If not, no flow is allowed.
    pub(super) fn is_known(&self) -> bool {
        self.is_known
    }

    /// Whether any flow could be forbidden.
    pub(super) fn has_rules(&self) -> bool {
        self.has_rules
    }

    /// Counts the updates after which an open connection may have become forbidden.
    pub(super) fn changes(&self) -> u32 {
        self.changes
    }

    /// `scope` is an ifindex or 0, and `user` is the service's uid.
    pub(super) fn allows(&mut self, tuple: &Tuple, scope: u32, user: u32) -> bool {
        if !self.has_rules {
            return true;
        }
        // The switch cannot encrypt, and must not carry such a flow in the clear.
        if self.ipsec.cover(tuple) {
            if (self.last_warning).is_none_or(|at| at.elapsed() > WARNING_INTERVAL) {
                self.last_warning = Some(Instant::now());
                let Tuple { local, remote, .. } = tuple;
                tracing::warn!(
                    "an IPsec policy covers the traffic between {local} and {remote}, so services on usnet \
                     are kept from it; run those that need it with USNET_SOCKETS=host"
                );
            }
            return false;
        }
        self.is_known && self.reject_routes.allow(tuple, scope, user)
    }
}
