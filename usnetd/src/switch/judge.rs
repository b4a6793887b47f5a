//! The first steps for every frame: parsing it, and waiting for the rest of its datagram.

use usnet_packet::probe::ProbeResult;
use usnet_packet::{Content, Fragment, Ip, Packet, ReassemblyOutcome, Transport, answer, nat};
use usnet_packet::{Frame, Offload, Pool};

use super::{
    Admission, DropReason, FirewallQuery, ForwardReason, InterfaceId, Link, MAX_WORKERS, Seconds,
    Switch, Translation, Verdict,
};

/// However small a peer's fragments were, ours are this long at least: IPv6's least MTU.
const LEAST_CUT: u16 = 1280;

/// Where and when a frame came to the switch.
#[derive(Clone, Copy)]
pub(super) struct Arrival {
    pub(super) interface: InterfaceId,
    pub(super) from: Link,
    pub(super) now: Seconds,
}

/// An IP packet that is being judged.
#[derive(Clone, Copy)]
pub(super) struct Case<'a> {
    pub(super) at: Arrival,
    pub(super) packet: &'a Packet,
    pub(super) ip: &'a Ip,
    pub(super) frame: &'a Frame,
}

impl Case<'_> {
    #[inline]
    pub(super) fn forward(&self, to: Link, reason: ForwardReason) -> Decision {
        Decision::Verdict(Verdict::Forward {
            to,
            hash: self.ip.inbound().symmetric_hash(),
            reason,
        })
    }
}

/// A verdict, or what it takes to come to one.
pub(super) enum Decision {
    Verdict(Verdict),
    /// It is for no stack. The switch may answer it.
    Unclaimed,
    /// It is on the connection of a service that has died, and gets a reset.
    Orphaned,
    /// It goes to the wire with another tuple.
    Translated(Translation),
}

impl Switch {
    /// Judges an untagged frame. The verdict may be about another frame, which then takes its
    /// place: the datagram that it completes, or the answer to it.
    #[inline]
    pub fn classify(
        &mut self,
        interface: InterfaceId,
        from: Link,
        frame: &mut Frame,
        now: Seconds,
        pool: &mut Pool,
    ) -> Verdict {
        let short = self.fast_path(interface, from, frame, now);
        short.unwrap_or_else(|| {
            self.judge_in_full(
                Arrival {
                    interface,
                    from,
                    now,
                },
                frame,
                pool,
            )
        })
    }

    pub(super) fn judge_in_full(
        &mut self,
        at: Arrival,
        frame: &mut Frame,
        pool: &mut Pool,
    ) -> Verdict {
        let verdict = match Packet::parse(frame) {
            Ok(packet) if let Some(verdict) = self.judge_evidence(at, &packet, frame) => {
                Ok(verdict)
            }
            _ if at.from == Link::Host && !self.settings.kernel => Err(DropReason::NoKernel),
            // Another worker has put it together.
            _ if matches!(frame.offload, Offload::Reassembled { .. }) => {
                self.judge_joined(at, frame, pool)
            }
            Ok(packet) if let Some(worker) = self.other_worker_for(at.from, &packet, frame) => {
                Ok(Verdict::HandOff(worker))
            }
            Ok(Packet {
                content: Content::Fragment(fragment),
                ..
            }) => self.judge_fragment(at, &fragment, frame, pool),
            Ok(packet) => self.judge_through_nat(at, &packet, frame, pool),
            Err(unparsed) => unreadable(at.from, unparsed.into()),
        };
        verdict.unwrap_or_else(Verdict::Drop)
    }

    /// The kernel's reaction to a probe goes to the worker that has asked.
    #[inline]
    fn judge_evidence(&self, at: Arrival, packet: &Packet, frame: &Frame) -> Option<Verdict> {
        let (Link::Host, Content::Ip(ip)) = (at.from, &packet.content) else {
            return None;
        };
        let evidence =
            ProbeResult::of(ip.source, ip.destination, ip.protocol, &frame[ip.segment()])?;
        let worker = match evidence {
            ProbeResult::Probe { token, .. }
            | ProbeResult::EchoReply { token }
            | ProbeResult::Error { token, .. } => {
                token as usize % MAX_WORKERS % self.settings.workers
            }
            ProbeResult::Reset(tuple) | ProbeResult::SynAck(tuple) => self.worker_of(&tuple),
        };
        Some(match worker == self.worker {
            true => Verdict::ProbeResult(evidence),
            false => Verdict::HandOff(worker),
        })
    }

    /// Gives a packet from the wire the tuple that its service knows, and judges it.
    #[inline]
    fn judge_through_nat(
        &mut self,
        at: Arrival,
        packet: &Packet,
        frame: &mut Frame,
        pool: &mut Pool,
    ) -> Result<Verdict, DropReason> {
        let (Link::Nic, Content::Ip(ip), false) =
            (at.from, &packet.content, self.firewall.aliases.is_empty())
        else {
            return self.judge_whole(at, packet, frame, pool);
        };
        let wire = ip.icmp_error(frame).map_or(ip.inbound(), |it| it.tuple);
        // The firewall rules on each new connection afresh.
        let opens = matches!(ip.transport, Transport::Tcp(flags) if flags.is_initial_syn());
        let alias = self.firewall.aliases.get(&wire);
        let Some(&own) = alias.filter(|_| !opens && self.connections.find(&wire, at.now).is_none())
        else {
            return self.judge_whole(at, packet, frame, pool);
        };
        nat::rewrite(frame, ip, &own.reversed())?;
        match self.other_worker_of(own.symmetric_hash()) {
            Some(worker) => Ok(Verdict::HandOff(worker)),
            None => self.judge_whole(at, &Packet::parse(frame)?, frame, pool),
        }
    }

    /// Judges a frame with the tag of a VLAN that the host is not on.
    pub fn classify_unknown_vlan(&self, from: Link) -> Verdict {
        match from == Link::Host && !self.settings.kernel {
            true => Verdict::Drop(DropReason::NoKernel),
            false => unreadable(from, DropReason::Vlan).unwrap_or_else(Verdict::Drop),
        }
    }

    #[inline]
    fn judge_whole(
        &mut self,
        at: Arrival,
        packet: &Packet,
        frame: &mut Frame,
        pool: &mut Pool,
    ) -> Result<Verdict, DropReason> {
        if let Link::Endpoint(sender) = at.from {
            self.check_sender(at, sender, packet, frame)?;
        }
        let ip = match &packet.content {
            Content::Ip(ip) => ip,
            // Work that is left to be done on these would change them after they were checked.
            _ if at.from == Link::Nic
                && matches!(frame.offload, Offload::Partial(_) | Offload::Segments(..)) =>
            {
                return Err(DropReason::BadOffload);
            }
            Content::Neighbour(neighbour) => {
                return self.spread_neighbour(at, neighbour, frame.len());
            }
            // Only the kernel's host has a supplicant.
            _ => {
                return match at.from {
                    Link::Nic if self.settings.kernel => {
                        Ok(unhashed(Link::Host, ForwardReason::LinkControl))
                    }
                    Link::Nic => Err(DropReason::NoKernel),
                    _ => unreadable(at.from, DropReason::Ethertype),
                };
            }
        };
        let case = Case {
            at,
            packet,
            ip,
            frame,
        };
        let decision = match at.from {
            Link::Nic => self.judge_wire(case)?,
            _ => self.judge_local(case)?,
        };
        match decision {
            Decision::Verdict(Verdict::Forward { to, .. }) if to == at.from => {
                Err(DropReason::Unsolicited)
            }
            // The rules must be asked about the port that the peer has sent to.
            Decision::Verdict(Verdict::AskFirewall(query))
                if at.from == Link::Nic
                    && let Some(tuple) = self.before_nat(ip, at.now) =>
            {
                nat::rewrite(frame, ip, &tuple.reversed())?;
                Ok(Verdict::AskFirewall(FirewallQuery { tuple, ..query }))
            }
            Decision::Verdict(verdict) => Ok(verdict),
            Decision::Unclaimed => {
                let (answer, verdict) = self.answer(case, pool)?;
                self.replace_by_answer(frame, answer, ip, pool)?;
                Ok(verdict)
            }
            Decision::Orphaned => {
                let segment = ip.tcp(frame).ok_or(DropReason::Unsolicited)?;
                let answer = answer::reset(packet, ip, &segment, pool);
                self.replace_by_answer(frame, answer, ip, pool)?;
                Ok(Verdict::Answer { refuses: true })
            }
            Decision::Translated(translation) => send_translated(frame, ip, translation),
        }
    }

    /// Sends an endpoint's frame that was held for the host's firewall while its claim ended.
    pub fn forward_held(
        &self,
        interface: InterfaceId,
        frame: &mut Frame,
        admission: &Admission,
        now: Seconds,
    ) -> Verdict {
        let Ok(Packet {
            content: Content::Ip(ip),
            destination_mac,
            ..
        }) = Packet::parse(frame)
        else {
            return Verdict::Drop(DropReason::Malformed);
        };
        let (tuple, reason) = (admission.tuple, ForwardReason::Outgoing);
        match (
            admission.translation,
            self.link_to(interface, destination_mac, &tuple, now),
        ) {
            (Some(it), _) => send_translated(frame, &ip, it).unwrap_or_else(Verdict::Drop),
            // It has not been checked as the kernel's packets must be.
            (None, Link::Host) => Verdict::Drop(DropReason::Spoofed),
            (None, to) => {
                let hash = tuple.symmetric_hash();
                Verdict::Forward { to, hash, reason }
            }
        }
    }

    /// The peer must get the answer to `cause` from the address and port that it has sent to.
    fn replace_by_answer(
        &self,
        frame: &mut Frame,
        mut answer: Frame,
        cause: &Ip,
        pool: &mut Pool,
    ) -> Result<(), DropReason> {
        if let Some(wire) = self.tuple_on_wire(&cause.inbound())
            && let Content::Ip(ip) = Packet::parse(&answer)?.content
        {
            nat::rewrite(&mut answer, &ip, &wire)?;
        }
        pool.recycle(std::mem::replace(frame, answer));
        Ok(())
    }

    /// The kernel's fragments are joined too: only a whole datagram shows its flow.
    #[cold]
    fn judge_fragment(
        &mut self,
        at: Arrival,
        fragment: &Fragment,
        frame: &mut Frame,
        pool: &mut Pool,
    ) -> Result<Verdict, DropReason> {
        let table = match at.from {
            Link::Nic => Some(&mut self.fragments[0]),
            Link::Host => Some(&mut self.fragments[1]),
            Link::Endpoint(sender) => self.endpoints[usize::from(sender.0)]
                .as_mut()
                .map(|endpoint| &mut endpoint.fragments),
        };
        let table = table.ok_or(DropReason::BadFragment)?;
        match table.add(at.interface.0 as u16, fragment, frame, at.now, pool) {
            ReassemblyOutcome::Waiting => return Ok(Verdict::FragmentQueued),
            ReassemblyOutcome::Refused => return Err(DropReason::BadFragment),
            ReassemblyOutcome::Whole(whole) => pool.recycle(std::mem::replace(frame, whole)),
        }
        self.judge_joined(at, frame, pool)
    }

    #[cold]
    fn judge_joined(
        &mut self,
        at: Arrival,
        frame: &mut Frame,
        pool: &mut Pool,
    ) -> Result<Verdict, DropReason> {
        let (packet, destination) = match Packet::parse(frame) {
            Ok(
                packet @ Packet {
                    content: Content::Ip(ip),
                    ..
                },
            ) => (packet, ip.destination),
            // No fragment holds another, or neighbour discovery (RFC 6980 §5).
            Ok(_) => return unreadable(at.from, DropReason::BadFragment),
            Err(unparsed) => return unreadable(at.from, unparsed.into()),
        };
        if let Some(worker) = self.other_worker_for(at.from, &packet, frame) {
            return Ok(Verdict::HandOff(worker));
        }
        let verdict = self.judge_through_nat(at, &packet, frame, pool)?;
        // On the way out, the sender's size may be the path's MTU. What the kernel routes on must
        // fit the next link. Everything else stays whole where it can.
        let ends_here = match verdict {
            Verdict::Forward { to: Link::Host, .. } => self.host.keeps(destination),
            Verdict::Forward { to, .. } => to != Link::Nic,
            Verdict::Flood => at.from == Link::Nic,
            _ => false,
        };
        if let Offload::Reassembled { size, .. } = &mut frame.offload {
            let least = if at.from == Link::Nic { LEAST_CUT } else { 68 };
            *size = size
                .filter(|_| !ends_here)
                .and_then(|size| size.get().max(least).try_into().ok());
        }
        Ok(verdict)
    }
}

fn send_translated(frame: &mut Frame, ip: &Ip, to: Translation) -> Result<Verdict, DropReason> {
    nat::rewrite(frame, ip, &to.wire)?;
    to.next_hop.inspect(|mac| frame[..6].copy_from_slice(mac));
    Ok(Verdict::Forward {
        to: Link::Nic,
        hash: to.wire.symmetric_hash(),
        reason: ForwardReason::Outgoing,
    })
}

fn unhashed(to: Link, reason: ForwardReason) -> Verdict {
    Verdict::Forward {
        to,
        hash: 0,
        reason,
    }
}

/// The kernel may send anything, even what we cannot read.
fn unreadable(from: Link, reason: DropReason) -> Result<Verdict, DropReason> {
    match from {
        Link::Host => Ok(unhashed(Link::Nic, ForwardReason::Outgoing)),
        _ => Err(reason),
    }
}
