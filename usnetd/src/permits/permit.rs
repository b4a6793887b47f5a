//! One permit, and the evaluation of a list of them.
//!
//! The state file stores permits as JSON, so the serialised names must stay.

use serde::{Deserialize, Serialize};

use super::rule::Rule;
use crate::port_map::{PortMap, PortRange};

/// Grants or revokes ports. In a list, a later permit overrides an earlier one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Permit {
    /// The ports.
    pub rule: Rule,
    /// Limits the permit to this interface and the VLANs on it.
    pub interface: Option<String>,
    /// Who gets the ports. `None` revokes them.
    pub to: Option<Target>,
    /// Where the permit was given.
    pub origin: Origin,
}

/// Who gets ports. Endpoints are not identified by number, because numbers change at a restart.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// The kernel's network stack.
    Kernel,
    /// The first endpoint that this process has on the interface.
    Process {
        /// The pid.
        id: i32,
        /// The uid.
        user: u32,
    },
    /// The static endpoint with this name.
    #[serde(rename = "fixture")]
    StaticEndpoint(String),
}

/// Where a permit was given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    /// A flag, a variable or the file.
    Configuration,
    /// `usnetctl allow` or `usnetctl revoke`.
    Usnetctl,
}

impl Origin {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Configuration => "configuration",
            Self::Usnetctl => "usnetctl",
        }
    }
}

impl Permit {
    /// `names` holds an interface's name and, for a VLAN, also its parent's.
    pub(crate) fn applies_to(&self, names: &[&str]) -> bool {
        (self.interface.as_deref()).is_none_or(|name| names.contains(&name))
    }
}

/// Applies `permits` in order, and maps each granted range to the `value` of the last permit that
/// granted it. A grant for which `value` returns `None` is skipped.
pub(crate) fn resolve<'a, T: Clone + Eq>(
    permits: impl Iterator<Item = &'a Permit>,
    mut value: impl FnMut(&'a Permit) -> Option<T>,
) -> PortMap<T> {
    let mut granted = PortMap::default();
    for permit in permits {
        let ranges = permit.rule.ranges();
        if permit.to.is_none() {
            ranges.for_each(|range| granted.remove(range));
        } else if let Some(value) = value(permit) {
            ranges.for_each(|range| granted.insert(range, value.clone()));
        }
    }
    granted
}

/// The ports that are granted to anybody on one interface.
pub(crate) fn granted_on(interface: &str, permits: &[Permit]) -> PortMap<()> {
    let applies = |permit: &&Permit| permit.applies_to(&[interface]);
    resolve(permits.iter().filter(applies), |_| Some(()))
}

/// Finds the first ports that are granted to one owner while another still has them. Returns those
/// ports and the earlier owner. A grant for which `owner` returns `None` is skipped.
pub(crate) fn find_conflict<'a, T: Clone + Eq>(
    permits: impl Iterator<Item = &'a Permit>,
    owner: impl Fn(&'a Target) -> Option<T>,
) -> Option<(PortRange, T)> {
    let mut granted = PortMap::<T>::default();
    for permit in permits {
        let Some(target) = &permit.to else {
            permit.rule.ranges().for_each(|range| granted.remove(range));
            continue;
        };
        let Some(new) = owner(target) else { continue };
        for range in permit.rule.ranges() {
            if let Some((held, old)) = granted.overlapping(range).find(|&(_, old)| *old != new) {
                let (a, b) = (range.ports(), held.ports());
                let overlap = *a.start().max(b.start())..=*a.end().min(b.end());
                return Some((PortRange::new(range.first, &overlap), old.clone()));
            }
            granted.insert(range, new.clone());
        }
    }
    None
}
