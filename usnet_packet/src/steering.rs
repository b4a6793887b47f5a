//! Spreads flows over queues as a NIC does: receive side scaling (RSS), with a keyed Toeplitz hash.

use std::hash::BuildHasher;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::{Tuple, protocol};

/// Two IPv6 addresses and two ports.
const MAX_INPUT: usize = 36;
const KEY_LEN: usize = MAX_INPUT + 4;
/// A table of our own has this many entries.
const EVEN_TABLE_LEN: u16 = 256;

/// The settings that decide which queue a flow gets.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rss {
    /// The Toeplitz key. Missing bytes count as zero.
    pub key: Vec<u8>,
    /// The indirection table, which the hash's low bits index. Its length is a power of two.
    pub table: Vec<u16>,
    /// Whether UDP's ports are hashed, as TCP's are. Otherwise only its addresses are.
    pub hashes_udp_ports: bool,
}

impl Rss {
    /// Spreads flows evenly over any number of queues, with a key that `secret` determines.
    pub fn even(secret: impl BuildHasher) -> Self {
        Self {
            key: Vec::from_iter((0..KEY_LEN).map(|index| secret.hash_one(index) as u8)),
            table: Vec::from_iter(0..EVEN_TABLE_LEN),
            hashes_udp_ports: true,
        }
    }

    /// Takes a NIC's settings, and renumbers the table: an entry modulo `workers` stays the worker that reads
    /// that queue, and a service with more shards than there are workers still uses all.
    /// `None` if a worker would get no flows.
    pub fn for_workers(mut self, workers: u16) -> Option<Self> {
        let mut counts = vec![0_u16; workers.into()];
        for entry in &mut self.table {
            let worker = *entry % workers;
            let count = &mut counts[usize::from(worker)];
            (*entry, *count) = (worker + workers * (*count % 64), *count + 1);
        }
        (self.table.len().is_power_of_two() && !counts.contains(&0)).then_some(self)
    }
}

/// [`Rss`] in a form that is fast to apply.
#[derive(Debug)]
pub struct Steering {
    /// For each position in the input and each byte there, its share of the hash's low 16 bits.
    shares: Box<[[u16; 256]; MAX_INPUT]>,
    table: Vec<u16>,
    hashes_udp_ports: bool,
}

impl Steering {
    /// Precomputes the hash of each byte.
    pub fn new(rss: &Rss) -> Self {
        let key_bit = |bit: usize| rss.key.get(bit / 8).map_or(0, |it| it >> (7 - bit % 8) & 1);
        // Each input bit that is set adds the 32 key bits that start at its position.
        let window =
            |start: usize| (16..32).fold(0, |sum, it| sum << 1 | u16::from(key_bit(start + it)));
        let shares = Box::new(std::array::from_fn(|position| {
            let windows: [u16; 8] = std::array::from_fn(|bit| window(8 * position + bit));
            std::array::from_fn(|byte| {
                let set = (0..8).filter(|bit| byte & 0x80 >> bit != 0);
                set.fold(0, |sum, bit| sum ^ windows[bit])
            })
        }));
        Self {
            shares,
            table: rss.table.clone(),
            hashes_udp_ports: rss.hashes_udp_ports,
        }
    }

    #[inline(always)]
    fn add<const N: usize>(&self, start: usize, bytes: [u8; N]) -> u16 {
        let shares = self.shares[start..start + N].iter().zip(bytes);
        shares.fold(0, |sum, (shares, byte)| sum ^ shares[usize::from(byte)])
    }

    /// The table's entry for packets from the tuple's remote end. Take it modulo the number of queues.
    #[inline(always)]
    pub fn queue(&self, tuple: &Tuple) -> u32 {
        let ports = match tuple.protocol {
            protocol::UDP if !self.hashes_udp_ports => 0,
            protocol::TCP | protocol::UDP => {
                u32::from(tuple.remote_port) << 16 | u32::from(tuple.local_port)
            }
            _ => 0,
        };
        let hash = match (tuple.remote, tuple.local) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                self.add(0, from.octets())
                    ^ self.add(4, to.octets())
                    ^ self.add(8, ports.to_be_bytes())
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                self.add(0, from.octets())
                    ^ self.add(16, to.octets())
                    ^ self.add(32, ports.to_be_bytes())
            }
            _ => 0,
        };
        let entry = self
            .table
            .get(usize::from(hash) & self.table.len().wrapping_sub(1));
        entry.map_or(0, |&it| it.into())
    }
}

#[cfg(test)]
mod tests {
    use std::hash::RandomState;
    use std::net::SocketAddr;

    use super::*;

    fn tuple(protocol: u8, from: &str, to: &str) -> Tuple {
        let [from, to] = [from, to].map(|it| it.parse::<SocketAddr>().unwrap());
        Tuple::new(protocol, (to.ip(), to.port()), (from.ip(), from.port()))
    }

    /// The key and the values are from Microsoft's "Verifying the RSS Hash Calculation".
    #[test]
    fn the_hash_is_that_of_a_nic() {
        let words = [
            0x6d5a56da255b0ec2_u64,
            0x4167253d43a38fb0,
            0xd0ca2bcbae7b30b4,
            0x77cb2da38030f20c,
            0x6a42b73bbeac01fa,
        ];
        let steering = Steering::new(&Rss {
            key: words.map(u64::to_be_bytes).concat(),
            table: Vec::from_iter(0..=u16::MAX),
            hashes_udp_ports: false,
        });
        let v4 = ["66.9.149.187:2794", "161.142.100.80:1766"];
        let v6 = ["[3ffe:2501:200:1fff::7]:2794", "[3ffe:2501:200:3::1]:1766"];
        for (protocol, [from, to], hash) in [
            (protocol::TCP, v4, 0x51cc_c178),
            (protocol::UDP, v4, 0x323e_8fc2),
            (protocol::TCP, v6, 0x4020_7d3d),
            (protocol::UDP, v6, 0x2cc1_8cd5),
        ] {
            assert_eq!(steering.queue(&tuple(protocol, from, to)), hash & 0xffff);
        }
    }

    #[test]
    fn flows_aimed_at_one_worker_are_spread_by_another_key() {
        let [known, secret] = [(); 2].map(|()| Steering::new(&Rss::even(RandomState::new())));
        let flow = |number: u32| {
            let from = format!("[2001:db8::{:x}]:{}", fastrand::u16(..), number as u16);
            tuple(protocol::TCP, &from, "[2001:db8::1]:80")
        };
        let aimed = (0..)
            .map(flow)
            .filter(|it| known.queue(it).is_multiple_of(4));
        let hits = aimed
            .take(4000)
            .filter(|it| secret.queue(it).is_multiple_of(4));
        assert!((800..1200).contains(&hits.count()));
    }

    #[test]
    fn a_nics_table_keeps_its_workers_and_is_refused_if_one_would_idle() {
        let nic = Rss {
            table: vec![0, 1, 2, 3, 0, 1, 2, 3],
            ..Rss::default()
        };
        assert_eq!(
            nic.clone().for_workers(2).unwrap().table,
            [0, 1, 2, 3, 4, 5, 6, 7]
        );
        assert_eq!(
            nic.clone().for_workers(3).unwrap().table,
            [0, 1, 2, 3, 6, 4, 5, 9]
        );
        assert_eq!(nic.for_workers(5), None);
    }
}
