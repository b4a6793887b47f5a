//! A direct-mapped cache of each port's only holder, so that the fast path need not search the claims.

use std::cell::Cell;
use std::net::IpAddr;

use usnet_packet::Tuple;

use crate::switch::Link;

const SIZE: usize = 256;

/// The local address, and the IP version, protocol and port packed into one word.
type LocalEnd = (u128, u32);

#[derive(Clone, Copy, Debug, Default)]
struct CacheEntry {
    key: LocalEnd,
    generation: u64,
    holder: Option<Link>,
}

#[derive(Debug)]
pub(super) struct SoleHolderCache {
    entries: Box<[Cell<CacheEntry>; SIZE]>,
    /// Only entries of this generation are valid.
    generation: u64,
}

impl Default for SoleHolderCache {
    fn default() -> Self {
        Self {
            entries: Box::new(std::array::from_fn(|_| Cell::default())),
            generation: 1,
        }
    }
}

impl SoleHolderCache {
    pub(super) fn invalidate(&mut self) {
        self.generation += 1;
    }

    /// The cached holder of the tuple's local end. On a miss it calls `find`, with an arbitrary peer.
    #[inline(always)]
    pub(super) fn get_or_find(
        &self,
        tuple: &Tuple,
        find: impl FnOnce(&Tuple) -> Option<Link>,
    ) -> Option<Link> {
        let (address, version) = match tuple.local {
            IpAddr::V4(address) => (u32::from_ne_bytes(address.octets()).into(), 4),
            IpAddr::V6(address) => (u128::from_ne_bytes(address.octets()), 6),
        };
        let port = version << 24 | u32::from(tuple.protocol) << 16 | u32::from(tuple.local_port);
        let hash = (port ^ address as u32 ^ (address >> 96) as u32).wrapping_mul(0x9e37_79b1);
        let cell = &self.entries[(hash >> 24) as usize % SIZE];
        let entry = cell.get();
        if (entry.key, entry.generation) == ((address, port), self.generation) {
            return entry.holder;
        }
        self.fill(cell, address, port, find)
    }

    /// Handles a miss. It rebuilds the tuple from the key, so the caller's can stay in registers.
    #[cold]
    #[inline(never)]
    fn fill(
        &self,
        cell: &Cell<CacheEntry>,
        address: u128,
        port: u32,
        find: impl FnOnce(&Tuple) -> Option<Link>,
    ) -> Option<Link> {
        let local = match port >> 24 {
            4 => IpAddr::from((address as u32).to_ne_bytes()),
            _ => IpAddr::from(address.to_ne_bytes()),
        };
        let holder = find(&Tuple {
            protocol: (port >> 16) as u8,
            local,
            local_port: port as u16,
            remote: local,
            remote_port: 0,
        });
        cell.set(CacheEntry {
            key: (address, port),
            generation: self.generation,
            holder,
        });
        holder
    }
}
