//! The kernel's flows: learned from what it sends, and the only way for a packet to reach it.

use std::collections::HashMap;

use usnet_devices::packet::{TcpFlags, Transport, Tuple};

use super::Seconds;

/// The most flows on one interface.
pub(super) const MAX_FLOWS: usize = 262_144;

/// How long a flow outlives its last packet. These are Linux conntrack's defaults.
const TCP_ESTABLISHED: Seconds = 5 * 24 * 3600;
const TCP_TRANSIENT: Seconds = 120;
const UDP_ANSWERED: Seconds = 120;
const DATAGRAM: Seconds = 30;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Flow {
    expires: Seconds,
    answered: bool,
    /// Whether the kernel, and the peer, have said that they are done.
    finished: [bool; 2],
}

/// Who sent a packet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sender {
    Kernel,
    Peer,
}

impl Flow {
    /// Whether its tuple may go to a new TCP connection.
    pub(super) fn is_over(&self) -> bool {
        !self.answered || self.finished == [true; 2]
    }

    pub(super) fn note(&mut self, sender: Sender, transport: Transport, now: Seconds) {
        if let Transport::Tcp(flags) = transport {
            if flags.opens() {
                *self = Self::default();
            } else if flags.has(TcpFlags::RST) {
                self.finished = [true; 2];
            } else if flags.has(TcpFlags::FIN) {
                self.finished[sender as usize] = true;
            }
        }
        self.answered |= sender == Sender::Peer;
        self.expires = now.saturating_add(match transport {
            Transport::Tcp(_) if self.is_over() => TCP_TRANSIENT,
            Transport::Tcp(_) => TCP_ESTABLISHED,
            Transport::Udp if self.answered => UDP_ANSWERED,
            _ => DATAGRAM,
        });
    }
}

/// The table's hash is SipHash with a random key, so a peer cannot aim at it.
#[derive(Debug, Default)]
pub(super) struct Flows(HashMap<Tuple, Flow>);

impl Flows {
    #[inline]
    pub(super) fn find(&mut self, tuple: &Tuple, now: Seconds) -> Option<&mut Flow> {
        self.0.get_mut(tuple).filter(|flow| flow.expires > now)
    }

    /// Notes a packet that the kernel sends. `false` if it needs a flow and there is no room.
    pub(super) fn learn(&mut self, tuple: Tuple, transport: Transport, now: Seconds) -> bool {
        if let Some(flow) = self.find(&tuple, now) {
            flow.note(Sender::Kernel, transport, now);
            return true;
        }
        // A reset expects no answer.
        if matches!(transport, Transport::Tcp(flags) if flags.has(TcpFlags::RST)) {
            return true;
        }
        if self.0.len() >= MAX_FLOWS && !self.0.contains_key(&tuple) {
            return false;
        }
        let mut flow = Flow::default();
        flow.note(Sender::Kernel, transport, now);
        self.0.insert(tuple, flow);
        true
    }

    pub(super) fn remove(&mut self, tuple: &Tuple) {
        self.0.remove(tuple);
    }

    pub(super) fn expire(&mut self, now: Seconds) {
        self.0.retain(|_, flow| flow.expires > now);
    }

    pub(super) fn count(&self) -> usize {
        self.0.len()
    }
}
