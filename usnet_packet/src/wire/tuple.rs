//! The 5-tuple that names a flow, as this host sees it.

use std::hash::{Hash, Hasher};
use std::net::{IpAddr, Ipv6Addr};

use serde::{Deserialize, Serialize};

/// A flow's IP protocol number, and the address and port of this host and of its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names are plain")]
pub struct Tuple {
    pub protocol: u8,
    pub local: IpAddr,
    pub local_port: u16,
    pub remote: IpAddr,
    pub remote_port: u16,
}

impl Tuple {
    /// Each end is an address and a port.
    #[inline]
    pub fn new(protocol: u8, local: (IpAddr, u16), remote: (IpAddr, u16)) -> Self {
        Self {
            protocol,
            local: local.0,
            local_port: local.1,
            remote: remote.0,
            remote_port: remote.1,
        }
    }

    /// The same flow as the peer sees it.
    #[inline]
    pub fn reversed(self) -> Self {
        let local = (self.remote, self.remote_port);
        Self::new(self.protocol, local, (self.local, self.local_port))
    }

    /// The length of [`Self::tcp_bytes`].
    pub const TCP_BYTES: usize = 36;

    /// The local and the remote address, IPv4-mapped if need be, and then the two ports in network
    /// byte order. The protocol is left out.
    pub fn tcp_bytes(&self) -> [u8; Self::TCP_BYTES] {
        let octets = |address| match address {
            IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
            IpAddr::V6(address) => address.octets(),
        };
        let mut bytes = [0; Self::TCP_BYTES];
        bytes[..16].copy_from_slice(&octets(self.local));
        bytes[16..32].copy_from_slice(&octets(self.remote));
        bytes[32..34].copy_from_slice(&self.local_port.to_be_bytes());
        bytes[34..].copy_from_slice(&self.remote_port.to_be_bytes());
        bytes
    }

    /// The inverse of [`Self::tcp_bytes`]. `None` if the addresses are of different IP versions.
    pub fn from_tcp_bytes(bytes: &[u8; Self::TCP_BYTES]) -> Option<Self> {
        let (&[local, remote], &[a, b, c, d]) = bytes.as_chunks::<16>() else {
            return None;
        };
        let [local, remote] = [local, remote].map(|it| Ipv6Addr::from(it).to_canonical());
        let [local_port, remote_port] = [[a, b], [c, d]].map(u16::from_be_bytes);
        (local.is_ipv4() == remote.is_ipv4()).then(|| {
            Self::new(
                super::protocol::TCP,
                (local, local_port),
                (remote, remote_port),
            )
        })
    }
}

impl Hash for Tuple {
    /// Each write to SipHash has a fixed cost, so the fields are packed into a single write.
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        let mut key = [0; 37];
        key[0] = self.protocol;
        key[1..3].copy_from_slice(&self.local_port.to_ne_bytes());
        key[3..5].copy_from_slice(&self.remote_port.to_ne_bytes());
        let len = match (self.local, self.remote) {
            (IpAddr::V4(local), IpAddr::V4(remote)) => {
                key[5..9].copy_from_slice(&local.octets());
                key[9..13].copy_from_slice(&remote.octets());
                13
            }
            (IpAddr::V6(local), IpAddr::V6(remote)) => {
                key[5..21].copy_from_slice(&local.octets());
                key[21..].copy_from_slice(&remote.octets());
                37
            }
            // No packet mixes IP versions.
            _ => 5,
        };
        state.write(&key[..len]);
    }
}
