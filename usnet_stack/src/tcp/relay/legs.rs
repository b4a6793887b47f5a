//! The tables that find a leg's connection, and the links on which the legs send.

use std::cell::RefCell;
use std::rc::Rc;

use smoltcp::time::Instant;
use usnet_packet::{Side, Tuple};

use super::links::Links;
use super::opening::Opening;
use super::splice::Splice;
use crate::counters::Counter;
use crate::ip::TransmitQueue;
use crate::tcp::info::TcpInfo;
use crate::tcp::table::{Table, TupleEntry};

/// A relayed connection. Each side's table has it for as long as its leg on that side is not closed.
pub(super) type Handle = Rc<RefCell<Stage>>;

pub(super) enum Stage {
    Opening(Box<Opening>),
    Open(Box<Splice>),
}

impl Stage {
    /// The state of the leg on the wire's side.
    pub(super) fn info(&self, now: Instant) -> TcpInfo {
        match self {
            Self::Opening(opening) => opening.info(),
            Self::Open(splice) => splice.legs[Side::Wire].info(now),
        }
    }
}

pub(super) struct Legs<Q> {
    pub(super) tables: [Table<Handle>; 2],
    pub(super) links: RefCell<Links<Q>>,
    /// The number of openings, by their caller's side.
    pub(super) openings: [usize; 2],
}

impl<Q: TransmitQueue> Legs<Q> {
    pub(super) fn new() -> Self {
        Self {
            tables: [Table::new(), Table::new()],
            links: RefCell::new(Links::new()),
            openings: [0; 2],
        }
    }

    pub(super) fn count(&mut self, side: Side, counter: Counter) {
        self.links.get_mut().count(side, counter, 1);
    }

    /// Adds a connection, or restarts its timer. `tuple` is that of its leg on `side`, which gets the timer.
    pub(super) fn insert(
        &mut self,
        side: Side,
        tuple: Tuple,
        handle: &Handle,
        timer: Option<Instant>,
    ) {
        let entry = || TupleEntry::Open(Rc::clone(handle));
        self.tables[side].insert(tuple, entry(), timer);
        self.tables[side.other()].insert(tuple.reversed(), entry(), None);
    }

    /// Forgets an opening that has failed.
    pub(super) fn remove(&mut self, opening: &Opening) {
        self.count(Side::Wire, Counter::TcpAttemptFails);
        self.openings[opening.caller] -= 1;
        for side in Side::BOTH {
            self.tables[side].remove(opening.tuples[side]);
        }
    }
}
