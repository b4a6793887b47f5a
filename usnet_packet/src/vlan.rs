//! Taking a VLAN tag off a frame, and putting one on (IEEE 802.1Q).

use serde::{Deserialize, Serialize};

use crate::ethertype;
use crate::{Frame, MAX_FRAME_LEN, Offload, Pool};

const LEN: usize = 4;
const PLACE: usize = 12;

/// A tag as it stands in a frame, with its priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag([u8; LEN]);

/// One VLAN on a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Vlan {
    /// The ethertype of its tags.
    pub protocol: u16,
    /// Its number.
    pub id: u16,
}

impl From<Vlan> for Tag {
    fn from(vlan: Vlan) -> Self {
        Self((u32::from(vlan.protocol) << 16 | u32::from(vlan.id)).to_be_bytes())
    }
}

impl Tag {
    /// The VLAN that it names. Number 0 stands for none: such a tag gives only a priority.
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
        let tag = Self(*frame.get(PLACE..)?.first_chunk()?);
        if ![ethertype::VLAN, ethertype::SERVICE_VLAN].contains(&tag.vlan().protocol) {
            return None;
        }
        frame.copy_within(PLACE + LEN.., PLACE);
        frame.truncate(frame.len() - LEN);
        shift(&mut frame.offload, -(LEN as i16));
        Some(tag)
    }

    /// Gives the frame this tag. `None`, and the frame is recycled, if it cannot take one.
    pub fn put(self, frame: Frame, pool: &mut Pool) -> Option<Frame> {
        let tagged = (PLACE..=MAX_FRAME_LEN - LEN)
            .contains(&frame.len())
            .then(|| {
                let mut tagged = pool.take(frame.len() + LEN);
                tagged[..PLACE].copy_from_slice(&frame[..PLACE]);
                tagged[PLACE..PLACE + LEN].copy_from_slice(&self.0);
                tagged[PLACE + LEN..].copy_from_slice(&frame[PLACE..]);
                tagged.offload = frame.offload;
                shift(&mut tagged.offload, LEN as i16);
                tagged
            });
        pool.recycle(frame);
        tagged
    }
}

fn shift(offload: &mut Offload, by: i16) {
    if let Offload::Partial(place) | Offload::Segments(place, _) = offload {
        place.start = place.start.saturating_add_signed(by);
    }
}
