//! Remembers who has the ports that were used lately, so that most frames need no look-up.

use std::net::{IpAddr, Ipv4Addr};

use usnet_control::{Claim, Protocol};
use usnet_packet::Tuple;

use super::{Claims, Link, Scope};

/// Two ports that meet in one place only cost each other a look-up.
const PLACES: usize = 256;
/// A port with more claims than this is not worth going through.
const MAX_CLAIMS: usize = 16;

#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    /// The local address as a number; and the IP version, the protocol and the port in another.
    key: (u128, u32),
    edition: u64,
    holder: Option<Link>,
}

#[derive(Debug)]
pub(super) struct Recent {
    entries: Box<[Entry; PLACES]>,
    /// Counts the changes to the claims. Only entries of this edition hold.
    edition: u64,
}

impl Default for Recent {
    fn default() -> Self {
        Self {
            entries: Box::new([Entry::default(); PLACES]),
            edition: 1,
        }
    }
}

impl Recent {
    pub(super) fn forget(&mut self) {
        self.edition += 1;
    }
}

impl Claims {
    /// The link that has the tuple's port to itself, whatever the peer. The host has the address.
    #[inline(always)]
    pub(in crate::switch) fn sole_holder(&mut self, tuple: &Tuple) -> Option<Link> {
        let (address, version) = match tuple.local {
            IpAddr::V4(address) => (u32::from_ne_bytes(address.octets()).into(), 4),
            IpAddr::V6(address) => (u128::from_ne_bytes(address.octets()), 6),
        };
        let port = version << 24 | u32::from(tuple.protocol) << 16 | u32::from(tuple.local_port);
        let mixed = (port ^ address as u32 ^ (address >> 96) as u32).wrapping_mul(0x9e37_79b1);
        let (place, edition) = ((mixed >> 24) as usize % PLACES, self.recent.edition);
        let entry = &self.recent.entries[place];
        if (entry.key, entry.edition) == ((address, port), edition) {
            return entry.holder;
        }
        let holder = self.find_sole_holder(address, port);
        self.recent.entries[place] = Entry {
            key: (address, port),
            edition,
            holder,
        };
        holder
    }

    /// It takes an entry's key, so that the caller's tuple can stay in registers.
    #[cold]
    fn find_sole_holder(&self, address: u128, port: u32) -> Option<Link> {
        let local = match port >> 24 {
            4 => IpAddr::from((address as u32).to_ne_bytes()),
            _ => IpAddr::from(address.to_ne_bytes()),
        };
        // The peer is of no account.
        let tuple = Tuple {
            protocol: (port >> 16) as u8,
            local,
            local_port: port as u16,
            remote: local,
            remote_port: 0,
        };
        let first = Claim::port(
            Protocol(tuple.protocol),
            Ipv4Addr::UNSPECIFIED.into(),
            tuple.local_port,
        );
        let on_port = self.table.range(first..).map(|(claim, _)| claim);
        let on_port = on_port
            .take_while(|claim| (claim.protocol, claim.port) == (first.protocol, first.port));
        let is_for_all = (0..)
            .zip(on_port)
            .all(|(count, claim)| count < MAX_CLAIMS && claim.remote.is_none())
            && !self.grants.narrows(first);
        let found = self
            .covering(&tuple, true)
            .next()
            .filter(|found| is_for_all && found.scope == Scope::Port)?;
        found.holders[0]
            .share
            .is_none()
            .then_some(found.holders[0].link)
    }
}
