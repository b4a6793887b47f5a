//! Takes each arriving frame to its connection or its UDP port, if it has one.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use smoltcp::time::Instant;
use smoltcp::wire::TcpSeqNumber;
use usnet_packet::Batch;
use usnet_packet::{
    Content, IcmpError, Packet, ReassemblyOutcome, Transport, ip_header_len, is_peer, protocol,
};
use usnet_packet::{Frame, Pool, offload};

use super::passive::{Arrived, Outcome};
use super::segment::Segment;
use super::shard::Used;
use super::wakeups::Wakeups;
use super::wire::DHCP_PORT;
use super::{Path, Socket, Stack};

impl Stack {
    /// Takes a batch of frames from one interface. Each connection answers once for all of them,
    /// unless they show loss, and each waiter is woken once.
    pub(crate) fn handle_frames(
        &self,
        now: Instant,
        interface: u32,
        batch: &mut Batch,
        pool: &mut Pool,
    ) {
        let (mut wakeups, mut used) = (Wakeups::default(), Used::default());
        let mut touched = Vec::with_capacity(batch.len());
        offload::merge(batch, pool, |mut frame, pool| {
            // A panic before the frame has reached a connection costs only the frame.
            let handle = AssertUnwindSafe(|| {
                self.handle_frame(now, interface, &mut frame, pool, &mut used, &mut wakeups)
            });
            if let Ok(Some(socket)) = panic::catch_unwind(handle)
                && !touched
                    .iter()
                    .rev()
                    .any(|other| Arc::ptr_eq(other, &socket))
            {
                touched.push(socket);
            }
            pool.recycle(frame);
        });
        for socket in touched {
            self.settle(now, &socket, &mut socket.state.lock(), &mut wakeups);
        }
        for shard in self.shards.iter().filter(|shard| used.has(shard)) {
            shard.flush(now, &mut wakeups);
        }
    }

    fn handle_frame(
        &self,
        now: Instant,
        interface: u32,
        frame: &mut Frame,
        pool: &mut Pool,
        used: &mut Used,
        wakeups: &mut Wakeups,
    ) -> Option<Arc<Socket>> {
        let mut parsed = Packet::parse(frame).ok()?;
        if let Content::Fragment(fragment) = parsed.content {
            let seconds = now.secs() as u32;
            let progress =
                self.fragments
                    .lock()
                    .add(interface as u16, &fragment, frame, seconds, pool);
            let ReassemblyOutcome::Whole(whole) = progress else {
                return None;
            };
            pool.recycle(std::mem::replace(frame, whole));
            // No fragment holds another, or neighbour discovery (RFC 6980 §5).
            parsed = Packet::parse(frame)
                .ok()
                .filter(|whole| matches!(whole.content, Content::Ip(_)))?;
        }
        let ip = match parsed.content {
            Content::Ip(ip) if !ip.has_valid_checksum(frame) => return None,
            Content::Ip(ip) if matches!(ip.transport, Transport::Tcp(_)) => ip,
            Content::Ip(ip) if ip.transport == Transport::Udp => {
                if ip.destination_port == DHCP_PORT && ip.source.is_ipv4() && is_peer(ip.source) {
                    used.note(self.first())
                        .wire
                        .lock()
                        .hear(now, interface, &parsed, frame);
                }
                used.note(self.shard_of(&ip.inbound()));
                self.handle_datagram(now, interface, (&parsed, &ip), frame, wakeups);
                return None;
            }
            Content::Ip(ip) if ip.is_membership_query(frame) => {
                used.note(self.first())
                    .wire
                    .lock()
                    .answer_query(now, interface, ip.destination);
                return None;
            }
            Content::Ip(ip) => {
                let complaint = ip.icmp_error(frame)?;
                if complaint.tuple.protocol == protocol::UDP {
                    self.handle_udp_complaint(now, interface, &complaint, wakeups);
                    return None;
                }
                used.note(self.shard_of(&complaint.tuple));
                return self.handle_complaint(now, &complaint);
            }
            Content::Neighbour(_) => {
                for shard in &self.shards {
                    used.note(shard)
                        .wire
                        .lock()
                        .hear(now, interface, &parsed, frame);
                }
                return None;
            }
            Content::Fragment(_) | Content::Eapol => return None,
        };
        let path = Path {
            interface,
            tuple: ip.inbound(),
        };
        let start = ip.segment().start - ip_header_len(ip.source);
        let segment = Segment::parse(&path.tuple, &mut frame[start..ip.segment().end])?;
        let arrived = Arrived {
            now,
            path,
            mac: parsed.destination_mac,
            segment: &segment,
        };
        let shard = used.note(self.shard_of(&path.tuple));
        let mut outcome = self.classify(&arrived, wakeups);
        if let Outcome::Deliver(socket) = &outcome
            && segment.is_initial_syn()
        {
            // This batch may have ended it.
            self.settle(now, socket, &mut socket.state.lock(), wakeups);
            outcome = self.classify(&arrived, wakeups);
        }
        match outcome {
            Outcome::Deliver(socket) => {
                let egress = &mut self.egress(now, &socket.path);
                socket.state.lock().connection.receive(egress, segment);
                return Some(socket);
            }
            Outcome::Answer(answer, marks) => {
                shard.wire.lock().send_header(now, &path, marks, &answer)
            }
            Outcome::Ignore => {}
        }
        None
    }

    fn handle_complaint(&self, now: Instant, complaint: &IcmpError) -> Option<Arc<Socket>> {
        let socket = self
            .shard_of(&complaint.tuple)
            .table
            .lock()
            .socket(&complaint.tuple)?;
        let (egress, sequence) = (
            &mut self.egress(now, &socket.path),
            TcpSeqNumber(complaint.sequence as i32),
        );
        socket
            .state
            .lock()
            .connection
            .on_icmp_error(egress, sequence, complaint.kind);
        Some(socket)
    }
}
