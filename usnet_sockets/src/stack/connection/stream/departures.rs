//! What an established connection sends, and its timers.

use nix::errno::Errno;
use smoltcp::time::Instant;
use smoltcp::wire::TcpControl;

use super::{Outlet, Stream};
use crate::options::Options;
use crate::stack::connection::sender::{Expiry, Push};
use crate::stack::memory::{Account, LEASE};
use crate::stack::segment::{self, Header, Position};

impl Stream {
    pub(super) fn acknowledge(&mut self, outlet: &mut Outlet<'_>) {
        self.send_bare(outlet, self.sender.bare_position());
    }

    /// Sends a segment that the peer must answer, as it is old.
    fn probe(&mut self, outlet: &mut Outlet<'_>) {
        self.send_bare(outlet, self.sender.outstanding().start - 1);
    }

    fn send_bare(&mut self, outlet: &mut Outlet<'_>, position: Position) {
        let mut header = self.header(outlet.now, position);
        self.receiver.stamp(&self.engine, &mut header);
        header.sack_ranges = self.receiver.blocks(&self.engine);
        outlet.send(&header);
    }

    /// A header that does not acknowledge anything yet.
    fn header(&mut self, now: Instant, position: Position) -> Header {
        let sequence = self.sender.numbering.number(position);
        Header {
            timestamp: self.timestamps.as_mut().map(|it| it.next(now)),
            ..segment::bare(TcpControl::None, sequence, None)
        }
    }

    /// Asks the peer whether a reset was its own, if that is due.
    fn check_reset(&mut self, outlet: &mut Outlet<'_>) {
        let (now, next) = (outlet.now, self.engine.next());
        if let Some(nonce) = self
            .reset_check
            .poll_probe(now, next, self.sender.timeout())
        {
            outlet.send(&Header {
                ack_number: Some(self.receiver.numbering.number(nonce)),
                window_len: self.receiver.last_window_sent(),
                ..self.header(now, self.sender.outstanding().start - 1)
            });
        }
    }

    /// Sends what is due. An error means that the connection is to be reset.
    pub(in crate::stack::connection) fn transmit(
        &mut self,
        outlet: &mut Outlet<'_>,
        account: &Account,
        options: &Options,
    ) -> Result<(), Errno> {
        self.obey(outlet, account, options);
        if self.orphan_until.is_some() && self.engine.unread() > 0 {
            self.engine.discard();
            self.discarded = true;
        }
        if self.discarded && self.is_delivered() {
            // The peer must not think that it was read (RFC 1122 §4.2.2.13).
            return Err(Errno::ECONNRESET);
        }
        if !self.handle_timers(outlet, options) {
            return Err(self.suspicion.unwrap_or(Errno::ETIMEDOUT));
        }
        if self.reset_check.deadline().is_some() {
            self.check_reset(outlet);
        }
        if self.extra_probe.take_if(|due| *due <= outlet.now).is_some() {
            self.probe(outlet);
        }
        self.send_data(outlet, account, options);
        for _ in 0..self.receiver.acks_due(outlet.now, &self.engine) {
            self.acknowledge(outlet);
        }
        self.trim(outlet.now, account);
        Ok(())
    }

    /// Returns whether the peer is still worth waiting for.
    fn handle_timers(&mut self, outlet: &mut Outlet<'_>, options: &Options) -> bool {
        let now = outlet.now;
        match self.sender.handle_timers(now) {
            Some(Expiry::Dead) => return false,
            Some(Expiry::Silence) => outlet.doubt_neighbour(),
            Some(Expiry::ClosedWindow) => self.probe(outlet),
            None if self.keepalive_at(options).is_none_or(|due| now < due) => {}
            None if self.silence.probe(now, &options.keepalive) => self.probe(outlet),
            None => return false,
        }
        self.orphan_until.is_none_or(|until| now < until)
    }

    fn keepalive_at(&self, options: &Options) -> Option<Instant> {
        self.silence
            .deadline(&options.keepalive)
            .filter(|_| self.sender.deadline().is_none())
    }

    fn send_data(&mut self, outlet: &mut Outlet<'_>, account: &Account, options: &Options) {
        let push = match () {
            () if self.write_shut && !self.discarded => Push::Finish,
            () if self.write_shut || options.nodelay => Push::Now,
            () => Push::Nagle,
        };
        let (now, numbering) = (outlet.now, self.sender.numbering);
        while self.sender.look_for_work(now, &self.engine, push) && outlet.has_room() {
            let Some(burst) = self
                .sender
                .next_burst(now, (&mut self.engine, account), push)
            else {
                return;
            };
            let control = match (burst.fin, burst.last) {
                (true, _) => TcpControl::Fin,
                (false, true) => TcpControl::Psh,
                (false, false) => TcpControl::None,
            };
            let mut header = segment::bare(control, numbering.number(burst.start), None);
            header.timestamp = self.timestamps.as_mut().map(|it| it.next(now));
            self.receiver.note_answer(now);
            self.receiver.stamp(&self.engine, &mut header);
            outlet.send_data(&header, burst.payload, burst.mss);
        }
    }

    fn trim(&mut self, now: Instant, account: &Account) {
        if account.is_scarce() && self.time_wait().is_none() {
            self.engine.yield_excess(account);
            self.sender.yield_excess(account);
        }
        if self.time_wait().is_none() && self.trim_at.take_if(|due| *due <= now).is_some() {
            self.engine.trim(account);
            self.sender.trim(account);
            // A wider window would only draw data that has to be dropped again.
            if self.engine.unread() == 0 || !account.is_nearly_spent() {
                self.receiver.forget_starving();
            }
        }
        if self.engine.is_large() || self.sender.is_large() || self.receiver.is_starved() {
            self.trim_at.get_or_insert(now + LEASE);
        }
    }

    /// When [`Self::transmit`] has something to do next.
    pub(in crate::stack::connection) fn deadline(&self, options: &Options) -> Option<Instant> {
        let own = [self.keepalive_at(options), self.orphan_until, self.trim_at];
        let parts = [
            self.sender.deadline(),
            self.receiver.deadline(),
            self.reset_check.deadline(),
            self.extra_probe,
        ];
        own.into_iter().chain(parts).flatten().min()
    }
}
