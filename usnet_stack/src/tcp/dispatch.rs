//! The result of looking up a segment or a timer.

use smoltcp::time::Instant;

use super::output::Output;
use crate::ingress::IncomingSegment;
use crate::ip::OutgoingSegment;
use crate::options::IpSettings;
use crate::path::Path;
use crate::segment::Header;

/// What is to be done about a segment or an expired timer, once the `Demux` is no longer borrowed.
pub enum Dispatch<C> {
    /// This connection must handle it.
    Connection(C),
    /// A segment that belongs to no connection must be sent: a SYN-ACK, an RST, or an ACK from
    /// TIME-WAIT.
    Reply(Path, Header, IpSettings),
    /// Nothing.
    Done,
}

impl<C> Dispatch<C> {
    /// Sends the reply, if it is one, or returns the connection.
    pub fn send_reply(self, now: Instant, ip: &dyn Output) -> Option<C> {
        match self {
            Self::Connection(connection) => return Some(connection),
            Self::Reply(path, header, settings) => {
                ip.send(now, &path, &OutgoingSegment::empty(&header, settings))
            }
            Self::Done => {}
        }
        None
    }

    /// Answers with an RST, unless the segment is one.
    pub(super) fn reset(incoming: &IncomingSegment<'_>) -> Self {
        let reply = |reset| Self::Reply(incoming.path, reset, IpSettings::default());
        incoming.segment.reset_reply().map_or(Self::Done, reply)
    }
}
