//! What the switch says in the kernel's place: that the host is there, and that a port is closed.

use std::net::IpAddr;

use usnet_packet::{Frame, Pool};
use usnet_packet::{TcpFlags, Transport, answer, is_group};

use super::interface::Own;
use super::judge::Case;
use super::{DropReason, InterfaceId, Switch, Verdict};

impl Switch {
    /// The answer to a unicast packet that is for no stack. Errors and resets get none.
    #[cold]
    pub(super) fn answer(
        &mut self,
        case: Case<'_>,
        pool: &mut Pool,
    ) -> Result<(Frame, Verdict), DropReason> {
        let Case {
            at,
            packet,
            ip,
            frame,
        } = case;
        if self.settings.silent || is_group(packet.source_mac) || !self.is_answered(case) {
            return Err(DropReason::Unsolicited);
        }
        ip.validate(frame)?;
        if !self.interfaces[at.interface.0]
            .answers
            .take(ip.source, at.now)
        {
            return Err(DropReason::Unsolicited);
        }
        let refuses = ip.transport != Transport::EchoRequest;
        let answer = match ip.tcp(frame) {
            Some(tcp) => answer::reset(packet, ip, &tcp, pool),
            None if refuses => answer::port_unreachable(packet, ip, frame, pool),
            None => answer::echo_reply(packet, ip, frame, pool),
        };
        Ok((answer, Verdict::Answer { refuses }))
    }

    /// Whether the host has the address, or an endpoint on the interface.
    pub(super) fn is_here(&self, interface: InterfaceId, address: IpAddr) -> bool {
        self.host.has(address) || self.claims(interface).owners(address).next().is_some()
    }

    fn is_answered(&self, Case { at, packet, ip, .. }: Case<'_>) -> bool {
        let (interface, mac) = (&self.interfaces[at.interface.0], packet.destination_mac);
        let at_host = interface.macs.contains(&mac);
        let is_here = at_host && self.is_here(at.interface, ip.destination);
        let was_here = || {
            let own = match at_host {
                true => Own::Ip(ip.destination),
                false => Own::Ethernet(mac),
            };
            interface.has_lost(own, at.now)
        };
        let settling = interface.is_settling(at.now);
        // Services that a killed daemon had are on their way back, and other ones take a moment.
        let awaits_claims = settling && interface.inherited;
        match ip.transport {
            Transport::EchoRequest => is_here,
            Transport::Udp => is_here && !awaits_claims,
            Transport::Tcp(flags) if flags.has(TcpFlags::RST) => false,
            Transport::Tcp(flags) if flags.is_initial_syn() => {
                is_here && !awaits_claims && at.now > interface.since
            }
            Transport::Tcp(_) if is_here && settling => {
                interface.has_lost(Own::Port(ip.destination_port), at.now)
            }
            Transport::Tcp(_) if is_here => !interface.is_adopting(at.now),
            Transport::Tcp(_) => was_here(),
            _ => false,
        }
    }
}
