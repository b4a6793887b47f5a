//! A connection that we have asked for (RFC 9293 §3.10.7.3).

use nix::errno::Errno;
use smoltcp::time::Instant;
use smoltcp::wire::TcpControl;

use super::Outlet;
use crate::options::Options;
use crate::stack::handshake::{Attempts, Handshake, Offer};
use crate::stack::segment::Segment;

/// The SYN is repeated this often, and given up on after 127 s, as in Linux.
const MAX_TIMEOUTS: u8 = 6;

pub(super) struct Dial {
    pub(super) ours: Offer,
    /// Of a peer that dials us at the same time (RFC 9293 §3.5).
    theirs: Option<Offer>,
    attempts: Attempts,
}

impl Dial {
    pub(super) fn new(ours: Offer) -> Self {
        Self {
            ours,
            theirs: None,
            attempts: Attempts::UNKNOWN,
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.attempts.deadline()
    }

    /// Sends the SYN if that is due.
    pub(super) fn transmit(
        &mut self,
        outlet: &mut Outlet<'_>,
        options: &Options,
    ) -> Result<(), Errno> {
        match self.deadline() {
            None => self.attempts = Attempts::first(outlet.now),
            Some(deadline) if outlet.now < deadline => return Ok(()),
            Some(_) if self.attempts.time_out(outlet.now, MAX_TIMEOUTS) => outlet.doubt_neighbour(),
            Some(_) => return Err(Errno::ETIMEDOUT),
        }
        outlet.send(
            &self
                .ours
                .syn(self.theirs.as_ref(), options.window(outlet.max_window)),
        );
        Ok(())
    }

    /// Returns the handshake if `segment` completes it.
    pub(super) fn receive(
        &mut self,
        outlet: &mut Outlet<'_>,
        options: &Options,
        segment: &Segment<'_>,
    ) -> Result<Option<Handshake>, Errno> {
        let header = &segment.header;
        let offer = Offer::of(header, outlet.path.tuple.local.is_ipv4());
        let handshake = |theirs| Handshake {
            ours: self.ours,
            theirs,
            attempts: self.attempts,
        };
        let crossed = self.theirs.map(handshake);
        match (
            header.control,
            header
                .ack_number
                .map(|number| number == self.ours.start + 1),
        ) {
            (TcpControl::Rst, Some(true)) => return Err(Errno::ECONNREFUSED),
            (TcpControl::Rst, _)
                if crossed.is_some_and(|crossed| header.seq_number == crossed.theirs.start + 1) =>
            {
                return Err(Errno::ECONNREFUSED);
            }
            (_, Some(false)) => segment.reset().iter().for_each(|reset| outlet.send(reset)),
            (TcpControl::Syn, Some(true)) => return Ok(Some(handshake(offer))),
            (TcpControl::Syn, None) => {
                self.theirs = Some(offer);
                self.attempts.repeat();
                outlet.send(
                    &self
                        .ours
                        .syn(Some(&offer), options.window(outlet.max_window)),
                );
            }
            (_, Some(true)) => {
                return Ok(crossed.filter(|crossed| crossed.in_window(header.seq_number)));
            }
            (_, None) => {}
        }
        Ok(None)
    }
}
