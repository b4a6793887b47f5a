//! The ports that the operator gives away and takes back, by the settings or with `usnetctl`.

mod rule;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::port_map::{PortMap, PortRange};
pub use rule::Rule;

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
    #[serde(rename = "fixture")]
    StaticEndpoint(String),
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
    pub(crate) fn applies_to(&self, names: &[&str]) -> bool {
        (self.interface.as_deref()).is_none_or(|only| names.contains(&only))
    }

    /// Whether nothing of `earlier` matters once this follows it.
    fn replaces(&self, earlier: &Self) -> bool {
        self.rule.includes(&earlier.rule)
            && (self.interface.is_none() || self.interface == earlier.interface)
            && (self.to.is_none() || self.to == earlier.to)
    }
}

/// Applies `permits` in order. Each range of the result has the `value` of the last that gave it;
/// a permit without one gives nothing.
pub(crate) fn resolve<'a, T: Clone + Eq>(
    permits: impl Iterator<Item = &'a Permit>,
    mut value: impl FnMut(&'a Permit) -> Option<T>,
) -> PortMap<T> {
    let mut given = PortMap::default();
    for permit in permits {
        let value = permit.to.as_ref().map(|_| value(permit));
        for range in permit.rule.ranges() {
            match &value {
                Some(Some(value)) => given.insert(range, value.clone()),
                Some(None) => {}
                None => given.remove(range),
            }
        }
    }
    given
}

/// What anyone has in the end on one interface.
pub(crate) fn granted_on(interface: &str, permits: &[Permit]) -> PortMap<()> {
    let there = permits
        .iter()
        .filter(|permit| permit.applies_to(&[interface]));
    resolve(there, |_| Some(()))
}

/// The first ports that go to one `holder` while another has them, and that other one.
pub(crate) fn find_conflict<'a, T: Clone + Eq>(
    permits: impl Iterator<Item = &'a Permit>,
    holder: impl Fn(&'a Target) -> Option<T>,
) -> Option<(PortRange, T)> {
    let mut given = PortMap::<T>::default();
    for permit in permits {
        for range in permit.rule.ranges() {
            match permit.to.as_ref().map(&holder) {
                Some(Some(new)) => {
                    if let Some((held, old)) = given.overlapping(range).find(|it| *it.1 != new) {
                        let (ours, theirs) = (range.ports(), held.ports());
                        let both =
                            *ours.start().max(theirs.start())..=*ours.end().min(theirs.end());
                        return Some((PortRange::new(range.first, &both), old.clone()));
                    }
                    given.insert(range, new);
                }
                Some(None) => {}
                None => given.remove(range),
            }
        }
    }
    None
}

/// Leaves out the revocations that take nothing away.
pub(crate) fn prune(configured: &[Permit], amendments: &[Permit]) -> Vec<Permit> {
    let all = configured.iter().chain(amendments);
    // The empty name stands for the interfaces that no permit names.
    let names = all.map(|permit| permit.interface.as_deref().unwrap_or_default());
    let mut is_needed = Vec::from_iter(amendments.iter().map(|permit| permit.to.is_some()));
    for name in BTreeSet::from_iter(names) {
        let mut given = granted_on(name, configured);
        let there = amendments.iter().zip(&mut is_needed);
        for (permit, is_needed) in there.filter(|(permit, _)| permit.applies_to(&[name])) {
            for range in permit.rule.ranges() {
                *is_needed |= given.overlapping(range).next().is_some();
                match permit.to {
                    Some(_) => given.insert(range, ()),
                    None => given.remove(range),
                }
            }
        }
    }
    let all = amendments.iter().zip(is_needed);
    Vec::from_iter(all.filter(|it| it.1).map(|it| it.0.clone()))
}

/// The amendments, with one more.
pub(crate) fn amend(
    configured: &[Permit],
    amendments: &[Permit],
    new: Permit,
) -> Result<Vec<Permit>, String> {
    let earlier = [configured, amendments].concat();
    if prune(&earlier, std::slice::from_ref(&new)).is_empty() {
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

    /// Each port that is open after `permits`, with its peers.
    fn open_ports<'a>(permits: impl Iterator<Item = &'a Permit>) -> BTreeSet<PortRange> {
        let given = resolve(permits, |_| Some(()));
        let each_port = |(range, _): (PortRange, _)| {
            (range.ports()).map(move |port| PortRange::new(range.first, &(port..=port)))
        };
        given.iter().flat_map(each_port).collect()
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
            let before = open_ports(history.iter());
            history.push(new.clone());
            let after = open_ports(history.iter());
            match amend(&configured, &amendments, new) {
                Ok(amended) => amendments = amended,
                Err(_) => assert_eq!((sign, &before), ('-', &after)),
            }
            let short = open_ports(configured.iter().chain(&amendments));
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
