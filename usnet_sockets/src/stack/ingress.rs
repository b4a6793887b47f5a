//! Takes each arriving frame to its connection, or answers for a tuple that has none.

use std::sync::Arc;

use smoltcp::time::Instant;
use smoltcp::wire::{TcpControl, TcpRepr};
use usnet_devices::packet::{Content, ETHERNET_HEADER_LEN, Mac, Packet, Transport, is_peer};
use usnet_devices::queue::Batch;
use usnet_devices::{Frame, Pool};

use super::connection::{Connection, Remains};
use super::handshake::Handshake;
use super::table::{Entry, Kind, Table};
use super::wakeups::Wakeups;
use super::wire::DHCP_PORT;
use super::{Path, Socket, Stack, segment};

/// What becomes of a segment.
enum Outcome {
    Deliver(Arc<Socket>),
    Answer(TcpRepr<'static>),
    Ignore,
}

fn refuse(segment: &TcpRepr<'_>) -> Outcome {
    segment::reset(segment).map_or(Outcome::Ignore, Outcome::Answer)
}

impl Stack {
    /// Takes a batch of frames from one interface. Each connection answers once for all of them,
    /// and each waiter is woken once.
    pub(crate) fn handle_frames(
        &self,
        now: Instant,
        interface: u32,
        batch: &mut Batch,
        pool: &mut Pool,
    ) {
        let mut wakeups = Wakeups::default();
        let mut touched = Vec::with_capacity(batch.len());
        for mut frame in batch.drain() {
            if let Some(socket) = self.handle_frame(now, interface, &mut frame, &mut wakeups)
                && !touched
                    .iter()
                    .rev()
                    .any(|other| Arc::ptr_eq(other, &socket))
            {
                touched.push(socket);
            }
            pool.recycle(frame);
        }
        for socket in touched {
            self.settle(now, &socket, &mut socket.state.lock(), &mut wakeups);
        }
        self.flush(now, &mut wakeups);
    }

    fn handle_frame(
        &self,
        now: Instant,
        interface: u32,
        frame: &mut Frame,
        wakeups: &mut Wakeups,
    ) -> Option<Arc<Socket>> {
        let parsed = Packet::parse(frame).ok()?;
        let ip = match parsed.content {
            Content::Ip(ip) if !ip.checksum_holds(frame) => return None,
            Content::Ip(ip) if matches!(ip.transport, Transport::Tcp(_)) => ip,
            Content::Ip(ip)
                if (ip.transport, ip.destination_port) != (Transport::Udp, DHCP_PORT)
                    || ip.source.is_ipv6()
                    || !is_peer(ip.source) =>
            {
                return None;
            }
            _ => {
                self.wire.lock().hear(now, interface, &parsed, frame);
                return None;
            }
        };
        let path = Path {
            interface,
            tuple: ip.inbound(),
        };
        let packet = &mut frame[ETHERNET_HEADER_LEN..ip.segment().end];
        let segment = segment::read(&path.tuple, packet)?;
        let outcome = self.classify(now, path, parsed.destination_mac, &segment, wakeups);
        match outcome {
            Outcome::Deliver(socket) => {
                let header = TcpRepr {
                    payload: &[],
                    ..segment
                };
                socket
                    .state
                    .lock()
                    .connection
                    .receive(now, &header, packet, &self.wire);
                return Some(socket);
            }
            Outcome::Answer(answer) => self.wire.lock().send_segment(now, &path, &answer),
            Outcome::Ignore => {}
        }
        None
    }

    fn classify(
        &self,
        now: Instant,
        path: Path,
        mac: Mac,
        segment: &TcpRepr<'_>,
        wakeups: &mut Wakeups,
    ) -> Outcome {
        let table = &mut *self.table.lock();
        let opens = segment.control == TcpControl::Syn && segment.ack_number.is_none();
        match table.get(&path.tuple).cloned() {
            Some(Entry::Open(socket)) => Outcome::Deliver(socket),
            None if !self.wire.lock().is_for_us(&path, mac) => Outcome::Ignore,
            Some(Entry::HalfOpen(handshake))
                if opens && segment.seq_number == handshake.peer_start =>
            {
                Outcome::Answer(handshake.syn_ack(self.limits.buffer_len))
            }
            Some(Entry::HalfOpen(handshake)) => {
                self.confirm(now, table, path, &handshake, segment, wakeups)
            }
            // A SYN beyond the old connection's numbers may start a new one (RFC 1122 §4.2.2.13).
            Some(Entry::Ended(remains)) if opens && segment.seq_number > remains.received => {
                self.begin(now, table, path, segment, Some(remains))
            }
            Some(Entry::Ended(remains)) if remains.time_wait => {
                time_wait(table, path, remains, segment)
            }
            _ if opens => self.begin(now, table, path, segment, None),
            _ => refuse(segment),
        }
    }

    /// Answers a SYN. One that finds no room is ignored, so that the peer tries again.
    fn begin(
        &self,
        now: Instant,
        table: &mut Table,
        path: Path,
        syn: &TcpRepr<'_>,
        before: Option<Remains>,
    ) -> Outcome {
        let Some(listener) = table.listener(&path.tuple) else {
            return refuse(syn);
        };
        let has_room = listener.has_room(self.limits.backlog) && table.has_room(Kind::HalfOpen);
        let Some(mss) = self.wire.lock().mss(&path).filter(|_| has_room) else {
            return Outcome::Ignore;
        };
        let handshake = Handshake::new(
            path.interface,
            syn,
            self.first_sequence_number(now, &path.tuple, before),
            mss,
        );
        table.insert(
            path.tuple,
            Entry::HalfOpen(handshake),
            Some(handshake.deadline(now)),
        );
        Outcome::Answer(handshake.syn_ack(self.limits.buffer_len))
    }

    /// Takes what follows our SYN-ACK (RFC 9293 §3.10.7.4).
    fn confirm(
        &self,
        now: Instant,
        table: &mut Table,
        path: Path,
        handshake: &Handshake,
        segment: &TcpRepr<'_>,
        wakeups: &mut Wakeups,
    ) -> Outcome {
        match (segment.control, segment.ack_number) {
            (TcpControl::Rst, _) => {
                if segment.seq_number == handshake.peer_start + 1 {
                    table.remove(path.tuple);
                }
                return Outcome::Ignore;
            }
            // The peer has started over. It resets this handshake when it sees the old SYN-ACK.
            (TcpControl::Syn, _) => {
                return Outcome::Answer(handshake.syn_ack(self.limits.buffer_len));
            }
            (_, None) => return Outcome::Ignore,
            (_, Some(acknowledged)) if acknowledged != handshake.our_start + 1 => {
                return refuse(segment);
            }
            _ => {}
        }
        let Some(listener) = table.listener(&path.tuple).cloned() else {
            table.remove(path.tuple);
            return refuse(segment);
        };
        // Without room it stays half open, and our next SYN-ACK draws another acknowledgement.
        if !handshake.in_window(segment.seq_number)
            || !listener.has_room(self.limits.backlog)
            || !table.has_room(Kind::Open)
        {
            return Outcome::Ignore;
        }
        let socket = Socket::new(
            path,
            Connection::accept(
                self.take_buffers(),
                path,
                handshake,
                segment.window_len,
                now,
            ),
            false,
        );
        table.insert(path.tuple, Entry::Open(Arc::clone(&socket)), None);
        listener.push(Arc::clone(&socket), wakeups);
        Outcome::Deliver(socket)
    }
}

fn time_wait(table: &mut Table, path: Path, remains: Remains, segment: &TcpRepr<'_>) -> Outcome {
    if segment.control == TcpControl::Rst && segment.seq_number == remains.received {
        table.remove(path.tuple);
    }
    // Answering a bare acknowledgement would have two ends in TIME-WAIT answer each other for ever.
    if segment.control == TcpControl::Rst || segment.segment_len() == 0 {
        return Outcome::Ignore;
    }
    Outcome::Answer(segment::bare(
        TcpControl::None,
        remains.sent,
        Some(remains.received),
    ))
}
