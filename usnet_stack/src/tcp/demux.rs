//! Answers for the tuples that have no open connection: handshakes that peers begin, TIME-WAIT, and
//! closed ports.

use std::sync::Arc;

use smoltcp::time::Instant;
use smoltcp::wire::{TcpControl, TcpSeqNumber};
use usnet_packet::Mac;

use super::connection::{Connection, TimeWaitRecord};
use super::handshake::{Handshake, SynOptions, SynTimer};
use super::memory::Account;
use super::segment::{Header, Segment};
use super::table::{Entry, HalfOpen, Kind, Table};
use super::wakeups::Wakeups;
use super::{Path, Socket, Stack};
use crate::options::Marks;

/// The SYN-ACK is repeated this often, and given up on after 63 s, as in Linux.
const MAX_TIMEOUTS: u8 = 5;

pub(super) struct Arrived<'a> {
    pub(super) now: Instant,
    pub(super) path: Path,
    /// Whom its frame was for.
    pub(super) mac: Mac,
    pub(super) segment: &'a Segment<'a>,
}

/// What becomes of a segment.
pub(super) enum Outcome {
    Deliver(Arc<Socket>),
    Answer(Header, Marks),
    Ignore,
}

fn refuse(segment: &Segment<'_>) -> Outcome {
    segment.reset_reply().map_or(Outcome::Ignore, |reset| {
        Outcome::Answer(reset, Marks::default())
    })
}

/// Keeps a handshake until its SYN-ACK is next due.
fn remember(table: &mut Table, Path { interface, tuple }: Path, handshake: Handshake) {
    let half = Box::new(HalfOpen {
        interface,
        handshake,
    });
    table.insert(tuple, Entry::HalfOpen(half), handshake.timer.deadline());
}

impl Stack {
    pub(super) fn classify(&self, arrived: &Arrived<'_>, wakeups: &mut Wakeups) -> Outcome {
        let Arrived { path, segment, .. } = arrived;
        let shard = self.shard_of(&path.tuple);
        let table = &mut *shard.table.lock();
        match table.get_mut(&path.tuple) {
            Some(Entry::Open(socket)) => Outcome::Deliver(Arc::clone(socket)),
            None if !shard.wire.lock().is_for_us(path, arrived.mac) => Outcome::Ignore,
            // If the peer has started over, it resets this handshake when it sees the old SYN-ACK.
            Some(Entry::HalfOpen(half)) if segment.header.control == TcpControl::Syn => {
                half.handshake.on_duplicate_syn(&segment.header);
                let handshake = half.handshake;
                self.syn_ack(table, path, &handshake)
            }
            Some(Entry::HalfOpen(half)) => {
                let handshake = half.handshake;
                self.confirm(table, arrived, &handshake, wakeups)
            }
            Some(&mut Entry::Ended(record))
                if segment.is_initial_syn() && record.may_be_reopened_by(&segment.header) =>
            {
                self.begin(table, arrived, Some(record))
            }
            Some(&mut Entry::Ended(record)) if record.time_wait => {
                time_wait(table, arrived, record)
            }
            _ if segment.is_initial_syn() => self.begin(table, arrived, None),
            _ => self.redeem(table, arrived, wakeups),
        }
    }

    fn offer(&self, now: Instant, path: &Path, start: TcpSeqNumber) -> Option<SynOptions> {
        let mss = self.shard_of(&path.tuple).wire.lock().mss(path)?;
        let timestamp = self.first_timestamp(now, &path.tuple);
        Some(SynOptions::local(
            start,
            timestamp,
            mss,
            self.limits.max_window,
        ))
    }

    /// Answers a SYN. One that finds the listener's queue full is ignored, so that the peer tries again.
    fn begin(
        &self,
        table: &mut Table,
        arrived: &Arrived<'_>,
        before: Option<TimeWaitRecord>,
    ) -> Outcome {
        let &Arrived {
            now, path, segment, ..
        } = arrived;
        match table.listener(&path) {
            None => return refuse(segment),
            Some(listener) if !listener.has_room() => return Outcome::Ignore,
            Some(_) => {}
        }
        let remote = SynOptions::from_syn(&segment.header, path.tuple.local.is_ipv4());
        let has_room = table.count(Kind::HalfOpen) < self.limits.backlog;
        let start = match has_room {
            true => self.first_sequence_number(now, &path.tuple, before),
            false => table.cookies.make(now, &path.tuple, &remote),
        };
        let Some(local) = self.offer(now, &path, start) else {
            return Outcome::Ignore;
        };
        let handshake = Handshake {
            local,
            remote,
            timer: SynTimer::started(now),
        };
        if has_room {
            remember(table, path, handshake);
        } else {
            table.remove(path.tuple);
        }
        self.syn_ack(table, &path, &handshake)
    }

    /// It has the window and the marks that the listener's options ask for.
    fn syn_ack(&self, table: &Table, path: &Path, handshake: &Handshake) -> Outcome {
        let options = table.listener(path).map(|listener| listener.options());
        let options = options.unwrap_or_default();
        let window = options.window(self.limits.max_window);
        Outcome::Answer(handshake.syn_ack(window), options.marks)
    }

    /// Repeats a SYN-ACK that has drawn no answer, or gives up.
    pub(super) fn repeat_syn_ack(
        &self,
        now: Instant,
        table: &mut Table,
        path: Path,
        mut handshake: Handshake,
    ) {
        if !handshake.timer.on_timeout(now, MAX_TIMEOUTS) {
            return table.remove(path.tuple);
        }
        remember(table, path, handshake);
        if let Outcome::Answer(header, marks) = self.syn_ack(table, &path, &handshake) {
            self.shard_of(&path.tuple)
                .wire
                .lock()
                .send_header(now, &path, marks, &header);
        }
    }

    /// Takes what follows our SYN-ACK (RFC 9293 §3.10.7.4).
    fn confirm(
        &self,
        table: &mut Table,
        arrived: &Arrived<'_>,
        handshake: &Handshake,
        wakeups: &mut Wakeups,
    ) -> Outcome {
        let header = &arrived.segment.header;
        match (header.control, header.ack_number) {
            (TcpControl::Rst, _) if header.seq_number == handshake.remote.isn + 1 => {
                table.remove(arrived.path.tuple);
                Outcome::Ignore
            }
            (TcpControl::Rst, _) | (_, None) => Outcome::Ignore,
            (_, Some(number)) if number != handshake.local.isn + 1 => refuse(arrived.segment),
            _ if handshake.is_in_window(header.seq_number) => {
                self.establish(table, arrived, handshake, wakeups)
            }
            _ => Outcome::Ignore,
        }
    }

    /// Takes a segment that belongs to nothing that we remember, unless it returns a cookie.
    fn redeem(&self, table: &mut Table, arrived: &Arrived<'_>, wakeups: &mut Wakeups) -> Outcome {
        let &Arrived {
            now, path, segment, ..
        } = arrived;
        if matches!(segment.header.control, TcpControl::Syn | TcpControl::Rst)
            || table.listener(&path).is_none()
        {
            return refuse(segment);
        }
        let handshake = table
            .cookies
            .check(now, &path.tuple, &segment.header)
            .and_then(|(start, remote)| {
                Some(Handshake {
                    local: self.offer(now, &path, start)?,
                    remote,
                    timer: SynTimer::UNKNOWN,
                })
            });
        match handshake {
            Some(handshake) => self.establish(table, arrived, &handshake, wakeups),
            // Only a stream's first segment can return the cookie, and that may be yet to come again.
            None if segment.sequence_len() > 0 && table.cookies.are_in_use(now) => Outcome::Ignore,
            None => refuse(segment),
        }
    }

    fn establish(
        &self,
        table: &mut Table,
        arrived: &Arrived<'_>,
        handshake: &Handshake,
        wakeups: &mut Wakeups,
    ) -> Outcome {
        let &Arrived {
            now, path, segment, ..
        } = arrived;
        let Some(listener) = table.listener(&path).cloned() else {
            table.remove(path.tuple);
            return refuse(segment);
        };
        // Without room it stays as it is, and our next SYN-ACK or the peer's data brings it back.
        let Some(account) = listener
            .has_room()
            .then(|| Account::open(&self.memory))
            .flatten()
        else {
            return Outcome::Ignore;
        };
        let connection = Connection::accept(
            &mut self.egress(now, &path),
            account,
            listener.options(),
            handshake,
            &segment.header,
        );
        let socket = Socket::new(path, connection, false);
        table.insert(path.tuple, Entry::Open(Arc::clone(&socket)), None);
        listener.push(Arc::clone(&socket), wakeups);
        Outcome::Deliver(socket)
    }
}

fn time_wait(table: &mut Table, arrived: &Arrived<'_>, record: TimeWaitRecord) -> Outcome {
    let header = &arrived.segment.header;
    if header.control == TcpControl::Rst
        && header.seq_number == record.rcv_nxt
        && !record.is_old(header)
    {
        table.remove(arrived.path.tuple);
    }
    // Answering a bare acknowledgement would have two ends in TIME-WAIT answer each other for ever.
    if header.control == TcpControl::Rst || arrived.segment.sequence_len() == 0 {
        return Outcome::Ignore;
    }
    let answer = record.header(TcpControl::None, record.snd_nxt);
    Outcome::Answer(answer, Marks::default())
}
