//! The checks that read a whole packet, made before the kernel gets it or the switch answers it.

use crate::{Frame, Offload, checksum};
use crate::{Ip, ParseError, Transport, protocol, tcp};

impl Ip {
    /// Whether the transport checksum of `frame`, from which this was parsed, is right, or the
    /// device vouches for it. Protocols that are not read pass.
    #[inline]
    pub fn has_valid_checksum(&self, frame: &Frame) -> bool {
        let vouched = !matches!(
            frame.offload,
            Offload::Unverified | Offload::Reassembled { .. }
        );
        // A device's word covers only these two.
        (vouched && self.checksum_location().is_some()) || self.checksum_is_right(frame)
    }

    #[inline]
    pub(super) fn checksum_is_right(&self, frame: &[u8]) -> bool {
        let segment = &frame[self.segment()];
        let ipv4 = self.source.is_ipv4();
        let pseudo_header = match self.transport {
            Transport::Other if ipv4 && self.protocol == protocol::IGMP => 0,
            Transport::Other => return true,
            // UDP may go without a checksum over IPv4 only (RFC 768, RFC 8200 §8.1).
            Transport::Udp if segment[6..8] == [0, 0] => return ipv4,
            Transport::EchoRequest | Transport::EchoReply | Transport::Icmp if ipv4 => 0,
            _ => self.pseudo_header(),
        };
        checksum::add(&[pseudo_header, checksum::sum(segment)]) == 0xffff
    }

    /// Checks what parsing leaves open: the checksum, TCP's flags and options, and an echo's code.
    #[inline]
    pub fn validate(&self, frame: &Frame) -> Result<(), ParseError> {
        let segment = &frame[self.segment()];
        let sound = match self.transport {
            Transport::Tcp(flags) => flags.make_sense() && tcp::options_are_sound(segment),
            Transport::EchoRequest | Transport::EchoReply => segment[1] == 0,
            _ => true,
        };
        if !sound || !self.keeps_its_headers(frame) {
            return Err(ParseError::Malformed);
        }
        self.has_valid_checksum(frame)
            .then_some(())
            .ok_or(ParseError::Checksum)
    }

    /// A guest behind a virtual NIC says itself where a checksum is still to be written. That must
    /// be in its field, or for a tunnel or SCTP beyond what we have read.
    #[inline]
    fn keeps_its_headers(&self, frame: &Frame) -> bool {
        let (Offload::Partial(place) | Offload::Segments(place, _)) = frame.offload else {
            return true;
        };
        Some(place) == self.checksum_location()
            || (frame.offload == Offload::Partial(place)
                && matches!(self.transport, Transport::Udp | Transport::Other)
                && place.position() >= self.segment().start + 8)
    }
}
