//! Answers in the kernel's place when no stack takes a unicast packet: a RST for a closed TCP port,
//! an ICMP port unreachable for a closed UDP port, and an echo reply for a ping.

use std::collections::BTreeMap;

use usnet_packet::{Frame, Pool, Transport, answer, is_group};

use super::context::{Context, is_reset, is_syn};
use crate::switch::rate_limit::AnswerLimit;
use crate::switch::topology::Address;
use crate::switch::{DropReason, InterfaceId, Verdict};

#[derive(Debug)]
pub(crate) struct Responder {
    silent: bool,
    limits: BTreeMap<InterfaceId, AnswerLimit>,
}

impl Responder {
    pub(crate) fn new(silent: bool) -> Self {
        let limits = BTreeMap::new();
        Self { silent, limits }
    }

    pub(crate) fn is_silent(&self) -> bool {
        self.silent
    }

    pub(crate) fn set_silent(&mut self, silent: bool) {
        self.silent = silent;
    }

    pub(crate) fn reset_limit(&mut self, interface: InterfaceId) {
        self.limits.remove(&interface);
    }

    #[cold]
    pub(super) fn answer(
        &mut self,
        cx: &Context,
        pool: &mut Pool,
    ) -> Result<(Frame, Verdict), DropReason> {
        let (packet, ip, frame) = (cx.packet, cx.ip, cx.frame);
        if self.silent || is_group(packet.source_mac) || !deserves_answer(cx) {
            return Err(DropReason::Unsolicited);
        }
        ip.validate(frame)?;
        let limit = self.limits.entry(cx.at.interface).or_default();
        if !limit.allow(ip.source, cx.at.now) {
            return Err(DropReason::Unsolicited);
        }
        let refuses = ip.transport != Transport::EchoRequest;
        let answer = match ip.tcp(frame) {
            Some(segment) => answer::reset(packet, ip, &segment, pool),
            None if refuses => answer::port_unreachable(packet, ip, frame, pool),
            None => answer::echo_reply(packet, ip, frame, pool),
        };
        Ok((answer, Verdict::Answer { refuses }))
    }
}

/// Whether the packet is for this machine, and no owner can be about to turn up for it.
fn deserves_answer(cx: &Context) -> bool {
    let (interface, ip, now) = (cx.interface(), cx.ip, cx.at.now);
    let mac = cx.packet.destination_mac;
    let to_host_mac = interface.is_host_mac(mac);
    let is_local = to_host_mac && cx.topology.is_local(cx.at.interface, ip.destination);
    match ip.transport {
        Transport::EchoRequest => is_local,
        Transport::Udp => is_local && !interface.is_recovering(now),
        Transport::Tcp(_) if is_reset(ip) => false,
        Transport::Tcp(_) if is_syn(ip) => {
            is_local && !interface.is_recovering(now) && !interface.has_just_started(now)
        }
        // The rest is from mid-stream, so a RST would end somebody's connection.
        Transport::Tcp(_) if is_local && interface.in_grace_period(now) => {
            interface.is_orphaned(Address::Port(ip.destination_port), now)
        }
        Transport::Tcp(_) if is_local => !interface.awaits_kernel_flows(now),
        Transport::Tcp(_) if to_host_mac => interface.is_orphaned(Address::Ip(ip.destination), now),
        Transport::Tcp(_) => interface.is_orphaned(Address::Mac(mac), now),
        _ => false,
    }
}
