//! The format in which the forwarder sends a captured frame. `docs/reference/protocol.md` has the layout.

use std::time::Duration;

use usnet_packet::MAX_FRAME_LEN;

/// The forwarder appends records to a message until it is this long, and then sends it.
pub(crate) const BATCH_LEN: usize = 64 << 10;
/// Room for an almost full batch plus one frame with its header, `source` and `note`.
pub(super) const MAX_MESSAGE_LEN: usize = BATCH_LEN + MAX_FRAME_LEN + 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct CaptureRecord<'a> {
    /// Since the Unix epoch.
    pub(crate) time: Duration,
    /// The frame's length before it was truncated to the snap length.
    pub(crate) length: u32,
    /// Whether the frame came from the wire.
    pub(crate) inbound: bool,
    /// The interface and the link that the frame came from, as in `eth0:wire`.
    pub(crate) source: &'a str,
    /// The verdict and its reason, as in `drop: unsolicited`.
    pub(crate) note: &'a str,
    pub(crate) bytes: &'a [u8],
}

impl<'a> CaptureRecord<'a> {
    pub(crate) fn append_to(&self, message: &mut Vec<u8>) {
        let short = |text: &'a str| &text.as_bytes()[..text.floor_char_boundary(255)];
        let (source, note) = (short(self.source), short(self.note));
        message.extend((self.time.as_nanos() as u64).to_le_bytes());
        message.extend(self.length.to_le_bytes());
        message.extend((self.bytes.len() as u32).to_le_bytes());
        message.extend([self.inbound.into(), source.len() as u8, note.len() as u8]);
        for part in [source, note, self.bytes] {
            message.extend_from_slice(part);
        }
    }

    /// Takes the first record off a message. `None` if it is malformed: the forwarder is untrusted.
    pub(super) fn take_from(message: &mut &'a [u8]) -> Option<Self> {
        let (&time, rest) = message.split_first_chunk()?;
        let (&length, rest) = rest.split_first_chunk()?;
        let (&kept, rest) = rest.split_first_chunk()?;
        let (&[flags, source, note], rest) = rest.split_first_chunk()?;
        let (length, kept) = (u32::from_le_bytes(length), u32::from_le_bytes(kept));
        let (source, rest) = rest.split_at_checked(source.into())?;
        let (note, rest) = rest.split_at_checked(note.into())?;
        let (bytes, rest) = rest.split_at_checked(kept as usize)?;
        *message = rest;
        (kept <= length && length as usize <= MAX_FRAME_LEN).then_some(Self {
            time: Duration::from_nanos(u64::from_le_bytes(time)),
            length,
            inbound: flags & 1 != 0,
            source: str::from_utf8(source).ok()?,
            note: str::from_utf8(note).ok()?,
            bytes,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_round_trips_and_a_damaged_one_never_panics() {
        let record = CaptureRecord {
            time: Duration::new(1_800_000_000, 7),
            length: 60,
            inbound: true,
            source: "eth0:wire",
            note: "drop: unsolicited",
            bytes: &[9; 20],
        };
        let mut message = Vec::new();
        record.append_to(&mut message);
        assert_eq!(CaptureRecord::take_from(&mut &message[..]), Some(record));
        for place in 0..message.len() {
            assert_eq!(CaptureRecord::take_from(&mut &message[..place]), None);
            let mut damaged = message.clone();
            damaged[place] = !damaged[place];
            assert_ne!(CaptureRecord::take_from(&mut &damaged[..]), Some(record));
        }
    }
}
