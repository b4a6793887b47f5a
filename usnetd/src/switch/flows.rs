//! Flows: learned from what a stack sends without a claim, so that it gets the answers.

use std::collections::HashMap;

use usnet_devices::packet::{TcpFlags, Transport, Tuple};

use super::{Link, Seconds};

/// The most flows on one interface. Endpoints get new ones only while half of that is free.
pub(super) const MAX_FLOWS: usize = 262_144;

/// How long a flow outlives its last packet. But for the second, these are conntrack's defaults.
const TCP_ESTABLISHED: Seconds = 5 * 24 * 3600;
const TCP_HALF_CLOSED: Seconds = 3600;
const TCP_TRANSIENT: Seconds = 120;
const UDP_ANSWERED: Seconds = 120;
const DATAGRAM: Seconds = 30;

#[derive(Clone, Copy, Debug)]
pub(super) struct Flow {
    pub(super) owner: Link,
    expires: Seconds,
    answered: bool,
    /// Whether the owner, and the peer, have said that they are done.
    finished: [bool; 2],
}

/// Who sent a packet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sender {
    Owner,
    Peer,
}

impl Flow {
    fn new(owner: Link) -> Self {
        Self {
            owner,
            expires: 0,
            answered: false,
            finished: [false; 2],
        }
    }

    /// Whether its tuple may go to a new TCP connection.
    pub(super) fn is_over(&self) -> bool {
        !self.answered || self.is_closed()
    }

    pub(super) fn is_closed(&self) -> bool {
        self.finished == [true; 2]
    }

    pub(super) fn note(&mut self, sender: Sender, transport: Transport, now: Seconds) {
        if let Transport::Tcp(flags) = transport {
            if flags.opens() {
                *self = Self::new(self.owner);
            } else if flags.has(TcpFlags::RST) {
                self.finished = [true; 2];
            } else if flags.has(TcpFlags::FIN) {
                self.finished[sender as usize] = true;
            }
        }
        self.answered |= sender == Sender::Peer;
        self.expires = now.saturating_add(match transport {
            Transport::Tcp(_) if self.is_over() => TCP_TRANSIENT,
            Transport::Tcp(_) if self.finished[Sender::Owner as usize] => TCP_HALF_CLOSED,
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

    /// Starts a flow, if the packet expects an answer. `false` if there is no room for it.
    pub(super) fn learn(
        &mut self,
        tuple: Tuple,
        owner: Link,
        transport: Transport,
        now: Seconds,
    ) -> bool {
        match transport {
            Transport::Tcp(flags) if !flags.has(TcpFlags::RST) => {}
            Transport::Udp | Transport::EchoRequest => {}
            _ => return true,
        }
        if self.0.len()
            >= if owner == Link::Host {
                MAX_FLOWS
            } else {
                MAX_FLOWS / 2
            }
            && !self.0.contains_key(&tuple)
        {
            return false;
        }
        let mut flow = Flow::new(owner);
        flow.note(Sender::Owner, transport, now);
        self.0.insert(tuple, flow);
        true
    }

    pub(super) fn remove(&mut self, tuple: &Tuple) {
        self.0.remove(tuple);
    }

    pub(super) fn remove_all(&mut self, owner: Link) {
        self.0.retain(|_, flow| flow.owner != owner);
    }

    pub(super) fn expire(&mut self, now: Seconds) {
        self.0.retain(|_, flow| flow.expires > now);
    }

    pub(super) fn tuples(&self) -> impl ExactSizeIterator<Item = &Tuple> {
        self.0.keys()
    }
}
