//! Decides whether a segment belongs to the connection (RFC 9293 §3.10.7.4, RFC 5961). One that does
//! not changes nothing.

use std::ops::Range;

use smoltcp::wire::TcpControl;

use crate::stack::segment::Position;

/// A segment's numbers as positions.
pub(super) struct Placed {
    pub(super) control: TcpControl,
    /// Of its payload, in the peer's stream.
    pub(super) data: Range<Position>,
    /// In ours.
    pub(super) acknowledged: Option<Position>,
}

/// What the connection would take.
pub(super) struct Expected {
    /// From the next byte to the end of the receive window.
    pub(super) window: Range<Position>,
    /// From the oldest acknowledgement that could still be on its way to the end of what was sent.
    pub(super) acknowledged: Range<Position>,
    pub(super) peer_finished: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    /// With what it acknowledges.
    Admit(Position),
    Reset,
    /// It is data out of the window. The sender must learn at once where we are.
    Acknowledge,
    /// It may be forged, or a probe. The true peer will know what to make of an acknowledgement.
    Challenge,
    Ignore,
}

pub(super) fn judge(segment: &Placed, expected: &Expected) -> Verdict {
    let (data, window) = (&segment.data, &expected.window);
    let end = data.end + Position::from(segment.control == TcpControl::Fin);
    let in_window = end >= window.start && data.start <= window.end;
    // macOS numbers a reset as it did the FIN before it.
    let exact =
        data.start == window.start || (expected.peer_finished && data.start == window.start - 1);
    match (segment.control, segment.acknowledged) {
        (TcpControl::Rst, _) if exact => Verdict::Reset,
        (TcpControl::Rst, _) if in_window => Verdict::Challenge,
        (TcpControl::Rst, _) => Verdict::Ignore,
        (TcpControl::Syn, _) => Verdict::Challenge,
        (_, None) => Verdict::Ignore,
        _ if !in_window && end > data.start => Verdict::Acknowledge,
        (_, Some(position))
            if in_window
                && (expected.acknowledged.start..=expected.acknowledged.end)
                    .contains(&position) =>
        {
            Verdict::Admit(position)
        }
        _ => Verdict::Challenge,
    }
}
