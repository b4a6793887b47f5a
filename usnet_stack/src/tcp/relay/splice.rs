//! An established relayed connection: passes data, the end of each stream, failures and the kernel's
//! keep-alives from one leg to the other.

use std::cell::RefCell;
use std::iter::once;
use std::net::Shutdown;
use std::task::Poll;

use smoltcp::time::{Duration, Instant};
use usnet_packet::{IcmpError, Side};

use super::links::{Hop, LegOutput, Links};
use crate::events::Events;
use crate::ingress::IncomingSegment;
use crate::ip::TransmitQueue;
use crate::memory::Account;
use crate::options::{Congestion, Keepalive, Limits, Options};
use crate::path::Path;
use crate::tcp::connection::Connection;
use crate::tcp::handshake::SynOptions;
use crate::tcp::table::Table;

/// The window of the kernel's leg, whose round trip takes microseconds.
const KERNEL_WINDOW: usize = 512 << 10;
/// After this many idle seconds we check that the kernel still has its socket. It drops a half-closed
/// orphan without a word.
const KERNEL_KEEPALIVE: u32 = 600;
/// Once a leg has failed, how long the other may make no progress with the data that is left. The
/// program must learn of a dead peer even if it never reads.
const DRAIN_TIMEOUT: [Duration; 2] = [Duration::from_secs(120), Duration::from_secs(2)];

/// The switch keeps a connection only if we send something after the handshake. We do so by this time.
const CONFIRMATION_DELAY: Duration = Duration::from_secs(1);

pub(super) fn limits(side: Side) -> Limits {
    let mut limits = Limits::default();
    if side == Side::Kernel {
        limits.max_window = KERNEL_WINDOW;
    }
    limits
}

/// A leg that has not sent its SYN yet.
pub(super) fn leg(
    now: Instant,
    (side, wires): (Side, Congestion),
    path: Path,
    account: Account,
    syn: SynOptions,
) -> Connection {
    let mut options = Options {
        // The sender at the other end has already applied Nagle's algorithm, if it wants that.
        nodelay: true,
        keepalive: Keepalive {
            enabled: side == Side::Kernel,
            idle: Some(KERNEL_KEEPALIVE),
            ..Keepalive::default()
        },
        ..Options::default()
    };
    if side == Side::Wire {
        options.defaults.congestion = wires;
    }
    let mut leg = Connection::connect(now, path, &limits(side), account, options, syn);
    if side == Side::Kernel {
        leg.trust_peer();
    }
    leg
}

pub(super) struct Splice {
    pub(super) legs: [Connection; 2],
    hops: [Hop; 2],
    /// Whether a leg has [ended](Self::has_ended), and the other has been told.
    is_draining: bool,
    /// Whether the kernel has sent a probe, which we answer once the peer has shown that it is alive.
    owes_answer: bool,
    /// Whether it is in the relay's list of connections to run.
    pub(super) is_touched: bool,
}

impl Splice {
    pub(super) fn new(
        now: Instant,
        mut legs: [Connection; 2],
        hops: [Hop; 2],
        caller: Side,
    ) -> Self {
        if caller == Side::Wire {
            legs[Side::Wire].acknowledge_by(now + CONFIRMATION_DELAY);
        }
        Self {
            legs,
            hops,
            is_draining: false,
            owes_answer: false,
            is_touched: false,
        }
    }

    pub(super) fn receive<Q: TransmitQueue>(
        &mut self,
        now: Instant,
        links: &RefCell<Links<Q>>,
        (side, arrival): (Side, Hop),
        incoming: IncomingSegment<'_>,
    ) {
        let [wire, kernel] = &mut self.legs;
        if side == Side::Kernel {
            self.hops[Side::Wire] = arrival;
            if kernel.is_probe(&incoming) && wire.is_open() {
                self.owes_answer = true;
                return wire.announce();
            }
        }
        let output = LegOutput::new(links, side, &self.hops[side]);
        self.legs[side].handle_segment(now, incoming, &output);
        if side == Side::Wire && self.legs[side].was_heard_at(now) {
            self.hops[Side::Kernel] = arrival;
            if std::mem::take(&mut self.owes_answer) {
                self.legs[Side::Kernel].acknowledge_by(now);
            }
        }
    }

    pub(super) fn handle_icmp_error<Q: TransmitQueue>(
        &mut self,
        now: Instant,
        links: &RefCell<Links<Q>>,
        side: Side,
        error: &IcmpError,
    ) {
        let output = LegOutput::new(links, side, &self.hops[side]);
        self.legs[side].handle_icmp_error(now, error, &output);
    }

    /// Passes on all that it can, and has both legs transmit.
    pub(super) fn run<Q: TransmitQueue, H: Clone>(
        &mut self,
        now: Instant,
        links: &RefCell<Links<Q>>,
        tables: &mut [Table<H>; 2],
    ) {
        // Transmitting can make room in a send buffer, or end a leg.
        let mut may_repeat = true;
        loop {
            let has_moved = Side::BOTH.map(|from| self.pass(now, from)).contains(&true);
            for side in Side::BOTH {
                let output = LegOutput::new(links, side, &self.hops[side]);
                if let Some(event) = self.legs[side].transmit(now, &output).event {
                    tables[side].handle_event(now, &self.legs[side].path().tuple, event);
                }
                // The kernel's answer to a probe takes its present route to the peer.
                if side == Side::Wire && output.is_hop_stale.get() {
                    self.legs[Side::Kernel].announce();
                }
            }
            let is_progressing = std::mem::take(&mut may_repeat) || has_moved;
            let can_pass = |from: Side| {
                let to = &self.legs[from.other()];
                self.legs[from].unread() > 0
                    && to.is_open_for_writing()
                    && to.events().contains(Events::WRITABLE)
            };
            let has_just_ended =
                !self.is_draining && Side::BOTH.iter().any(|&it| self.has_ended(it));
            if !(has_just_ended || (is_progressing && Side::BOTH.into_iter().any(can_pass))) {
                return;
            }
        }
    }

    /// Whether the other leg has only a limited time left. After the kernel's leg has closed in any way, no
    /// timeout of the program's could end a peer that never reads.
    fn has_ended(&self, side: Side) -> bool {
        self.legs[side].has_failed() || (side == Side::Kernel && self.legs[side].has_closed())
    }

    /// Passes one leg's data, its FIN and its failure to the other. Returns whether any data has moved.
    fn pass(&mut self, now: Instant, from: Side) -> bool {
        let has_ended = self.has_ended(from);
        let [wire, kernel] = &mut self.legs;
        let (source, sink) = match from {
            Side::Wire => (wire, kernel),
            Side::Kernel => (kernel, wire),
        };
        let unread = source.unread();
        if unread > 0 && sink.is_open_for_writing() {
            let _ = source.read(&mut |bytes| match sink.write(once(bytes)) {
                Poll::Ready(Ok(len)) => len,
                _ => 0,
            });
        }
        if source.is_at_end_of_stream() && sink.is_open_for_writing() {
            let _ = sink.shutdown(Shutdown::Write);
        }
        if has_ended && !std::mem::replace(&mut self.is_draining, true) {
            // The program has closed its socket in good order, and the kernel has forgotten that since.
            let is_orderly = from == Side::Kernel && source.had_finished();
            sink.abandon(now, DRAIN_TIMEOUT[from.other()], !is_orderly);
        }
        source.unread() < unread
    }
}
