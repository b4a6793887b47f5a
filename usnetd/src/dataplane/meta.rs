//! The metadata that accompanies a frame through the data plane.

use usnet_packet::Tag;

use crate::switch::{Arrival, InterfaceId, Link, Seconds};

/// Where a frame came from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct FrameMeta {
    pub(super) interface: InterfaceId,
    /// The VLAN tag that was stripped on receipt. Reinserting it preserves the 802.1p priority.
    pub(super) tag: Option<Tag>,
    /// For a frame that is handed off only to be transmitted, this is the link that it goes to.
    pub(super) link: Link,
}

impl FrameMeta {
    #[inline]
    pub(super) fn untagged(interface: InterfaceId, link: Link) -> Self {
        Self {
            interface,
            tag: None,
            link,
        }
    }

    #[inline(always)]
    pub(super) fn arrival(self, now: Seconds) -> Arrival {
        Arrival::new(self.interface, self.link, now)
    }
}

/// Refers to a frame's link while the frame waits in a hand-off queue or for the host's firewall.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct LinkRef {
    pub(super) meta: FrameMeta,
    /// Endpoint numbers are reused. The generation tells whether the link has been replaced since.
    pub(super) generation: u32,
}
