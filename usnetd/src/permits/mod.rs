//! Permits: the operator's decisions on who gets which ports, from the configuration or `usnetctl`.
//!
//! - A *rule* only names traffic, such as `tcp:22@198.51.100.0/24`.
//! - A *permit* is a rule plus a decision on who gets that traffic.
//! - A *grant* is a permit that has a grantee. A permit without one is a *revocation*.
//! - An *amendment* is a permit made by `usnetctl allow` or `usnetctl revoke`.
//!
//! The permits in force are one ordered list: the configured ones, followed by the amendments.
//! The state file stores permits as JSON, so the serialised names must stay.

mod rule;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::port_map::{PortMap, PortRange};
pub use rule::Rule;

/// The most amendments that remain after pruning.
const MAX_AMENDMENTS: usize = 512;

/// Grants or revokes ports. In a list, a later permit overrides an earlier one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Permit {
    /// The ports.
    pub rule: Rule,
    /// Limits the permit to this interface and the VLANs on it.
    pub interface: Option<String>,
    /// Who gets the ports. `None` revokes them.
    pub to: Option<Grantee>,
    /// Where the permit was given.
    pub origin: Origin,
}

/// Who gets ports. Endpoints are not identified by number, because numbers change at a restart.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Grantee {
    /// The kernel's network stack.
    Kernel,
    /// The kernel's network stack, through the relay.
    Relay,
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

impl Grantee {
    /// Whether the traffic ends at the kernel, directly or not.
    pub(crate) fn is_kernel(&self) -> bool {
        matches!(self, Self::Kernel | Self::Relay)
    }
}

/// Where a permit was given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, derive_more::Display)]
#[serde(rename_all = "snake_case")]
#[display(rename_all = "snake_case")]
pub enum Origin {
    /// A flag, a variable or the file.
    Configuration,
    /// `usnetctl allow` or `usnetctl revoke`.
    Usnetctl,
}

impl Permit {
    pub(crate) fn configured(rule: Rule, interface: Option<String>, to: Grantee) -> Self {
        Self {
            rule,
            interface,
            to: Some(to),
            origin: Origin::Configuration,
        }
    }

    /// Only the relay can get all of TCP, and it can get nothing but TCP.
    pub(crate) fn validate(&self) -> Result<(), String> {
        match self.to {
            Some(Grantee::Relay) => self.rule.require_tcp(),
            Some(_) => self.rule.require_ports(),
            None => Ok(()),
        }
    }

    /// `names` holds an interface's name and, for a VLAN, also its parent's.
    pub(crate) fn applies_to(&self, names: &[&str]) -> bool {
        (self.interface.as_deref()).is_none_or(|name| names.contains(&name))
    }
}

/// Merges the configured permits for the kernel and for the relay. Where they overlap for the same peers,
/// the narrower range of ports wins, and of two equal ones the relay's.
pub(crate) fn by_specificity(kernel: &[Permit], relay: &[Permit]) -> Vec<Permit> {
    let mut all = [kernel, relay].concat();
    if !relay.is_empty() {
        all.sort_by_key(|permit| std::cmp::Reverse(permit.rule.port_count()));
    }
    all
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
/// ports and the earlier owner. A grant for which `owner` returns `None` is skipped. The relay counts as
/// the kernel, since one of them may override the other.
pub(crate) fn find_conflict<'a, T: Clone + Eq>(
    permits: impl Iterator<Item = &'a Permit>,
    owner: impl Fn(&'a Grantee) -> Option<T>,
) -> Option<(PortRange, T)> {
    let mut granted = PortMap::<T>::default();
    for permit in permits {
        let Some(target) = &permit.to else {
            permit.rule.ranges().for_each(|range| granted.remove(range));
            continue;
        };
        let target = if target.is_kernel() {
            &Grantee::Kernel
        } else {
            target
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

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum AmendError {
    #[error("{0} is not allowed at present; `usnetctl ports` shows what is, and from where")]
    NothingToRevoke(Rule),
    #[error("at most {MAX_AMENDMENTS} rules can be allowed or revoked with usnetctl")]
    TooMany,
}

/// Returns `amendments` with `new` appended, and without those that `new` makes redundant.
pub(crate) fn amend(
    configured: &[Permit],
    amendments: &[Permit],
    new: Permit,
) -> Result<Vec<Permit>, AmendError> {
    let in_force = [configured, amendments].concat();
    if prune(&in_force, std::slice::from_ref(&new)).is_empty() {
        return Err(AmendError::NothingToRevoke(new.rule));
    }
    let is_superseded = |old: &Permit| {
        new.rule.includes(&old.rule)
            && (new.interface.is_none() || new.interface == old.interface)
            && (new.to.is_none() || new.to == old.to)
    };
    let kept = amendments.iter().filter(|old| !is_superseded(old));
    let amended = prune(configured, &Vec::from_iter(kept.chain([&new]).cloned()));
    match amended.len() {
        ..=MAX_AMENDMENTS => Ok(amended),
        _ => Err(AmendError::TooMany),
    }
}

/// Returns `amendments` without the revocations that revoke nothing.
pub(crate) fn prune(configured: &[Permit], amendments: &[Permit]) -> Vec<Permit> {
    let all = configured.iter().chain(amendments);
    // The empty name stands for every interface that no permit names.
    let names = all.map(|permit| permit.interface.as_deref().unwrap_or_default());
    let mut is_needed = Vec::from_iter(amendments.iter().map(|permit| permit.to.is_some()));
    for name in BTreeSet::from_iter(names) {
        let mut granted = granted_on(name, configured);
        let entries = amendments.iter().zip(&mut is_needed);
        for (permit, is_needed) in entries.filter(|(permit, _)| permit.applies_to(&[name])) {
            for range in permit.rule.ranges() {
                *is_needed |= granted.overlapping(range).next().is_some();
                match permit.to {
                    Some(_) => granted.insert(range, ()),
                    None => granted.remove(range),
                }
            }
        }
    }
    let needed = (amendments.iter().zip(is_needed)).filter(|&(_, is_needed)| is_needed);
    needed.map(|(permit, _)| permit.clone()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `+RULE` opens the ports to the kernel, and `-RULE` revokes them.
    fn permit(text: &str) -> Permit {
        Permit {
            rule: text[1..].parse().unwrap(),
            interface: None,
            to: text.starts_with('+').then_some(Grantee::Kernel),
            origin: Origin::Usnetctl,
        }
    }

    /// Each port that is open after `permits`, with its peers.
    fn open_ports<'a>(permits: impl Iterator<Item = &'a Permit>) -> BTreeSet<PortRange> {
        let granted = resolve(permits, |_| Some(()));
        let each_port = |(range, _): (PortRange, _)| {
            (range.ports()).map(move |port| PortRange::new(range.first, &(port..=port)))
        };
        granted.iter().flat_map(each_port).collect()
    }

    #[test]
    fn the_pruned_list_opens_the_same_ports_as_the_whole_history() {
        let mut random = fastrand::Rng::with_seed(7);
        let configured = [permit("+tcp:2-4"), permit("+tcp:3@198.51.100.0/24")];
        let (mut history, mut amendments) = (configured.to_vec(), Vec::new());
        for _ in 0..2000 {
            let (first, sign) = (random.u16(1..7), random.choice(['+', '-']).unwrap());
            let (last, from) = (
                random.u16(first..7),
                ["", "@198.51.100.0/24"][random.usize(..2)],
            );
            let new = permit(&format!("{sign}tcp:{first}-{last}{from}"));
            let before = open_ports(history.iter());
            history.push(new.clone());
            let after = open_ports(history.iter());
            match amend(&configured, &amendments, new) {
                Ok(amended) => amendments = amended,
                Err(_) => assert_eq!((sign, &before), ('-', &after)),
            }
            let pruned = open_ports(configured.iter().chain(&amendments));
            assert_eq!(pruned, after);
            assert!(amendments.len() < 30);
        }
    }

    #[test]
    fn revoking_what_usnetctl_allowed_leaves_nothing_behind() {
        let allowed = amend(&[], &[], permit("+udp:53")).unwrap();
        let narrower = amend(&[], &allowed, permit("-udp:53@198.51.100.9"));
        assert!(matches!(narrower, Err(AmendError::NothingToRevoke(_))));
        assert_eq!(amend(&[], &allowed, permit("-udp:53")), Ok(Vec::new()));
    }
}
