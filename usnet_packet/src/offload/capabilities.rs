//! The offloads that a link supports.

use serde::{Deserialize, Serialize};

/// The frames that a link accepts. [`fit`](crate::offload::fit()) converts any frame to suit it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Capabilities {
    /// The longest IP packet on the wire.
    pub mtu: usize,
    /// Whether a checksum may be left partial.
    pub checksum: bool,
    /// Whether the link accepts TCP segments of up to 64 KB (TSO).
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
