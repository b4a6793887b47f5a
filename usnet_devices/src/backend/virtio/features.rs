//! The feature bits that the driver knows (§5.1.3 and §6), and which of a device's it accepts.

#![allow(missing_docs, reason = "the names are the specification's")]

use serde::{Deserialize, Serialize};
use usnet_packet::Capabilities;

pub const CSUM: u64 = 1 << 0;
pub const GUEST_CSUM: u64 = 1 << 1;
pub const MTU: u64 = 1 << 3;
pub const MAC: u64 = 1 << 5;
/// For both IP versions, as is [`HOST_TSO`].
pub const GUEST_TSO: u64 = 1 << 7 | 1 << 8;
pub const HOST_TSO: u64 = 1 << 11 | 1 << 12;
pub const MRG_RXBUF: u64 = 1 << 15;
pub const STATUS: u64 = 1 << 16;
pub const CTRL_VQ: u64 = 1 << 17;
pub const CTRL_RX: u64 = 1 << 18;
pub const MQ: u64 = 1 << 22;
pub const CTRL_MAC_ADDR: u64 = 1 << 23;
pub const EVENT_IDX: u64 = 1 << 29;
pub const VERSION_1: u64 = 1 << 32;
pub const ACCESS_PLATFORM: u64 = 1 << 33;

/// Each feature that we use, and the earlier ones that it needs.
const KNOWN: [(u64, u64); 15] = [
    (VERSION_1, 0),
    (ACCESS_PLATFORM, 0),
    (EVENT_IDX, 0),
    (MAC, 0),
    (STATUS, 0),
    (MRG_RXBUF, 0),
    // With it, the driver must be able to receive a frame of that size (§5.1.4.2).
    (MTU, MRG_RXBUF),
    (CSUM, 0),
    (HOST_TSO, CSUM),
    (GUEST_CSUM, 0),
    // Without mergeable buffers, each buffer would have to hold 64 KB.
    (GUEST_TSO, GUEST_CSUM | MRG_RXBUF),
    (CTRL_VQ, 0),
    (CTRL_RX, CTRL_VQ),
    (CTRL_MAC_ADDR, CTRL_VQ),
    (MQ, CTRL_VQ),
];

/// The features that were negotiated.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Features(pub(super) u64);

impl Features {
    /// Fails, with the remedy, if an essential one is not offered.
    pub(super) fn negotiate(offered: u64) -> std::io::Result<Self> {
        let add = |accepted: Self, (feature, needed)| match Self(offered).has(feature)
            && accepted.has(needed)
        {
            true => Self(accepted.0 | feature),
            false => accepted,
        };
        let why = match KNOWN.into_iter().fold(Self(0), add) {
            accepted if accepted.has(VERSION_1 | ACCESS_PLATFORM) => return Ok(accepted),
            accepted if accepted.has(VERSION_1) => {
                "it would bypass the IOMMU; in QEMU, give it iommu_platform=on"
            }
            _ => {
                "it has only the legacy interface; in QEMU, give it disable-legacy=on,iommu_platform=on"
            }
        };
        Err(std::io::Error::other(why))
    }

    #[inline]
    pub(super) fn has(self, features: u64) -> bool {
        self.0 & features == features
    }

    pub(super) fn capabilities(self, mtu: usize) -> Capabilities {
        let mut capabilities = Capabilities::plain(mtu);
        (capabilities.checksum, capabilities.tcp_segmentation) =
            (self.has(CSUM), self.has(HOST_TSO));
        capabilities
    }
}
