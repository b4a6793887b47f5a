//! The offloads that a link supports.

use serde::{Deserialize, Serialize};

/// What a link can take. [`offload::fit`](usnet_packet::offload::fit) makes any frame suit it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Capabilities {
    /// The longest IP packet on the wire.
    pub mtu: usize,
    /// Whether a checksum may be left partial.
    pub checksum: bool,
    /// Whether a TCP segment of up to 64 KB may be left uncut.
    pub tcp_segmentation: bool,
}

impl Capabilities {
    /// A link that takes only frames that are ready for the wire.
    pub const fn plain(mtu: usize) -> Self {
        Self {
            mtu,
            checksum: false,
            tcp_segmentation: false,
        }
    }

    /// A link that takes partial checksums and large TCP segments.
    pub const fn offloading(mtu: usize) -> Self {
        Self {
            mtu,
            checksum: true,
            tcp_segmentation: true,
        }
    }
}
