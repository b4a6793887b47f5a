//! The first steps for every frame: parsing it, and waiting for the rest of its datagram.

use usnet_devices::packet::{Content, Fragment, Ip, Packet, Progress};
use usnet_devices::{Frame, Offload, Pool};

use super::{Basis, InterfaceId, Link, Reason, Seconds, Switch, Verdict};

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
    pub(super) fn forward(&self, to: Link, basis: Basis) -> Decision {
        Decision::Verdict(Verdict::Forward {
            to,
            hash: self.ip.inbound().symmetric_hash(),
            basis,
        })
    }
}

/// A verdict, or what it takes to come to one.
pub(super) enum Decision {
    Verdict(Verdict),
    /// It is for no stack. The switch may answer it.
    Unclaimed,
}

impl Switch {
    /// Judges an untagged frame. The verdict may be about another frame, which then takes its
    /// place: the datagram that it completes, or the answer to it.
    #[inline]
    pub fn judge(
        &mut self,
        interface: InterfaceId,
        from: Link,
        frame: &mut Frame,
        now: Seconds,
        pool: &mut Pool,
    ) -> Verdict {
        let short = self.shortcut(interface, from, frame, now);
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
            _ if at.from == Link::Host && !self.settings.kernel => Err(Reason::NoKernel),
            // Another worker has put it together.
            _ if matches!(frame.offload, Offload::Reassembled { .. }) => {
                self.judge_joined(at, frame, pool)
            }
            Ok(packet) if let Some(worker) = self.other_worker_for(at.from, &packet, frame) => {
                Ok(Verdict::Elsewhere(worker))
            }
            Ok(Packet {
                content: Content::Fragment(fragment),
                ..
            }) => self.judge_fragment(at, &fragment, frame, pool),
            Ok(packet) => self.judge_whole(at, &packet, frame, pool),
            Err(unparsed) => unreadable(at.from, unparsed.into()),
        };
        verdict.unwrap_or_else(Verdict::Drop)
    }

    /// Judges a frame with the tag of a VLAN that the host is not on.
    pub fn judge_stray(&self, from: Link) -> Verdict {
        match from == Link::Host && !self.settings.kernel {
            true => Verdict::Drop(Reason::NoKernel),
            false => unreadable(from, Reason::Vlan).unwrap_or_else(Verdict::Drop),
        }
    }

    #[inline]
    fn judge_whole(
        &mut self,
        at: Arrival,
        packet: &Packet,
        frame: &mut Frame,
        pool: &mut Pool,
    ) -> Result<Verdict, Reason> {
        if let Link::Endpoint(sender) = at.from {
            self.check_sender(at, sender, packet, frame)?;
        }
        let ip = match &packet.content {
            Content::Ip(ip) => ip,
            // Work that is left to be done on these would change them after they were checked.
            _ if at.from == Link::Nic
                && matches!(frame.offload, Offload::Partial(_) | Offload::Segments(..)) =>
            {
                return Err(Reason::BadOffload);
            }
            Content::Neighbour(neighbour) => {
                return self.spread_neighbour(at, neighbour, frame.len());
            }
            // Only the kernel's host has a supplicant.
            _ => {
                return match at.from {
                    Link::Nic if self.settings.kernel => Ok(unhashed(Link::Host, Basis::Upkeep)),
                    Link::Nic => Err(Reason::NoKernel),
                    _ => unreadable(at.from, Reason::Ethertype),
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
                Err(Reason::Unsolicited)
            }
            Decision::Verdict(verdict) => Ok(verdict),
            Decision::Unclaimed => {
                let (answer, verdict) = self.answer(case, pool)?;
                pool.recycle(std::mem::replace(frame, answer));
                Ok(verdict)
            }
        }
    }

    /// The kernel's fragments are joined too: only a whole datagram shows its flow.
    #[cold]
    fn judge_fragment(
        &mut self,
        at: Arrival,
        fragment: &Fragment,
        frame: &mut Frame,
        pool: &mut Pool,
    ) -> Result<Verdict, Reason> {
        let table = match at.from {
            Link::Nic => Some(&mut self.fragments[0]),
            Link::Host => Some(&mut self.fragments[1]),
            Link::Endpoint(sender) => self.endpoints[usize::from(sender.0)]
                .as_mut()
                .map(|endpoint| &mut endpoint.fragments),
        };
        let table = table.ok_or(Reason::BadFragment)?;
        match table.add(at.interface.0 as u16, fragment, frame, at.now, pool) {
            Progress::Waiting => return Ok(Verdict::Hold),
            Progress::Refused => return Err(Reason::BadFragment),
            Progress::Whole(whole) => pool.recycle(std::mem::replace(frame, whole)),
        }
        self.judge_joined(at, frame, pool)
    }

    #[cold]
    fn judge_joined(
        &mut self,
        at: Arrival,
        frame: &mut Frame,
        pool: &mut Pool,
    ) -> Result<Verdict, Reason> {
        let (packet, destination) = match Packet::parse(frame) {
            Ok(
                packet @ Packet {
                    content: Content::Ip(ip),
                    ..
                },
            ) => (packet, ip.destination),
            // No fragment holds another, or neighbour discovery (RFC 6980 §5).
            Ok(_) => return unreadable(at.from, Reason::BadFragment),
            Err(unparsed) => return unreadable(at.from, unparsed.into()),
        };
        if let Some(worker) = self.other_worker_for(at.from, &packet, frame) {
            return Ok(Verdict::Elsewhere(worker));
        }
        let verdict = self.judge_whole(at, &packet, frame, pool)?;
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

fn unhashed(to: Link, basis: Basis) -> Verdict {
    Verdict::Forward { to, hash: 0, basis }
}

/// The kernel may send anything, even what we cannot read.
fn unreadable(from: Link, reason: Reason) -> Result<Verdict, Reason> {
    match from {
        Link::Host => Ok(unhashed(Link::Nic, Basis::Outgoing)),
        _ => Err(reason),
    }
}
