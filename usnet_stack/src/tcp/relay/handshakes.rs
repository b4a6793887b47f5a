//! Begins relayed connections, turns complete openings into splices, and answers the segments that
//! belong to no connection.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use smoltcp::time::Instant;
use smoltcp::wire::{TcpControl, TcpSeqNumber};
use usnet_packet::{Side, Tuple};

use super::flood::FloodGauge;
use super::legs::{Handle, Legs, Stage};
use super::links::Hop;
use super::opening::{self, Opening, Progress, SYN_WINDOW};
use super::splice::{self, Splice};
use crate::counters::Counter;
use crate::ingress::IncomingSegment;
use crate::ip::TransmitQueue;
use crate::memory::{Account, MemoryPool};
use crate::options::Congestion;
use crate::path::Path;
use crate::segment::Header;
use crate::tcp::cookie::Cookies;
use crate::tcp::handshake::{Handshake, SynOptions, SynTimer};
use crate::tcp::syn_source::SynSource;

/// The most connections of one relay. Each takes two entries of the switch's table.
const MAX_CONNECTIONS: usize = 250_000;

pub(super) struct Handshakes {
    syns: [SynSource; 2],
    cookies: Cookies,
    flood: FloodGauge,
    memory: Arc<MemoryPool>,
    /// For the legs on the wire's side.
    congestion: Congestion,
}

impl Handshakes {
    pub(super) fn new(memory: Arc<MemoryPool>, congestion: Congestion) -> Self {
        Self {
            congestion,
            syns: Side::BOTH.map(|side| SynSource::new(splice::limits(side).max_window)),
            cookies: Cookies::default(),
            flood: FloodGauge::default(),
            memory,
        }
    }

    /// Our SYN for the leg on `side`. It has a fresh sequence number, unless one is given.
    fn our_syn<Q: TransmitQueue>(
        &self,
        now: Instant,
        legs: &Legs<Q>,
        (side, hop): (Side, Hop),
        (tuple, isn): (Tuple, Option<TcpSeqNumber>),
    ) -> SynOptions {
        let (source, previous) = (&self.syns[side], legs.tables[side].record(&tuple));
        let isn = isn.unwrap_or_else(|| source.isn(now, &tuple, previous));
        let mss = legs.links.borrow().mss(side, &hop, &tuple);
        SynOptions {
            sack: side == Side::Wire,
            ..source.syn(now, &tuple, isn, mss)
        }
    }

    /// Handles a segment whose tuple has no connection. Returns the splice that it completes, if any.
    pub(super) fn begin<Q: TransmitQueue>(
        &mut self,
        now: Instant,
        legs: &mut Legs<Q>,
        from @ (side, arrival): (Side, Hop),
        incoming: &IncomingSegment<'_>,
    ) -> Option<Handle> {
        let (tuple, segment) = (incoming.path.tuple, &incoming.segment);
        let (table, header) = (&mut legs.tables[side], &segment.header);
        let is_new = incoming.is_syn();
        let reply = match table.record(&tuple).filter(|it| it.time_wait) {
            // The kernel knows that its old connection has ended.
            Some(record)
                if !(is_new && (side == Side::Kernel || record.may_be_reopened_by(header))) =>
            {
                table.answer_in_time_wait(tuple, record, segment)
            }
            _ if is_new => self.handle_syn(now, legs, from, tuple, header),
            _ if side == Side::Kernel
                || matches!(header.control, TcpControl::Syn | TcpControl::Rst) =>
            {
                segment.reset_reply()
            }
            _ if let Some(cookie) = self.cookies.check(now, &tuple, header) => {
                return self.accept_cookie(now, legs, arrival, incoming, cookie);
            }
            // Only a stream's first segment matches the cookie. If that was lost, a later one must not
            // draw an RST before it is retransmitted.
            _ if segment.sequence_len() > 0 && self.cookies.are_in_use(now) => None,
            _ => segment.reset_reply(),
        };
        (legs.links.get_mut()).send_header(side, &arrival.reversed(), &tuple, &reply?);
        None
    }

    /// Whether a connection can begin. Its tuple's last one may still have a leg on the other side.
    fn has_room<Q: TransmitQueue>(legs: &mut Legs<Q>, side: Side, tuple: &Tuple) -> bool {
        let other = &legs.tables[side.other()];
        let has_room =
            other.counts.open < MAX_CONNECTIONS && other.is_free(&tuple.reversed(), true);
        if !has_room {
            legs.count(side, Counter::TcpExtListenDrops);
        }
        has_room
    }

    /// Starts an opening. Under a flood it returns a SYN-ACK with a cookie instead.
    fn handle_syn<Q: TransmitQueue>(
        &mut self,
        now: Instant,
        legs: &mut Legs<Q>,
        from @ (side, arrival): (Side, Hop),
        tuple: Tuple,
        syn: &Header,
    ) -> Option<Header> {
        Self::has_room(legs, side, &tuple).then_some(())?;
        if side == Side::Wire && self.flood.add_syn(now, legs.openings[side]) {
            legs.count(side, Counter::TcpExtSyncookiesSent);
            let theirs = opening::options_of(side, &tuple, syn);
            let cookie = self.cookies.make(now, &tuple, &theirs);
            let ours = self.our_syn(now, legs, from, (tuple, Some(cookie)));
            legs.tables[side].remove(tuple);
            return Some(ours.syn(Some(&theirs), SYN_WINDOW));
        }
        if side == Side::Kernel {
            legs.count(Side::Wire, Counter::TcpActiveOpens);
        }
        let ours = Side::BOTH.map(|it| {
            let tuple = if it == side { tuple } else { tuple.reversed() };
            let ecn = match (it, side) {
                (Side::Kernel, _) => false,
                (_, Side::Wire) => self.congestion.accepts_ecn,
                // The kernel asks as the host's sysctl says, and stops when it repeats its SYN.
                (_, Side::Kernel) => syn.ece && syn.cwr,
            };
            SynOptions {
                ecn,
                ..self.our_syn(now, legs, (it, arrival), (tuple, None))
            }
        });
        let opening = Opening::start(now, legs.links.get_mut(), from, (tuple, syn), ours);
        let handle = Rc::new(RefCell::new(Stage::Opening(Box::new(opening))));
        legs.openings[side] += 1;
        legs.insert(side, tuple, &handle, Some(now + opening::TIMEOUT));
        None
    }

    /// The peer's handshake is complete, and the kernel's begins only now.
    fn accept_cookie<Q: TransmitQueue>(
        &mut self,
        now: Instant,
        legs: &mut Legs<Q>,
        arrival: Hop,
        last: &IncomingSegment<'_>,
        (cookie, remote): (TcpSeqNumber, SynOptions),
    ) -> Option<Handle> {
        let tuple = last.path.tuple;
        Self::has_room(legs, Side::Wire, &tuple).then_some(())?;
        let [wire_account, kernel_account] = self.open_accounts(legs)?;
        legs.count(Side::Wire, Counter::TcpExtSyncookiesRecv);
        self.count_accepted(legs);
        let handshake = Handshake {
            local: self.our_syn(now, legs, (Side::Wire, arrival), (tuple, Some(cookie))),
            remote,
            timer: SynTimer::default(),
        };
        let mut wire = splice::leg(
            now,
            (Side::Wire, self.congestion),
            last.path,
            wire_account,
            handshake.local,
        );
        wire.establish_passively(&handshake, &last.segment.header);

        let path = Path {
            tuple: tuple.reversed(),
            ..last.path
        };
        let syn = self.our_syn(now, legs, (Side::Kernel, arrival), (path.tuple, None));
        let kernel = splice::leg(
            now,
            (Side::Kernel, self.congestion),
            path,
            kernel_account,
            syn,
        );

        let splice = Splice::new(
            now,
            [wire, kernel],
            arrival.for_both_sides(Side::Wire),
            Side::Wire,
        );
        let handle = Rc::new(RefCell::new(Stage::Open(Box::new(splice))));
        legs.insert(Side::Wire, tuple, &handle, None);
        Some(handle)
    }

    fn open_accounts<Q: TransmitQueue>(&self, legs: &mut Legs<Q>) -> Option<[Account; 2]> {
        let accounts = Account::open(&self.memory).zip(Account::open(&self.memory));
        if accounts.is_none() {
            legs.count(Side::Wire, Counter::TcpExtListenDrops);
        }
        accounts.map(Into::into)
    }

    fn count_accepted<Q: TransmitQueue>(&mut self, legs: &mut Legs<Q>) {
        legs.count(Side::Wire, Counter::TcpPassiveOpens);
        self.flood.prove();
    }

    /// Gives a segment to a connection, if that is an opening. Without memory for a splice, it stays one
    /// until the caller sends again.
    pub(super) fn advance<Q: TransmitQueue>(
        &mut self,
        now: Instant,
        legs: &mut Legs<Q>,
        handle: &Handle,
        from @ (side, _): (Side, Hop),
        incoming: &IncomingSegment<'_>,
    ) {
        let stage = &mut *handle.borrow_mut();
        let Stage::Opening(opening) = stage else {
            return;
        };
        let tuple = incoming.path.tuple;
        match opening.receive(now, legs.links.get_mut(), from, &incoming.segment) {
            Progress::Pending => {}
            Progress::Repeated => legs.insert(side, tuple, handle, Some(now + opening::TIMEOUT)),
            Progress::Failed => legs.remove(opening),
            Progress::Complete(handshakes, syn_ack) => {
                let Some([wire, kernel]) = self.open_accounts(legs) else {
                    return;
                };
                if side == Side::Wire {
                    self.count_accepted(legs);
                }
                let establish = |(leg, account)| {
                    let path = Path {
                        tuple: opening.tuples[leg],
                        ..incoming.path
                    };
                    let handshake: &Handshake = &handshakes[leg];
                    let mut it =
                        splice::leg(now, (leg, self.congestion), path, account, handshake.local);
                    match leg == side {
                        true => it.establish_passively(handshake, &incoming.segment.header),
                        false => it.establish_actively(handshake, &syn_ack),
                    }
                    it
                };
                let both = [(Side::Wire, wire), (Side::Kernel, kernel)].map(establish);
                *stage = Stage::Open(Box::new(Splice::new(now, both, opening.hops, side)));
                legs.openings[side] -= 1;
                legs.insert(side, tuple, handle, None);
            }
        }
    }
}
