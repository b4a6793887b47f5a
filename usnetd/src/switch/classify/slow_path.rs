//! The order of the steps for any frame: parse, pick the worker, reassemble, undo NAT, apply the
//! rules for the frame's source, and rewrite or replace the frame as they decide.

use usnet_packet::probe::ProbeResult;
use usnet_packet::{Content, Fragment, Frame, Ip, Offload, Packet, Pool, ReassemblyOutcome};
use usnet_packet::{answer, is_group, nat};

use super::context::{Arrival, Context, Decision};
use super::deliver::deliver;
use super::from_kernel::unparsable;
use super::{Flooder, Fragments, Responder, Services};
use super::{anti_spoof, fragments, from_endpoint, from_kernel, from_wire, services};
use crate::switch::flows::Flows;
use crate::switch::rate_limit::{UserLimits, Work};
use crate::switch::topology::Topology;
use crate::switch::workers::Worker;
use crate::switch::{Direction, DropReason, FirewallQuery, ForwardReason, Link, Verdict};

type Outcome = Result<Verdict, DropReason>;

/// Borrows the switch's tables for one frame, and gives each step those that it needs.
pub(crate) struct SlowPath<'a> {
    pub(crate) at: Arrival,
    pub(crate) worker: &'a Worker,
    pub(crate) topology: &'a mut Topology,
    pub(crate) flows: &'a mut Flows,
    pub(crate) services: Services<'a>,
    pub(crate) fragments: &'a mut Fragments,
    pub(crate) flooder: &'a mut Flooder,
    pub(crate) responder: &'a mut Responder,
    pub(crate) limits: &'a mut UserLimits,
    pub(crate) pool: &'a mut Pool,
}

impl SlowPath<'_> {
    #[inline]
    pub(crate) fn classify(&mut self, frame: &mut Frame) -> Outcome {
        let from = self.at.from;
        match Packet::parse(frame) {
            Ok(packet) if let Some(verdict) = self.probe_result(&packet, frame) => Ok(verdict),
            _ if from == Link::Host && !self.topology.has_kernel() => Err(DropReason::NoKernel),
            // Another worker has reassembled it and handed it off.
            _ if matches!(frame.offload, Offload::Reassembled { .. }) => self.reassembled(frame),
            Ok(packet) if let Some(worker) = self.worker.hand_off(from, &packet, frame) => {
                Ok(Verdict::HandOff(worker))
            }
            Ok(packet) => match &packet.content {
                Content::Fragment(fragment) => self.fragment(fragment, frame),
                _ => self.undo_nat_and_apply_rules(&packet, frame),
            },
            Err(error) => unparsable(from, error.into()),
        }
    }

    /// Recognises a probe coming out of the kernel, or the kernel's reaction to one.
    #[inline]
    fn probe_result(&self, packet: &Packet, frame: &Frame) -> Option<Verdict> {
        let (Link::Host, Content::Ip(ip)) = (self.at.from, &packet.content) else {
            return None;
        };
        let result = ProbeResult::of(ip.source, ip.destination, ip.protocol, &frame[ip.segment()])?;
        Some(match self.worker.sender_of(&result) {
            worker if worker == self.worker.index => Verdict::ProbeResult(result),
            worker => Verdict::HandOff(worker),
        })
    }

    #[cold]
    fn fragment(&mut self, fragment: &Fragment, frame: &mut Frame) -> Outcome {
        match self.fragments.add(self.at, fragment, frame, self.pool) {
            ReassemblyOutcome::Waiting => Ok(Verdict::FragmentQueued),
            ReassemblyOutcome::Refused => Err(DropReason::BadFragment),
            ReassemblyOutcome::Whole(datagram) => {
                self.pool.recycle(std::mem::replace(frame, datagram));
                self.reassembled(frame)
            }
        }
    }

    #[cold]
    fn reassembled(&mut self, frame: &mut Frame) -> Outcome {
        let from = self.at.from;
        let packet = match Packet::parse(frame) {
            Ok(packet) => packet,
            Err(error) => return unparsable(from, error.into()),
        };
        // Fragments must not carry further fragments, or neighbour discovery (RFC 6980 §5).
        let Content::Ip(ip) = &packet.content else {
            return unparsable(from, DropReason::BadFragment);
        };
        if let Some(worker) = self.worker.hand_off(from, &packet, frame) {
            return Ok(Verdict::HandOff(worker));
        }
        let verdict = self.undo_nat_and_apply_rules(&packet, frame)?;
        let kernel_takes_whole = self.topology.host().accepts_oversized(ip.destination);
        fragments::set_fragment_size(frame, from, verdict, kernel_takes_whole);
        Ok(verdict)
    }

    /// Gives a packet from the wire the tuple that its endpoint knows, which may be another
    /// worker's.
    #[inline]
    fn undo_nat_and_apply_rules(&mut self, packet: &Packet, frame: &mut Frame) -> Outcome {
        if let (Link::Nic, Content::Ip(ip)) = (self.at.from, &packet.content)
            && let Some(tuple) = self.services.tuple_behind_nat(ip, frame, self.at.now)
        {
            nat::rewrite(frame, ip, &tuple.reversed())?;
            return match self.worker.hand_off_flow(tuple.symmetric_hash()) {
                Some(worker) => Ok(Verdict::HandOff(worker)),
                None => self.apply_rules(&Packet::parse(frame)?, frame),
            };
        }
        self.apply_rules(packet, frame)
    }

    #[inline]
    fn apply_rules(&mut self, packet: &Packet, frame: &mut Frame) -> Outcome {
        let at = self.at;
        if let Link::Endpoint(sender) = at.from {
            if let Some(count) = anti_spoof::check_offload(packet, frame)? {
                self.charge(Work::TinySegments, count)?;
            }
            anti_spoof::check_addresses(self.topology, sender, packet, frame)?;
        }
        match &packet.content {
            Content::Ip(ip) => self.ip_packet(packet, ip, frame),
            // A pending checksum or segmentation would change the frame after it was validated.
            _ if at.from == Link::Nic
                && matches!(frame.offload, Offload::Partial(_) | Offload::Segments(..)) =>
            {
                Err(DropReason::BadOffload)
            }
            Content::Neighbour(message) => {
                self.charge(Work::NeighbourMessages, 1)?;
                let verdict = self.flooder.neighbour(self.topology, at, message)?;
                self.charge_for(verdict, frame)
            }
            // EAPOL is only for the supplicant on the kernel's stack.
            _ if at.from != Link::Nic => unparsable(at.from, DropReason::Ethertype),
            _ if !self.topology.has_kernel() => Err(DropReason::NoKernel),
            _ => Ok(Verdict::unhashed(Link::Host, ForwardReason::LinkControl)),
        }
    }

    #[inline]
    fn ip_packet(&mut self, packet: &Packet, ip: &Ip, frame: &mut Frame) -> Outcome {
        let at = self.at;
        let is_dhcp_request =
            at.from == Link::Host && from_kernel::note_dhcp(self.topology, at, ip, frame);
        let cx = &Context {
            at,
            topology: self.topology,
            packet,
            ip,
            frame,
        };
        let (flows, services) = (&mut *self.flows, &mut self.services);
        let decision = match at.from {
            Link::Nic => Some(from_wire::classify(cx, flows, services, self.flooder)?),
            Link::Host if is_dhcp_request => None,
            Link::Host => from_kernel::check(cx, flows, services).map(|()| None)?,
            Link::Endpoint(sender) => from_endpoint::check(cx, sender, flows, services)?,
        };
        // A local stack's packet that has passed its checks goes by its destination MAC address.
        let mac = packet.destination_mac;
        let decision = match decision {
            Some(decision) => decision,
            None if is_group(mac) => Decision::Verdict(self.flooder.multicast(cx, services)?),
            None if cx.interface().is_local_mac(mac) => deliver(cx, flows, services)?,
            None => cx.forward(Link::Nic, ForwardReason::Outgoing),
        };
        match decision {
            Decision::Verdict(Verdict::Forward { to, .. }) if to == at.from => {
                Err(DropReason::Unsolicited)
            }
            // Redo the NAT: the rules must be asked about the port that the peer has sent to.
            Decision::Verdict(Verdict::AskFirewall(query))
                if at.from == Link::Nic
                    && let Some(tuple) = services.tuple_before_nat(ip, at.now) =>
            {
                nat::rewrite(frame, ip, &tuple.reversed())?;
                Ok(Verdict::AskFirewall(FirewallQuery { tuple, ..query }))
            }
            Decision::Verdict(verdict) => self.charge_for(verdict, frame),
            Decision::Translate(nat) => services::translate(frame, ip, nat),
            Decision::Unclaimed => {
                let (answer, verdict) = self.responder.answer(cx, self.pool)?;
                self.replace_with_answer(frame, ip, answer)?;
                Ok(verdict)
            }
            Decision::Orphaned => {
                let segment = ip.tcp(frame).ok_or(DropReason::Unsolicited)?;
                let reset = answer::reset(packet, ip, &segment, self.pool);
                self.replace_with_answer(frame, ip, reset)?;
                Ok(Verdict::Answer { refuses: true })
            }
        }
    }

    /// Applies NAT to the answer, so that it comes from the address and port that the peer used.
    fn replace_with_answer(
        &mut self,
        frame: &mut Frame,
        ip: &Ip,
        mut answer: Frame,
    ) -> Result<(), DropReason> {
        if let Some(wire) = self.services.translated_tuple(&ip.inbound())
            && let Content::Ip(answer_ip) = Packet::parse(&answer)?.content
        {
            nat::rewrite(&mut answer, &answer_ip, &wire)?;
        }
        self.pool.recycle(std::mem::replace(frame, answer));
        Ok(())
    }

    /// Counts the extra work of a verdict against the sender's limits.
    #[inline]
    fn charge_for(&mut self, verdict: Verdict, frame: &Frame) -> Outcome {
        match verdict {
            Verdict::Flood => {
                let copies = self.flooder.targets().len() - 1;
                self.charge(Work::Copies, copies * (1 + frame.len() / 128))?;
            }
            Verdict::AskFirewall(query) if query.direction == Direction::Outbound => {
                self.charge(Work::FirewallQueries, 1)?;
            }
            _ => {}
        }
        Ok(verdict)
    }

    fn charge(&mut self, work: Work, amount: usize) -> Result<(), DropReason> {
        let user = self.topology.user_of(self.at.from);
        self.limits.charge(user, work, amount, self.at.now)
    }
}
