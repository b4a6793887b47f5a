//! Parses what the switch says about a connection.

use usnet_packet::signal;

use super::handover::{Handover, STATE_LEN};
use crate::ingress::IncomingSegment;
use crate::path::Path;
use crate::segment::Segment;

/// A [signal] from the switch.
pub enum IncomingSignal<'a> {
    /// The connection on this path must take another port. See
    /// [`Demux::change_port`](crate::tcp::Demux::change_port).
    Taken(Path),
    /// For [`Demux::adopt`](crate::tcp::Demux::adopt). The segment has all that the peer has sent.
    Handover(Handover, IncomingSegment<'a>),
}

/// Parses a signal. Call it only for frames from the switch: anyone on a wire could send one.
pub fn parse_signal(interface: u32, frame: &mut [u8]) -> Option<IncomingSignal<'_>> {
    let (kind, tuple) = signal::parse(frame)?;
    let path = Path { interface, tuple };
    match kind {
        signal::Kind::Taken => return Some(IncomingSignal::Taken(path)),
        signal::Kind::Resolve => return None,
        signal::Kind::Handover => {}
    }
    let (state, data) = frame[signal::HEADER_LEN..].split_first_chunk::<STATE_LEN>()?;
    let handover = Handover::decode(state)?;
    let segment = Segment {
        header: handover.first_header(),
        payload_len: data.len(),
        packet: frame,
    };
    let first = IncomingSegment {
        path,
        destination_mac: signal::SWITCH_MAC,
        segment,
    };
    Some(IncomingSignal::Handover(handover, first))
}
