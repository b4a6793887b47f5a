//! Decides whether a segment belongs to the connection (RFC 9293 §3.10.7.4, RFC 5961, RFC 7323 §5.3).
//! One that does not changes nothing.

use std::ops::Range;

use smoltcp::wire::TcpControl;

use crate::stack::segment::Position;
use crate::stack::timestamps::TimestampCheck;

/// A segment's numbers as positions.
pub(super) struct Placed {
    pub(super) control: TcpControl,
    /// Of its payload, in the peer's stream.
    pub(super) data: Range<Position>,
    /// In ours.
    pub(super) acknowledged: Option<Position>,
    pub(super) timestamp: TimestampCheck,
}

/// What the connection would take.
pub(super) struct Expected {
    /// From the next byte to the end of the receive window.
    pub(super) window: Range<Position>,
    /// What we have sent and the peer has not acknowledged.
    pub(super) outstanding: Range<Position>,
    /// The oldest acknowledgement that could still be on its way.
    pub(super) oldest_acknowledgement: Position,
    pub(super) peer_finished: bool,
    /// Whether we opened the connection. Our port is then from a small pool and easier to guess
    /// than Linux's, so a segment must get more of the rest right.
    pub(super) dialled: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    /// With what it acknowledges.
    Admit(Position),
    Reset,
    /// It is a reset that the peer must confirm.
    CheckReset,
    /// It is old data, or data out of the window. The sender must learn at once where we are.
    Acknowledge,
    /// It may be forged, or a probe. The true peer will know what to make of an acknowledgement.
    Challenge,
    Ignore,
}

pub(super) fn judge(segment: &Placed, expected: &Expected) -> Verdict {
    let (data, window) = (&segment.data, &expected.window);
    let end = data.end + Position::from(segment.control == TcpControl::Fin);
    let in_window = end >= window.start && data.start <= window.end;
    let in_order = data.start == window.start;
    let acknowledges_from = |oldest: Position| {
        let acceptable = oldest..=expected.outstanding.end;
        segment.acknowledged.filter(|it| acceptable.contains(it))
    };
    let has_current_ack = acknowledges_from(expected.outstanding.start).is_some();

    if segment.control == TcpControl::Rst {
        // macOS numbers a reset as it did the FIN before it.
        let exact = in_order || (expected.peer_finished && data.start == window.start - 1);
        let proven = has_current_ack || segment.timestamp == TimestampCheck::Valid;
        return match exact {
            true if proven || !expected.dialled => Verdict::Reset,
            true => Verdict::CheckReset,
            false if in_window => Verdict::Challenge,
            false => Verdict::Ignore,
        };
    }
    // Without a valid echo, the exact sequence number must stand in for it. RFC 7323 §3.2 would drop
    // every segment that lacks the option, but some peers and middleboxes leave it out.
    let is_credible = match segment.timestamp {
        TimestampCheck::Valid => true,
        TimestampCheck::NotNegotiated => in_order || has_current_ack || !expected.dialled,
        TimestampCheck::Unproven => in_order,
        TimestampCheck::Old => false,
    };
    let is_old = segment.timestamp == TimestampCheck::Old;
    match acknowledges_from(expected.oldest_acknowledgement) {
        _ if segment.control == TcpControl::Syn => Verdict::Challenge,
        _ if segment.acknowledged.is_none() => Verdict::Ignore,
        _ if (is_old || !in_window) && end > data.start => Verdict::Acknowledge,
        Some(position) if in_window && is_credible => Verdict::Admit(position),
        // An acknowledgement that a later one has overtaken.
        Some(_) if in_window && is_old => Verdict::Ignore,
        _ => Verdict::Challenge,
    }
}
