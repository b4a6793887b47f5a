//! A keyed hash of tuples, in a few multiplications, whose collisions a peer cannot predict.
//!
//! It is pair-multiply-shift (Thorup, "High Speed Hashing for Integers and Strings"): for any two
//! tuples that are chosen without knowledge of the key, the hashes are independent.

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;

use usnet_packet::Tuple;

#[derive(Debug)]
pub(super) struct HashKey([u64; 11]);

impl HashKey {
    pub(super) fn random() -> Self {
        let source = RandomState::new();
        Self(std::array::from_fn(|index| source.hash_one(index)))
    }

    #[inline(always)]
    pub(super) fn hash(&self, tuple: &Tuple) -> u32 {
        let pair = |index: usize, words: u64| {
            let [one, other] = [self.0[2 * index], self.0[2 * index + 1]];
            (one.wrapping_add(words >> 32)).wrapping_mul(other.wrapping_add(words & 0xffff_ffff))
        };
        let ports = u64::from(tuple.local_port) << 16 | u64::from(tuple.remote_port);
        let rest = ports | u64::from(tuple.protocol) << 32 | u64::from(tuple.local.is_ipv6()) << 40;
        let addresses = match (tuple.local, tuple.remote) {
            (IpAddr::V4(local), IpAddr::V4(remote)) => {
                let (local, remote) = (local.to_bits(), remote.to_bits());
                pair(1, u64::from(local) << 32 | u64::from(remote))
            }
            (IpAddr::V6(local), IpAddr::V6(remote)) => {
                let (local, remote) = (local.to_bits(), remote.to_bits());
                let halves = [local >> 64, local, remote >> 64, remote];
                let products = (0..4).map(|index| pair(1 + index, halves[index] as u64));
                products.fold(0, u64::wrapping_add)
            }
            // No packet mixes IP versions.
            _ => 0,
        };
        let sum = pair(0, rest).wrapping_add(addresses);
        let hash = (sum.wrapping_add(self.0[10]) >> 32) as u32;
        // Without this mixing, some keys would put consecutive ports into few buckets. It is a
        // bijection, so the hashes stay independent.
        let mixed = (hash ^ hash >> 16).wrapping_mul(0x9e37_79b1);
        mixed ^ mixed >> 15
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tuples_that_count_up_are_spread_evenly_under_any_key() {
        for (key, ipv4) in (0..40).map(|round| (HashKey::random(), round % 2 == 0)) {
            let mut chains = vec![0_u32; 1 << 14];
            for number in 0..1_u32 << 14 {
                let address = |last: u32| match ipv4 {
                    true => IpAddr::V4((0xc633_6400 + last).into()),
                    false => IpAddr::V6((0x2001_0db8 << 96 | u128::from(last)).into()),
                };
                let tuple = Tuple {
                    protocol: 6,
                    local: address(1),
                    local_port: 80,
                    remote: address(number % 128),
                    remote_port: (number / 128) as u16,
                };
                chains[key.hash(&tuple) as usize % (1 << 14)] += 1;
            }
            assert!(chains.iter().all(|&len| len < 24));
        }
    }
}
