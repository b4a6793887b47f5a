//! The shield's open ports as two longest-prefix-match tries, and the BPF code that searches them.
//!
//! The first trie maps a prefix of peers to the number of a set of ports. The second holds each
//! set, with port ranges split into prefixes. Peers with equal sets share one.
//!
//! As in the switch, the most specific rule decides: one for ports goes before one for a protocol, and
//! that before one for all protocols. Each of those three scopes has its own search.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use usnet_packet::Cidr;
use usnet_sys::bpf::{Map, MapKind};

use super::assembler::Condition::{Equal, NotEqual};
use super::assembler::Register::{Context, R0, R1, Stack};
use super::assembler::{Label, Operation, Program, Width};
use super::flow_key::{IDENTIFICATION, IpVersion, flow};
use super::skb;

/// The stack offset of the peer trie's key: prefix length, rule set number, scope and IP version, address.
const PEER_KEY: i16 = IDENTIFICATION - 24;
const PEER_KEY_HEAD: u32 = 16;
/// The stack offset of the port trie's key: prefix length, port set number, protocol, zero, port.
const PORT_KEY: i16 = PEER_KEY - 16;
/// The lowest stack offset that this file uses.
pub(super) const END_OF_LOCALS: i16 = PORT_KEY;

/// Ports that are open to a range of peers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OpenPorts {
    /// The peers. A prefix of length 0 matches all peers of its IP version.
    pub peers: Cidr,
    /// `None` for every protocol.
    pub protocol: Option<u8>,
    /// `None` for all ports.
    pub ports: Option<RangeInclusive<u16>>,
    /// Whether they are open only through a relay. The kernel then exchanges nothing with those peers.
    pub is_relayed: bool,
}

/// What is open on a NIC, or on one of its VLANs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RuleSet {
    /// The VLAN id. The first set has none: it applies to untagged frames and to all other VLANs.
    pub vlan: Option<u16>,
    /// The open ports.
    pub openings: Vec<OpenPorts>,
}

/// The protocol, a zero byte and the port, and the prefix length in bits.
type PortPrefix = ([u8; 4], u32);

impl OpenPorts {
    /// Lower for a more specific rule. It fills the upper half of a key's byte with the IP version.
    fn scope(&self) -> u8 {
        (u8::from(self.ports.is_none()) + u8::from(self.protocol.is_none())) << 4
    }

    fn port_prefixes(&self) -> Vec<PortPrefix> {
        let Some(protocol) = self.protocol else {
            return vec![([0; 4], 0)];
        };
        let ports = self.ports.clone().unwrap_or(0..=u16::MAX);
        let (mut first, end) = (u32::from(*ports.start()), u32::from(*ports.end()) + 1);
        let mut prefixes = Vec::new();
        while first < end {
            let free_bits = first.trailing_zeros().min((end - first).ilog2());
            let bytes = (u32::from(protocol) << 24 | first).to_be_bytes();
            prefixes.push((bytes, 32 - free_bits));
            first += 1 << free_bits;
        }
        prefixes
    }
}

pub(super) struct RuleTries {
    peers: Map,
    ports: Map,
    /// Each VLAN's id, and the number of its rule set.
    vlans: Vec<(u16, u8)>,
    /// For each scope, the distinct prefix lengths of its peers. They bound the look-ups for one packet.
    lengths: BTreeMap<u8, BTreeSet<u8>>,
}

impl RuleTries {
    pub(super) fn new(sets: &[RuleSet]) -> io::Result<Self> {
        let mut by_peers = BTreeMap::<(u8, u8, Cidr), Vec<(PortPrefix, bool)>>::new();
        let mut lengths = BTreeMap::from([(0, BTreeSet::from([0]))]);
        let mut vlans = Vec::new();
        for (number, set) in (0..).zip(sets) {
            vlans.extend(set.vlan.map(|vlan| (vlan, number)));
            for opening in &set.openings {
                let (scope, peers) = (opening.scope(), opening.peers);
                let prefixes = opening.port_prefixes().into_iter();
                let port_set = by_peers.entry((number, scope, peers)).or_default();
                port_set.extend(prefixes.map(|it| (it, opening.is_relayed)));
                lengths.entry(scope).or_default().insert(peers.prefix_len());
            }
        }
        let trie = |key_len| Map::new(MapKind::PrefixTrie, key_len, 8, u32::MAX);
        let (peers, ports) = (trie(24)?, trie(12)?);
        let mut numbers = BTreeMap::new();
        for (&(rule_set, scope, prefix), port_set) in &by_peers {
            let next = numbers.len() as u32;
            let number = *numbers.entry(port_set).or_insert(next);
            for ((bytes, bits), is_relayed) in port_set.iter().filter(|_| number == next) {
                let key = [(32 + bits).to_ne_bytes(), number.to_ne_bytes(), *bytes];
                ports.insert(key.as_flattened(), &[(*is_relayed).into(); 8])?;
            }
            let bits = PEER_KEY_HEAD + u32::from(prefix.prefix_len());
            let mut key = bits.to_ne_bytes().to_vec();
            match prefix.network() {
                IpAddr::V4(address) => {
                    key.extend([rule_set, scope | 4].iter().chain(&address.octets()))
                }
                IpAddr::V6(address) => {
                    key.extend([rule_set, scope | 6].iter().chain(&address.octets()))
                }
            }
            key.resize(24, 0);
            peers.insert(&key, [number, bits].map(u32::to_ne_bytes).as_flattened())?;
        }
        Ok(Self {
            peers,
            ports,
            vlans,
            lengths,
        })
    }

    /// Writes code that puts the number of the rule set for the frame's VLAN into the key.
    pub(super) fn choose_set(&self, program: &mut Program) {
        program.set(R1, 0);
        program.jump_if_field(skb::VLAN_PRESENT, Equal, 0, "set is known");
        program.load(R0, Width::U32, Context, skb::VLAN_TCI);
        program.apply(R0, Operation::And, 0xfff);
        for &(vlan, number) in &self.vlans {
            program.set(R1, number);
            program.jump_if(R0, Equal, vlan, "set is known");
        }
        program.set(R1, 0);
        program.label("set is known");
        program.store(Width::U8, Stack, PEER_KEY + 4, R1);
    }

    /// Writes code that continues if a rule opens the flow on the stack to the kernel. It jumps to `drop`
    /// if the rule is for the relay, and to `no_rule` if there is none.
    pub(super) fn search(&self, program: &mut Program, version: IpVersion, no_rule: Label) {
        let bits = PEER_KEY_HEAD as i32 + 8 * i32::from(version.address_len);
        program.copy(PEER_KEY + 6, flow::REMOTE, version.address_len);
        program.store(Width::U32, Stack, PORT_KEY, 64);
        program.load(R0, Width::U8, Stack, flow::PROTOCOL);
        program.store(Width::U8, Stack, PORT_KEY + 8, R0);
        program.copy(PORT_KEY + 10, flow::LOCAL_PORT, 2);
        for (&scope, lengths) in &self.lengths {
            program.store(Width::U32, Stack, PEER_KEY, bits);
            program.store(
                Width::U8,
                Stack,
                PEER_KEY + 5,
                i32::from(scope) | version.number,
            );
            for _ in lengths {
                program.look_up(&self.peers, PEER_KEY);
                program.jump_if(R0, Equal, 0, "next scope");
                program.load(R1, Width::U32, R0, 0);
                program.store(Width::U32, Stack, PORT_KEY + 4, R1);
                // A key that is one bit shorter than this prefix finds the next wider one.
                program.load(R1, Width::U32, R0, 4);
                program.apply(R1, Operation::Add, -1);
                program.store(Width::U32, Stack, PEER_KEY, R1);
                program.look_up(&self.ports, PORT_KEY);
                program.jump_if(R0, NotEqual, 0, "has a rule");
            }
            program.label("next scope");
        }
        program.jump(no_rule);
        program.label("has a rule");
        program.load(R0, Width::U8, R0, 0);
        program.jump_if(R0, NotEqual, 0, "drop");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_prefixes_of_a_range_cover_just_its_ports() {
        for ports in [1..=65_535, 22..=22, 1000..=60_001, 65_535..=65_535] {
            let opening = OpenPorts {
                peers: Cidr::new([0; 4].into(), 0),
                protocol: Some(6),
                ports: Some(ports.clone()),
                is_relayed: false,
            };
            let prefixes = opening.port_prefixes();
            let covered = prefixes.iter().flat_map(|&([.., high, low], bits)| {
                (u16::from_be_bytes([high, low])..=u16::MAX).take(1 << (32 - bits))
            });
            assert!(covered.eq(ports) && prefixes.len() <= 30);
        }
    }
}
