//! The grammar of what the relay sends to the kernel, as `docs/reference/relay.md` states it. It reads the
//! bytes itself, so that it shares no mistake with the product's parser.

use std::collections::HashMap;

const FIN: u8 = 0x01;
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const PSH: u8 = 0x08;
const ACK: u8 = 0x10;
const MTU: usize = 1500;
const WINDOW_SCALE: u8 = 4;

/// Checks the frames that a kernel with an MTU of 1500 receives, in their order.
#[derive(Debug, Default)]
pub struct Grammar {
    /// The sequence number that follows all that was sent, by addresses and ports.
    next: HashMap<Vec<u8>, u32>,
    /// The segments that it has checked.
    pub segments: usize,
    /// Those that repeated an earlier SYN, data or FIN.
    pub repeated: usize,
}

impl Grammar {
    /// Panics unless the frame is a TCP segment of the grammar.
    #[track_caller]
    pub fn check(&mut self, frame: &[u8]) {
        if let Err(rule) = self.check_packet(&frame[14..]) {
            panic!("{rule}: {:02x?}", &frame[..frame.len().min(114)]);
        }
        self.segments += 1;
    }

    fn check_packet(&mut self, packet: &[u8]) -> Result<(), &'static str> {
        let (addresses, segment) = match packet[..10] {
            // The identification numbers the segments that are cut from one frame.
            [0x45, 0, _, _, 0, 0..64, 0x40, 0, 64, 6] => (&packet[12..20], &packet[20..]),
            [0x60, 0, 0, 0, _, _, 6, 64, ..] => (&packet[8..40], &packet[40..]),
            _ => return Err("not the fixed IP header"),
        };
        let (header_len, flags) = (usize::from(segment[12] >> 4) * 4, segment[13]);
        let (header, payload) = segment.split_at(header_len);
        let is_plain = header[12] & 0x0f == 0 && header[18..20] == [0, 0];
        require(is_plain, "reserved bits or an urgent pointer")?;
        let may_have_data = match flags & !ACK {
            SYN | RST => false,
            0 | PSH | FIN if flags & ACK != 0 => true,
            _ => return Err("unexpected flags"),
        };
        require(may_have_data || payload.is_empty(), "data on a SYN or RST")?;
        let [high, low] = ((MTU - 20 - (packet.len() - segment.len())) as u16).to_be_bytes();
        let options = match header[20..] {
            _ if flags & SYN == 0 => &header[20..],
            [2, 4, a, b, 3, 3, WINDOW_SCALE, ref rest @ ..] if [a, b] == [high, low] => rest,
            _ => return Err("not the fixed MSS and window scale"),
        };
        let padding = match options {
            [8, 10, rest @ ..] | [1, 1, 8, 10, rest @ ..] if rest.len() >= 8 => &rest[8..],
            other => other,
        };
        require(
            padding.iter().all(|&it| it == 0),
            "an option other than timestamps",
        )?;
        require(
            flags & SYN == 0 || header[14..16] == [0xff; 2],
            "an odd window on a SYN",
        )?;

        let sequence = u32::from_be_bytes([header[4], header[5], header[6], header[7]]);
        let len = payload.len() as u32 + u32::from(flags & (SYN | FIN) != 0);
        self.check_order([addresses, &header[..4]].concat(), flags, sequence, len)
    }

    fn check_order(
        &mut self,
        key: Vec<u8>,
        flags: u8,
        sequence: u32,
        len: u32,
    ) -> Result<(), &'static str> {
        let end = sequence.wrapping_add(len);
        if flags & SYN != 0 {
            self.repeated += usize::from(self.next.insert(key, end) == Some(end));
        } else if len > 0 {
            let next = self.next.get_mut(&key).ok_or("data without a SYN")?;
            if sequence == *next {
                *next = end;
            } else {
                require(next.wrapping_sub(end) as i32 >= 0, "a gap or an overlap")?;
                self.repeated += 1;
            }
        }
        Ok(())
    }
}

fn require(holds: bool, rule: &'static str) -> Result<(), &'static str> {
    holds.then_some(()).ok_or(rule)
}
