//! The SYN-SENT state of an outgoing connection (RFC 9293 §3.10.7.3).

use nix::errno::Errno;
use smoltcp::wire::TcpControl;

use super::egress::Egress;
use crate::counters::Counter;
use crate::segment::Segment;
use crate::tcp::handshake::{Handshake, SynOptions, SynTimer};

/// The SYN is retransmitted this often, and times out after 127 s: Linux's `tcp_syn_retries`.
const MAX_TIMEOUTS: u8 = 6;

/// How often an old connection's ACK makes us repeat the SYN at once.
const MAX_QUICK_RETRIES: u8 = 3;

pub(super) struct SynSent {
    pub(super) local: SynOptions,
    /// The peer's SYN, in a simultaneous open (RFC 9293 §3.5).
    pub(super) remote: Option<SynOptions>,
    pub(super) timer: SynTimer,
    /// Whether the SYN is to be repeated without waiting for the timer.
    pub(super) is_syn_due: bool,
    quick_retries: u8,
}

impl SynSent {
    pub(super) fn new(local: SynOptions) -> Self {
        Self {
            local,
            remote: None,
            timer: SynTimer::default(),
            is_syn_due: false,
            quick_retries: 0,
        }
    }

    /// Sends or retransmits the SYN if that is due. `window` is the largest that it may advertise.
    pub(super) fn transmit(&mut self, egress: &mut Egress<'_>, window: usize) -> Result<(), Errno> {
        let now = egress.now;
        let is_due = std::mem::take(&mut self.is_syn_due);
        match self.timer.deadline() {
            None => self.timer = SynTimer::started(now),
            Some(deadline) if now < deadline && is_due => self.timer.retransmitted = true,
            Some(deadline) if now < deadline => return Ok(()),
            Some(_) if self.timer.on_timeout(now, MAX_TIMEOUTS) => {
                egress.ip.count(Counter::TcpExtTCPTimeouts);
                egress.ip.count(Counter::TcpExtTCPSynRetrans);
                egress.reprobe_neighbour()
            }
            Some(_) => return Err(Errno::ETIMEDOUT),
        }
        // The interface may not be attached yet.
        if let Some(mss) = egress.ip.mss(&egress.path) {
            self.local.mss = mss as u16;
            let mut syn = self.local.syn(self.remote.as_ref(), window);
            // A middlebox may drop SYNs that ask for ECN (RFC 3168 §6.1.1.1).
            if self.timer.timeouts > 0 && self.remote.is_none() {
                (syn.ece, syn.cwr) = (false, false);
            }
            egress.send_data(&syn, [&[], &[]], 0, self.timer.timeouts > 0);
        }
        Ok(())
    }

    /// Returns the handshake if `segment` completes it.
    pub(super) fn receive(
        &mut self,
        egress: &mut Egress<'_>,
        window: usize,
        segment: &Segment<'_>,
    ) -> Result<Option<Handshake>, Errno> {
        let (header, seq) = (&segment.header, segment.header.seq_number);
        let received = SynOptions::from_syn(header, egress.path.tuple.local.is_ipv4());
        let handshake = |remote| Handshake {
            local: self.local,
            remote,
            timer: self.timer,
        };
        let follows_their_syn = self.remote.is_some_and(|it| seq == it.isn + 1);
        let acks_our_syn = header.ack_number.map(|number| number == self.local.isn + 1);
        match (header.control, acks_our_syn) {
            (TcpControl::Rst, Some(true)) => return Err(Errno::ECONNREFUSED),
            (TcpControl::Rst, _) if follows_their_syn => return Err(Errno::ECONNREFUSED),
            // The peer has an old connection on this tuple, usually in TIME-WAIT. Our RST ends that,
            // so the next SYN will succeed.
            (_, Some(false)) if let Some(reset) = segment.reset_reply() => {
                egress.send(&reset);
                self.is_syn_due = self.quick_retries < MAX_QUICK_RETRIES;
                self.quick_retries += u8::from(self.is_syn_due);
            }
            (TcpControl::Syn, Some(true)) => return Ok(Some(handshake(received))),
            (TcpControl::Syn, None) => {
                (self.remote, self.timer.retransmitted) = (Some(received), true);
                egress.send(&self.local.syn(Some(&received), window));
            }
            (_, Some(true)) => {
                return Ok(self.remote.map(handshake).filter(|it| it.is_in_window(seq)));
            }
            _ => {}
        }
        Ok(None)
    }
}
