//! Keeps the list of `usnetctl`'s changes short, by dropping those that no longer have an effect.

use std::collections::BTreeSet;

use super::permit::{Permit, granted_on};
use super::rule::Rule;

/// The most amendments that remain after pruning.
const MAX_AMENDMENTS: usize = 512;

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
    let kept = amendments.iter().filter(|old| !supersedes(&new, old));
    let amended = prune(configured, &Vec::from_iter(kept.chain([&new]).cloned()));
    match amended.len() {
        ..=MAX_AMENDMENTS => Ok(amended),
        _ => Err(AmendError::TooMany),
    }
}

/// Whether `old` has no effect once `new` follows it.
fn supersedes(new: &Permit, old: &Permit) -> bool {
    new.rule.includes(&old.rule)
        && (new.interface.is_none() || new.interface == old.interface)
        && (new.to.is_none() || new.to == old.to)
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
    use crate::permits::permit::{Origin, Target, resolve};
    use crate::port_map::PortRange;

    /// `+RULE` opens the ports to the kernel, and `-RULE` revokes them.
    fn permit(text: &str) -> Permit {
        Permit {
            rule: text[1..].parse().unwrap(),
            interface: None,
            to: text.starts_with('+').then_some(Target::Kernel),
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
