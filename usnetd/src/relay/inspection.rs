//! Answers `usnetctl connections` and `usnetctl kill`, one page at a time between batches of frames.

use std::collections::HashSet;
use std::io;

use usnet_control::{MAX_REPORTED, Query, Report, SocketStatus};
use usnet_packet::Tuple;
use usnet_stack::tcp::Relay;
use usnet_stack::{Duration, Instant};
use usnet_sys::Seqpacket;

use super::endpoints::RelayQueue;

/// Further askers are hung up on.
const MAX_INSPECTIONS: usize = 8;
/// How long `usnetctl` may take to ask, or to read one message.
const TIMEOUT: Duration = Duration::from_secs(10);
/// How soon a socket that was not ready is tried again.
const RETRY: Duration = Duration::from_millis(1);

struct Inspection {
    /// It blocks, so it is used only when it is ready.
    socket: Seqpacket,
    query: Option<Query>,
    cursor: usize,
    seen: HashSet<Tuple>,
    last_step: Instant,
}

impl Inspection {
    /// Takes one step if the socket is ready. Returns whether more are to come.
    fn step(&mut self, now: Instant, relay: &mut Relay<RelayQueue>) -> io::Result<bool> {
        let is_ready = match self.query {
            None => self.socket.is_readable(),
            Some(_) => self.socket.is_writable(),
        };
        if !is_ready {
            return Ok(now < self.last_step + TIMEOUT);
        }
        self.last_step = now;
        match &self.query {
            None => self.query = Some(self.socket.receive()?.0),
            Some(query @ (Query::List(filter) | Query::Kill(filter))) if self.cursor > 0 => {
                let page = relay.page(now, &mut self.cursor, MAX_REPORTED).into_iter();
                let rows = page.filter_map(|(tuple, info)| {
                    let row = SocketStatus::of_connection(&tuple, &info)?;
                    (filter.matches(&row) && self.seen.insert(tuple)).then_some((tuple, row))
                });
                let (tuples, rows): (Vec<_>, _) = rows.unzip();
                self.socket.send(&Report::Sockets(rows))?;
                if let Query::Kill(_) = query {
                    tuples.iter().for_each(|tuple| relay.kill(now, tuple));
                }
            }
            Some(_) => return self.socket.send(&Report::End).map(|()| false),
        }
        Ok(true)
    }
}

#[derive(Default)]
pub(super) struct Inspections(Vec<Inspection>);

impl Inspections {
    pub(super) fn add(&mut self, now: Instant, socket: Seqpacket) {
        if self.0.len() < MAX_INSPECTIONS {
            self.0.push(Inspection {
                socket,
                query: None,
                cursor: usize::MAX,
                seen: HashSet::new(),
                last_step: now,
            });
        }
    }

    /// Takes each one step further. Returns when to be called again.
    pub(super) fn answer(
        &mut self,
        now: Instant,
        relay: &mut Relay<RelayQueue>,
    ) -> Option<Instant> {
        self.0.retain_mut(|it| it.step(now, relay).unwrap_or(false));
        let next = |it: &Inspection| {
            if it.last_step == now {
                now
            } else {
                now + RETRY
            }
        };
        self.0.iter().map(next).min()
    }
}
