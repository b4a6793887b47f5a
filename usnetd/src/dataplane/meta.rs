//! The metadata that accompanies a frame through the data plane.

use usnet_packet::Tag;

use crate::switch::{InterfaceId, Link};

/// The interface on which a frame is being forwarded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct FrameMeta {
    pub(super) interface: InterfaceId,
    /// The VLAN tag that was stripped on receipt. Putting the same one back preserves its priority.
    pub(super) tag: Option<Tag>,
}

impl FrameMeta {
    #[inline]
    pub(super) fn untagged(interface: InterfaceId) -> Self {
        let tag = None;
        Self { interface, tag }
    }
}

/// Names the link of a frame that waits, in a hand-off queue or for the host's firewall.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct LinkRef {
    pub(super) meta: FrameMeta,
    pub(super) link: Link,
    /// Endpoint numbers are reused. The generation tells whether the link is still the same one.
    pub(super) generation: u32,
}

#[cfg(test)]
impl LinkRef {
    pub(super) fn first_nic() -> Self {
        Self {
            meta: FrameMeta::untagged(InterfaceId(0)),
            link: Link::Nic,
            generation: 0,
        }
    }
}
