//! The SYN-SENT state of an outgoing connection (RFC 9293 §3.10.7.3).

use nix::errno::Errno;
use smoltcp::time::Instant;
use smoltcp::wire::{TcpControl, TcpSeqNumber};

use super::egress::Egress;
use crate::options::Options;
use crate::segment::Segment;
use crate::tcp::handshake::{Handshake, SynOptions, SynTimer};

/// The SYN is retransmitted this often, and times out after 127 s: Linux's `tcp_syn_retries`.
const MAX_TIMEOUTS: u8 = 6;

pub(super) struct SynSent {
    local: SynOptions,
    /// The peer's SYN, in a simultaneous open (RFC 9293 §3.5).
    remote: Option<SynOptions>,
    timer: SynTimer,
}

impl SynSent {
    pub(super) fn new(local: SynOptions) -> Self {
        Self {
            local,
            remote: None,
            timer: SynTimer::UNKNOWN,
        }
    }

    pub(super) fn isn(&self) -> TcpSeqNumber {
        self.local.isn
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.timer.deadline()
    }

    /// Sends or retransmits the SYN if that is due.
    pub(super) fn transmit(
        &mut self,
        egress: &mut Egress<'_>,
        options: &Options,
    ) -> Result<(), Errno> {
        match self.deadline() {
            None => self.timer = SynTimer::started(egress.now),
            Some(deadline) if egress.now < deadline => return Ok(()),
            Some(_) if self.timer.on_timeout(egress.now, MAX_TIMEOUTS) => {
                egress.reprobe_neighbour()
            }
            Some(_) => return Err(Errno::ETIMEDOUT),
        }
        egress.send(&self.local.syn(
            self.remote.as_ref(),
            options.receive_window(egress.context.max_window),
        ));
        Ok(())
    }

    /// Returns the handshake if `segment` completes it.
    pub(super) fn receive(
        &mut self,
        egress: &mut Egress<'_>,
        options: &Options,
        segment: &Segment<'_>,
    ) -> Result<Option<Handshake>, Errno> {
        let header = &segment.header;
        let options_received =
            SynOptions::from_syn(header, egress.context.path.tuple.local.is_ipv4());
        let handshake = |remote| Handshake {
            local: self.local,
            remote,
            timer: self.timer,
        };
        let simultaneous = self.remote.map(handshake);
        let acks_our_syn = header.ack_number.map(|number| number == self.local.isn + 1);
        match (header.control, acks_our_syn) {
            (TcpControl::Rst, Some(true)) => return Err(Errno::ECONNREFUSED),
            (TcpControl::Rst, _)
                if simultaneous.is_some_and(|simultaneous| {
                    header.seq_number == simultaneous.remote.isn + 1
                }) =>
            {
                return Err(Errno::ECONNREFUSED);
            }
            (_, Some(false)) => segment
                .reset_reply()
                .iter()
                .for_each(|reset| egress.send(reset)),
            (TcpControl::Syn, Some(true)) => return Ok(Some(handshake(options_received))),
            (TcpControl::Syn, None) => {
                self.remote = Some(options_received);
                self.timer.on_retransmit();
                egress.send(&self.local.syn(
                    Some(&options_received),
                    options.receive_window(egress.context.max_window),
                ));
            }
            (_, Some(true)) => {
                return Ok(simultaneous
                    .filter(|simultaneous| simultaneous.is_in_window(header.seq_number)));
            }
            (_, None) => {}
        }
        Ok(None)
    }
}
