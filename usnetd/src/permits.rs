//! The ports that the operator gives away and takes back, by the settings or with `usnetctl`.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use usnet_devices::control::Claim;

use crate::config::Rule;

/// The most that `usnetctl` has allowed and revoked, and that still matters.
const MAX_AMENDMENTS: usize = 512;

/// One decision of the operator's. Later ones in a list are applied on top of earlier ones.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Permit {
    /// The ports.
    pub rule: Rule,
    /// The only interface that it is for, with the VLANs on that.
    pub interface: Option<String>,
    /// Who gets them. `None` takes them back from everyone.
    pub to: Option<Target>,
    /// Who said so.
    pub origin: Origin,
}

/// Who gets ports. An endpoint's number would not outlast a restart.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// The kernel.
    Kernel,
    /// The first endpoint that this process has on the interface.
    Process {
        /// Its id.
        id: i32,
        /// Its user.
        user: u32,
    },
    /// The static endpoint with this name.
    Fixture(String),
}

/// Where a permit comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    /// The settings.
    Configuration,
    /// `usnetctl allow` or `revoke`.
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
    /// `names` are an interface's, and that of the NIC that it is on.
    pub(crate) fn is_for(&self, names: &[&str]) -> bool {
        (self.interface.as_deref()).is_none_or(|only| names.contains(&only))
    }

    /// Whether nothing of `earlier` matters once this follows it.
    fn replaces(&self, earlier: &Self) -> bool {
        self.rule.includes(&earlier.rule)
            && (self.interface.is_none() || self.interface == earlier.interface)
            && (self.to.is_none() || self.to == earlier.to)
    }
}

/// What `target` has in the end.
pub(crate) fn claims_of<'a>(
    target: &Target,
    permits: impl Iterator<Item = &'a Permit>,
) -> BTreeMap<Claim, Origin> {
    let mut claims = BTreeMap::new();
    for permit in permits {
        match &permit.to {
            Some(to) if to == target => {
                claims.extend(permit.rule.claims().map(|claim| (claim, permit.origin)));
            }
            Some(_) => {}
            None => permit.rule.claims().for_each(|claim| {
                claims.remove(&claim);
            }),
        }
    }
    claims
}

/// What anyone has in the end on one interface.
pub(crate) fn claims_on(interface: &str, permits: &[Permit]) -> Vec<Claim> {
    let mut claims = BTreeSet::new();
    for permit in permits.iter().filter(|permit| permit.is_for(&[interface])) {
        for claim in permit.rule.claims() {
            match permit.to {
                Some(_) => claims.insert(claim),
                None => claims.remove(&claim),
            };
        }
    }
    claims.into_iter().collect()
}

/// A claim that goes to two targets on one of the interfaces, in a list that takes nothing back.
pub(crate) fn given_twice(permits: &[Permit], interfaces: &[String]) -> Option<Claim> {
    interfaces.iter().find_map(|name| {
        let mut holders = BTreeMap::new();
        let mut there = permits.iter().filter(|permit| permit.is_for(&[name]));
        there.find_map(|permit| {
            let mut claims = permit.rule.claims();
            claims.find(|&claim| *holders.entry(claim).or_insert(&permit.to) != &permit.to)
        })
    })
}

/// Whether `revocation` takes anything away from what `earlier` gives.
fn bites<'a>(revocation: &Permit, earlier: impl DoubleEndedIterator<Item = &'a Permit>) -> bool {
    let mut open = BTreeSet::from_iter(revocation.rule.claims());
    let only = revocation.interface.as_deref();
    let mut there = (earlier.rev()).filter(|permit| only.is_none_or(|only| permit.is_for(&[only])));
    there.any(|permit| match permit.to {
        Some(_) => permit.rule.claims().any(|claim| open.contains(&claim)),
        None => {
            if permit.interface.is_none() || only.is_some() {
                permit.rule.claims().for_each(|claim| {
                    open.remove(&claim);
                });
            }
            false
        }
    })
}

/// Leaves out the revocations that no longer take anything away.
pub(crate) fn prune(configured: &[Permit], amendments: &[Permit]) -> Vec<Permit> {
    let mut kept = Vec::new();
    for permit in amendments {
        if permit.to.is_some() || bites(permit, configured.iter().chain(&kept)) {
            kept.push(permit.clone());
        }
    }
    kept
}

/// The amendments, with one more.
pub(crate) fn amend(
    configured: &[Permit],
    amendments: &[Permit],
    new: Permit,
) -> Result<Vec<Permit>, String> {
    if new.to.is_none() && !bites(&new, configured.iter().chain(amendments)) {
        return Err(format!(
            "{} is not allowed at present; `usnetctl ports` shows what is, and from where",
            new.rule
        ));
    }
    let earlier = amendments.iter().filter(|earlier| !new.replaces(earlier));
    let amended = prune(configured, &Vec::from_iter(earlier.chain([&new]).cloned()));
    match amended.len() {
        ..=MAX_AMENDMENTS => Ok(amended),
        _ => Err(format!(
            "at most {MAX_AMENDMENTS} rules can be allowed or revoked with usnetctl"
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `+RULE` allows it to the kernel, and `-RULE` revokes it.
    fn permit(text: &str) -> Permit {
        Permit {
            rule: Rule::with_source(&text[1..]).unwrap(),
            interface: None,
            to: text.starts_with('+').then_some(Target::Kernel),
            origin: Origin::Usnetctl,
        }
    }

    #[test]
    fn the_short_list_gives_what_the_whole_history_would() {
        let mut dice = fastrand::Rng::with_seed(7);
        let configured = [permit("+tcp:2-4"), permit("+tcp:3@198.51.100.0/24")];
        let (mut history, mut amendments) = (configured.to_vec(), Vec::new());
        for _ in 0..2000 {
            let (first, sign) = (dice.u16(1..7), dice.choice(['+', '-']).unwrap());
            let (last, from) = (
                dice.u16(first..7),
                ["", "@198.51.100.0/24"][dice.usize(..2)],
            );
            let new = permit(&format!("{sign}tcp:{first}-{last}{from}"));
            let before = claims_of(&Target::Kernel, history.iter());
            history.push(new.clone());
            let after = claims_of(&Target::Kernel, history.iter());
            match amend(&configured, &amendments, new) {
                Ok(amended) => amendments = amended,
                Err(_) => assert_eq!((sign, &before), ('-', &after)),
            }
            let short = claims_of(&Target::Kernel, configured.iter().chain(&amendments));
            assert_eq!(short, after);
            assert!(amendments.len() < 30);
        }
    }

    #[test]
    fn revoking_what_usnetctl_allowed_leaves_nothing_behind() {
        let allowed = amend(&[], &[], permit("+udp:53")).unwrap();
        let narrower = amend(&[], &allowed, permit("-udp:53@198.51.100.9"));
        assert!(narrower.unwrap_err().contains("is not allowed"));
        assert_eq!(amend(&[], &allowed, permit("-udp:53")), Ok(Vec::new()));
    }
}
