//! Moves connections that a closing listener has not accepted to the port's other listeners. A stack
//! sends a handover signal for each, and returns the segments that were already on their way to it.

use usnet_packet::signal::SWITCH_MAC;
use usnet_packet::{Frame, Ip, Tuple};

use super::context::is_syn;
use crate::switch::connections::Connections;
use crate::switch::parking::{self, Parking};
use crate::switch::table::Slot;
use crate::switch::topology::Topology;
use crate::switch::verdict::OrDrop;
use crate::switch::{
    Arrival, DropReason, EndpointId, ForwardReason, Holder, Link, Seconds, Verdict,
};

/// Two leaving stacks pass a connection back and forth. After this many moves it waits for a release.
const MAX_MOVES: u8 = 16;
/// How long the new owner has to send on a connection before the peer is reset.
const ADOPTION_TIMEOUT: Seconds = 5;

pub(crate) struct Handover<'a> {
    /// Its link is the leaving endpoint, or the wire for a frame that was parked.
    pub(crate) at: Arrival,
    pub(crate) topology: &'a Topology,
    pub(crate) connections: &'a mut Connections,
    pub(crate) parking: &'a mut Parking,
}

impl Handover<'_> {
    /// Passes a handover signal on to another stack of the same user, or parks it, or else resets the
    /// connection.
    pub(crate) fn signal(self, tuple: &Tuple, frame: &Frame) -> OrDrop {
        let (at, topology) = (self.at, self.topology);
        let slot = (self.connections.find(tuple, at.now)).ok_or(DropReason::Unsolicited)?;
        let connection = self.connections.table[slot];
        let may_move = match at.from {
            Link::Endpoint(sender) => self.owner(slot) == Some(sender),
            _ => connection.is_parked(),
        };
        if !may_move {
            return Err(DropReason::Spoofed);
        }
        let is_heir = |link| {
            matches!(link, Link::Endpoint(id)
                if topology[id].rights.stack().is_some_and(|it| it.user == connection.user))
        };
        let successor = topology.successor(at, tuple, is_heir);
        if let Some(to @ Link::Endpoint(id)) = successor.filter(|_| !self.is_circling(slot, tuple))
        {
            self.connections.assign(slot, id, topology);
            self.connections
                .await_adoption(slot, at.now + ADOPTION_TIMEOUT);
            return Ok(self.topology.forward(to, tuple, ForwardReason::Handover));
        }
        let (port, user) = (tuple.local_port, connection.user);
        if self.expects_listener(tuple) && self.parking.park(at, port, user, frame).is_ok() {
            self.connections.park(slot, at.now + parking::TIMEOUT);
            return Ok(Verdict::Parked);
        }
        self.connections.abort(slot, at.now);
        Err(DropReason::Unsolicited)
    }

    /// Decides on a peer's segment that `sender` has returned. If nobody else wants it, it goes back
    /// unchanged, and the sender answers it with a RST.
    pub(super) fn returned(self, sender: EndpointId, ip: &Ip, frame: &mut Frame) -> OrDrop {
        let (at, topology, tuple) = (self.at, self.topology, ip.inbound());
        let slot = self.connections.find(&tuple, at.now);
        let is_users =
            |&slot: &Slot| self.connections.table[slot].user == topology.user_of(at.from);
        let slot = (slot.filter(is_users).filter(|_| ip.tcp(frame).is_some()))
            .ok_or(DropReason::Spoofed)?;
        let connection = self.connections.table[slot];
        let &mac = topology[at.interface]
            .host_macs
            .first()
            .ok_or(DropReason::LinkError)?;
        if connection.is_parked() && !is_syn(ip) {
            frame[..6].copy_from_slice(&mac);
            ip.validate(frame)?;
            return self
                .parking
                .park(at, tuple.local_port, connection.user, frame);
        }
        let owner = self.owner(slot).ok_or(DropReason::Unsolicited)?;
        let is_new = is_syn(ip) && connection.was_begun_by_peer();
        let is_circling = self.is_circling(slot, &tuple);
        let to = match topology.successor(at, &tuple, |it| {
            it == Link::Kernel || (!is_circling && it != Link::Relay)
        }) {
            _ if owner != sender => Link::Endpoint(owner),
            _ if !is_new => at.from,
            Some(to @ Link::Endpoint(id)) => {
                self.connections.table[slot].reopen(at.now);
                self.connections.assign(slot, id, topology);
                to
            }
            None if !self.expects_listener(&tuple) => at.from,
            // Without its entry the SYN would lose its NAT, so the peer must send it again.
            _ if connection.is_translated => return Err(DropReason::Unsolicited),
            kernel => {
                self.connections.remove(slot);
                frame[..6].copy_from_slice(&mac);
                ip.validate(frame)?;
                if kernel.is_none() {
                    return self
                        .parking
                        .park(at, tuple.local_port, connection.user, frame);
                }
                (topology.kernel_enabled.then_some(Link::Kernel)).ok_or(DropReason::NoKernel)?
            }
        };
        frame[..6].copy_from_slice(if to == at.from { &SWITCH_MAC } else { &mac });
        Ok(self.topology.forward(to, &tuple, ForwardReason::Handover))
    }

    fn owner(&self, slot: Slot) -> Option<EndpointId> {
        self.connections
            .owner(slot, self.topology, self.at.interface)
    }

    /// The sender's claim on the tuple's port, if it has not released that yet.
    fn own_claim(&self, tuple: &Tuple) -> Option<Holder> {
        (self.topology.claim_for(self.at.interface, tuple))?.held_by(self.at.from)
    }

    /// Only a sender that still has its claim can get the connection back.
    fn is_circling(&self, slot: Slot, tuple: &Tuple) -> bool {
        self.connections.table[slot].moves >= MAX_MOVES && self.own_claim(tuple).is_some()
    }

    /// Whether another process may be about to claim the port. While the leaver still has its shared
    /// claim, that is not [settled](crate::switch::Switch::settle_port).
    fn expects_listener(&self, tuple: &Tuple) -> bool {
        let (at, own) = (self.at, self.own_claim(tuple));
        !self.topology.is_open_to_kernel(at.interface, tuple)
            && (own.is_some_and(|it| it.is_shared() && it.has_shadow)
                || self.parking.expected(at, tuple).is_some())
    }
}
