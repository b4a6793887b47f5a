//! Removes and inserts VLAN tags (IEEE 802.1Q).

use serde::{Deserialize, Serialize};

use crate::{Frame, MAX_FRAME_LEN, Offload, Pool, ethertype};

const LEN: usize = 4;
const OFFSET: usize = 12;

/// A VLAN tag as it appears in a frame, including its priority bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag([u8; LEN]);

/// One VLAN on a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Vlan {
    /// The tag's EtherType: 802.1Q or 802.1ad.
    pub protocol: u16,
    /// The VLAN id.
    pub id: u16,
}

impl From<Vlan> for Tag {
    fn from(vlan: Vlan) -> Self {
        Self((u32::from(vlan.protocol) << 16 | u32::from(vlan.id)).to_be_bytes())
    }
}

impl Tag {
    /// The tag's VLAN. Id 0 means no VLAN: such a tag carries only a priority.
    pub fn vlan(self) -> Vlan {
        let [a, b, c, d] = self.0;
        Vlan {
            protocol: u16::from_be_bytes([a, b]),
            id: u16::from_be_bytes([c, d]) & 0xfff,
        }
    }

    /// Removes the frame's outermost tag, if it has one.
    #[inline]
    pub fn take(frame: &mut Frame) -> Option<Self> {
        let tag = Self(*frame.get(OFFSET..)?.first_chunk()?);
        if ![ethertype::VLAN, ethertype::SERVICE_VLAN].contains(&tag.vlan().protocol) {
            return None;
        }
        frame.copy_within(OFFSET + LEN.., OFFSET);
        frame.truncate(frame.len() - LEN);
        shift(&mut frame.offload, -(LEN as i16));
        Some(tag)
    }

    /// Returns a copy of the frame with this tag, and recycles the original. Returns `None` if the
    /// frame is too short or too long for a tag.
    pub fn put(self, frame: Frame, pool: &mut Pool) -> Option<Frame> {
        let fits = (OFFSET..=MAX_FRAME_LEN - LEN).contains(&frame.len());
        let tagged = fits.then(|| {
            let mut tagged = pool.take(frame.len() + LEN);
            tagged[..OFFSET].copy_from_slice(&frame[..OFFSET]);
            tagged[OFFSET..OFFSET + LEN].copy_from_slice(&self.0);
            tagged[OFFSET + LEN..].copy_from_slice(&frame[OFFSET..]);
            tagged.offload = frame.offload;
            shift(&mut tagged.offload, LEN as i16);
            tagged
        });
        pool.recycle(frame);
        tagged
    }
}

fn shift(offload: &mut Offload, by: i16) {
    if let Offload::Partial(location) | Offload::Segments(location, _) = offload {
        location.start = location.start.saturating_add_signed(by);
    }
}
