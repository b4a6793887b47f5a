//! Decides whether a segment is acceptable (RFC 9293 §3.10.7.4, RFC 5961, RFC 7323 §5.3), before it
//! can change any state. docs/reference/tcp.md lists what a blind attacker must guess.

use smoltcp::wire::TcpControl;

use crate::segment::{Position, Span};
use crate::tcp::timestamps::TimestampCheck;

/// A received segment, with its sequence numbers converted to positions.
pub(super) struct SegmentFields {
    pub(super) control: TcpControl,
    /// The payload's range in the peer's stream.
    pub(super) data: Span,
    /// SEG.ACK, in our stream.
    pub(super) ack: Option<Position>,
    pub(super) timestamp: TimestampCheck,
}

/// The state of the connection that a segment is checked against.
pub(super) struct Acceptable {
    /// The receive window, from RCV.NXT.
    pub(super) window: Span,
    /// SND.UNA to SND.NXT.
    pub(super) outstanding: Span,
    /// SND.UNA - MAX.SND.WND (RFC 5961 §5.2).
    pub(super) oldest_ack: Position,
    pub(super) fin_received: bool,
    /// Whether we opened the connection. Our port then comes from a small pool and is easier to
    /// guess than Linux's, so the other checks are stricter.
    pub(super) is_active_open: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    /// Process the segment. Holds SEG.ACK.
    Accept(Position),
    /// A valid RST.
    Reset,
    /// An RST that might be forged, and that the peer must confirm.
    CheckReset,
    /// Old or out-of-window data. Drop it and send an ACK at once.
    DuplicateAck,
    /// A forgery or a probe. Drop it and send a rate-limited ACK (RFC 5961 §3.2).
    ChallengeAck,
    Drop,
}

pub(super) fn validate(segment: &SegmentFields, acceptable: &Acceptable) -> Verdict {
    let (data, window) = (&segment.data, &acceptable.window);
    let end = data.end + Position::from(segment.control == TcpControl::Fin);
    let in_window = end >= window.start && data.start <= window.end;
    let in_order = data.start == window.start;
    let ack_at_least = |oldest: Position| {
        let range = oldest..=acceptable.outstanding.end;
        segment.ack.filter(|it| range.contains(it))
    };
    let has_current_ack = ack_at_least(acceptable.outstanding.start).is_some();

    if segment.control == TcpControl::Rst {
        // macOS sends an RST after a FIN with the sequence number of that FIN.
        let exact = in_order || (acceptable.fin_received && data.start == window.start - 1);
        let is_authentic = has_current_ack || segment.timestamp == TimestampCheck::Valid;
        return match exact {
            true if is_authentic || !acceptable.is_active_open => Verdict::Reset,
            true => Verdict::CheckReset,
            false if in_window => Verdict::ChallengeAck,
            false => Verdict::Drop,
        };
    }
    // Without a valid TSecr, require the exact sequence number instead. RFC 7323 §3.2 would drop
    // every segment that lacks the option, but some peers and middleboxes omit it.
    let is_authentic = match segment.timestamp {
        TimestampCheck::Valid => true,
        TimestampCheck::NotNegotiated => in_order || has_current_ack || !acceptable.is_active_open,
        TimestampCheck::MissingOrBadEcho => in_order,
        TimestampCheck::Old => false,
    };
    let is_old = segment.timestamp == TimestampCheck::Old;
    match ack_at_least(acceptable.oldest_ack) {
        _ if segment.control == TcpControl::Syn => Verdict::ChallengeAck,
        _ if segment.ack.is_none() => Verdict::Drop,
        _ if (is_old || !in_window) && end > data.start => Verdict::DuplicateAck,
        Some(position) if in_window && is_authentic => Verdict::Accept(position),
        // A reordered pure ACK.
        Some(_) if in_window && is_old => Verdict::Drop,
        _ => Verdict::ChallengeAck,
    }
}
