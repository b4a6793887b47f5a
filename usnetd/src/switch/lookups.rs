//! What the switch must ask the kernel before it can decide on a frame.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use usnet_packet::Tuple;

use super::Seconds;

/// How long a confirmation lasts.
const LIFETIME: Seconds = 10;
/// With more confirmations than this, each new one replaces another.
const MAX_ROUTES: usize = 65_536;

/// A question for the supervisor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Lookup {
    /// Does a kernel socket wait for a reply on this tuple? If so, add its flow.
    Socket(Tuple),
    /// Is this the kernel's route? If so, call `ConfirmedRoutes::confirm`.
    Route(DeviceRoute),
}

/// A stack's assertion that the route for its packet leaves by a device that the switch does not hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeviceRoute {
    pub(crate) tuple: Tuple,
    pub(crate) traffic_class: u8,
    pub(crate) user: u32,
    /// The ifindex.
    pub(crate) device: u32,
}

impl DeviceRoute {
    /// A confirmation covers all ports, so that a busy peer costs one lookup.
    fn key(&self) -> Key {
        (self.tuple.remote, self.tuple.local, self.user, self.device)
    }
}

type Key = (IpAddr, IpAddr, u32, u32);

/// The routes by other devices that the kernel has confirmed. Without that check, a user could send on
/// any device, and so pass the output rules that name the real one.
#[derive(Debug, Default)]
pub struct ConfirmedRoutes(BTreeMap<Key, Seconds>);

impl ConfirmedRoutes {
    /// Lets the route be used for some seconds.
    pub fn confirm(&mut self, route: &DeviceRoute, now: Seconds) {
        if self.0.len() >= MAX_ROUTES {
            let next = self.0.extract_if(route.key().., |_, _| true).next();
            next.or_else(|| self.0.pop_first());
        }
        self.0.insert(route.key(), now.saturating_add(LIFETIME));
    }

    pub(super) fn contains(&self, route: &DeviceRoute, now: Seconds) -> bool {
        (self.0.get(&route.key())).is_some_and(|&expires| now < expires)
    }
}
