//! Finds out how a NIC spreads flows over its queues.

use std::hash::{BuildHasher, DefaultHasher, Hasher};
use std::io;

use usnet_packet::Rss;
use usnet_sys::{Context, ethtool};

/// A secret that stays the same until the host restarts, so that services need not learn a new key from
/// each daemon.
struct BootId(Vec<u8>);

impl BuildHasher for BootId {
    type Hasher = DefaultHasher;

    fn build_hasher(&self) -> DefaultHasher {
        let mut hasher = DefaultHasher::new();
        hasher.write(&self.0);
        hasher
    }
}

/// The NIC's own settings if it uses Toeplitz RSS and has queues for all `workers`, and otherwise an even spread.
pub fn rss_for(nic: Option<&str>, workers: u16) -> io::Result<Rss> {
    let of_nic = |nic| {
        let (key, table) = ethtool::toeplitz_rss(nic).ok()?;
        let hashes_udp_ports = ethtool::hashes_udp_ports(nic);
        Rss {
            key,
            table,
            hashes_udp_ports,
        }
        .for_workers(workers)
    };
    if let Some(rss) = nic.filter(|_| workers > 1).and_then(of_nic) {
        return Ok(rss);
    }
    let path = "/proc/sys/kernel/random/boot_id";
    Ok(Rss::even(BootId(std::fs::read(path).context(path)?)))
}
