//! The segments and ICMP errors that come for an established connection.

use nix::errno::Errno;
use smoltcp::time::Duration;
use smoltcp::wire::{TcpControl, TcpSeqNumber};
use usnet_packet::IcmpErrorKind;

use super::{ORPHAN_PATIENCE, Outlet, Silence, Stream};
use crate::stack::connection::guard::{self, Expected, Placed, Verdict};
use crate::stack::connection::sender::Acknowledgement;
use crate::stack::memory::Account;
use crate::stack::segment::{self, Position, Segment};
use crate::stack::timestamps::TimestampCheck;

/// The least time between two answers to segments that were refused: Linux's
/// `tcp_invalid_ratelimit`. A limit for all connections together would tell on each (CVE-2016-5696).
const CHALLENGE_INTERVAL: Duration = Duration::from_millis(500);

impl Stream {
    /// An error means that the peer has reset the connection.
    pub(in crate::stack::connection) fn receive(
        &mut self,
        outlet: &mut Outlet<'_>,
        account: &Account,
        segment: Segment<'_>,
    ) -> Result<(), Errno> {
        let (now, header) = (outlet.now, &segment.header);
        let (window, outstanding) = (
            self.receiver.window(&self.engine),
            self.sender.outstanding(),
        );
        let start = self
            .receiver
            .numbering
            .position(header.seq_number, window.start);
        let placed = Placed {
            control: header.control,
            data: start..start + segment.len as Position,
            acknowledged: header
                .ack_number
                .map(|number| self.sender.numbering.position(number, outstanding.start)),
            timestamp: match &self.timestamps {
                Some(timestamps) => timestamps.check(now, header.timestamp),
                None => TimestampCheck::NotNegotiated,
            },
        };
        let expected = Expected {
            window,
            outstanding: outstanding.clone(),
            oldest_acknowledgement: self.sender.oldest_acknowledgement(),
            dialled: self.dialled,
            peer_finished: self.engine.peer_finished(),
        };
        let answers = match guard::judge(&placed, &expected) {
            Verdict::Reset => return Err(Errno::ECONNRESET),
            Verdict::CheckReset => {
                self.reset_check.start(now);
                0
            }
            _ if header.control == TcpControl::Rst && self.reset_check.is_answered_by(start) => {
                return Err(Errno::ECONNRESET);
            }
            Verdict::Ignore => 0,
            Verdict::Challenge if now < self.challenge_at => 0,
            Verdict::Challenge => {
                self.challenge_at = now + CHALLENGE_INTERVAL;
                1
            }
            Verdict::Acknowledge => {
                self.receiver.note_duplicate(&self.engine, &placed.data);
                1
            }
            Verdict::Admit(end) => {
                let bare = segment.span() == 0;
                (self.silence, self.suspicion) = (Silence::since(now), None);
                self.reset_check.dismiss();
                if let Some((timestamps, option)) = self.timestamps.as_mut().zip(header.timestamp) {
                    timestamps.accept(now, option, start <= self.receiver.last_ack_sent());
                }
                self.sender.acknowledge(
                    now,
                    &Acknowledgement {
                        header,
                        end,
                        start,
                        bare,
                    },
                );
                if let Some(until) = self
                    .orphan_until
                    .as_mut()
                    .filter(|_| end > outstanding.start)
                    && !(self.trim_at.is_some() && account.is_scarce())
                {
                    *until = now + ORPHAN_PATIENCE;
                }
                // Nobody will read it, and Linux resets too (RFC 1122 §4.2.2.13).
                let is_new = placed.data.end > self.engine.next() && segment.len > 0;
                let refused = self.read_shut && self.write_shut && is_new;
                self.discarded |= refused;
                let (buffers, fin) = (
                    (&mut self.engine, account),
                    header.control == TcpControl::Fin,
                );
                let answers = match bare || refused {
                    true => 0,
                    false => self
                        .receiver
                        .receive(now, buffers, placed.data, fin, segment.packet),
                };
                if end > outstanding.start && self.sender.is_fin_acknowledged() {
                    self.engine.fin_acknowledged();
                }
                answers
            }
        };
        for _ in 0..answers {
            self.acknowledge(outlet);
        }
        Ok(())
    }

    /// Takes an ICMP error that quotes `sequence`, if that is in flight (RFC 5927 §4.1). None ends an
    /// established connection.
    pub(in crate::stack::connection) fn complain(
        &mut self,
        outlet: &Outlet<'_>,
        sequence: TcpSeqNumber,
        problem: IcmpErrorKind,
    ) {
        let outstanding = self.sender.outstanding();
        let position = self.sender.numbering.position(sequence, outstanding.start);
        match problem {
            _ if !outstanding.contains(&position) => {}
            IcmpErrorKind::TooBig(mtu) => {
                let mss = segment::mss_for(&outlet.path.tuple, mtu as usize);
                self.sender.note_too_big(outlet.now, mss);
            }
            IcmpErrorKind::Undeliverable(error) => self.suspect(error),
        }
    }
}
