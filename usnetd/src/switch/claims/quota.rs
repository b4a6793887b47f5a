//! Limits on the number of claims, sharers and multicast groups on one interface.

use std::collections::BTreeMap;
use std::net::IpAddr;

use usnet_control::{Claim, Code};

use super::rules::ClaimError;

const MAX_CLAIMS: usize = 524_288;
const MAX_CLAIMS_PER_USER: usize = 65_536;
const MAX_SHARERS: usize = 64;
/// A group counts once for each user that has joined it.
const MAX_GROUPS: usize = 256;
const MAX_GROUPS_PER_USER: usize = 64;

/// Adds `step` to a count, and removes the entry at zero.
pub(super) fn adjust_count<K: Ord + Copy>(counts: &mut BTreeMap<K, usize>, key: K, step: isize) {
    let count = counts.entry(key).or_default();
    *count = count.saturating_add_signed(step);
    if *count == 0 {
        counts.remove(&key);
    }
}

/// The number of claims of each user, in all and on each group.
#[derive(Debug, Default)]
pub(super) struct Quota {
    by_user: BTreeMap<u32, usize>,
    by_group: BTreeMap<(IpAddr, u32), usize>,
}

impl Quota {
    pub(super) fn adjust(&mut self, claim: &Claim, user: u32, step: isize) {
        adjust_count(&mut self.by_user, user, step);
        if claim.joins_group() {
            adjust_count(&mut self.by_group, (claim.address, user), step);
        }
    }

    pub(super) fn groups(&self) -> impl Iterator<Item = IpAddr> {
        self.by_group.keys().map(|&(group, _)| group)
    }

    /// Checks that there is room for one more claim beside `total`. Root has no per-user limits.
    pub(super) fn check(
        &self,
        claim: &Claim,
        user: u32,
        total: usize,
        sharers: usize,
    ) -> Result<(), ClaimError> {
        let own_claims = self.by_user.get(&user).copied().unwrap_or(0);
        let own_groups = || self.by_group.keys().filter(|key| key.1 == user).count();
        let is_new_group =
            claim.joins_group() && !self.by_group.contains_key(&(claim.address, user));
        let why = if total >= MAX_CLAIMS || (user != 0 && own_claims >= MAX_CLAIMS_PER_USER) {
            format!("at most {MAX_CLAIMS_PER_USER} claims for a user and {MAX_CLAIMS} in all")
        } else if sharers >= MAX_SHARERS {
            format!("at most {MAX_SHARERS} endpoints share a claim")
        } else if is_new_group
            && (self.by_group.len() >= MAX_GROUPS
                || (user != 0 && own_groups() >= MAX_GROUPS_PER_USER))
        {
            format!("at most {MAX_GROUPS_PER_USER} groups for a user and {MAX_GROUPS} in all")
        } else {
            return Ok(());
        };
        Err(ClaimError::refused(Code::Limit, claim, &why))
    }
}
