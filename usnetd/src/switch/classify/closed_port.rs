//! Answers in the kernel's place when no stack takes a unicast packet: a RST for a closed TCP port,
//! an ICMP port unreachable for a closed UDP port, and an echo reply for a ping.

use usnet_packet::{Frame, Ip, Packet, Pool, Transport, answer, is_group};

use super::context::{Context, is_reset, is_syn};
use crate::switch::topology::OwnAddress;

#[cold]
pub(super) fn answer(packet: &Packet, ip: &Ip, frame: &Frame, pool: &mut Pool) -> Frame {
    match (ip.tcp(frame), ip.transport) {
        (Some(segment), _) => answer::reset(packet, ip, &segment, pool),
        (_, Transport::EchoRequest) => answer::echo_reply(packet, ip, frame, pool),
        _ => answer::port_unreachable(packet, ip, frame, pool),
    }
}

/// Whether to answer a packet that no stack takes. It must be for this machine. Just after a start or a
/// revoked grant the switch may stay silent, since the port's owner may not be known yet.
#[cold]
pub(super) fn deserves_answer(cx: &Context) -> bool {
    let (interface, ip, now) = (cx.interface(), cx.ip, cx.at.now);
    let mac = cx.packet.destination_mac;
    let to_host_mac = interface.is_host_mac(mac);
    let is_local = to_host_mac && cx.topology.is_local(cx.at.interface, ip.destination);
    match ip.transport {
        _ if cx.topology.is_silent || is_group(cx.packet.source_mac) => false,
        Transport::EchoRequest => is_local,
        Transport::Udp => is_local && !interface.is_recovering(now),
        Transport::Tcp(_) if is_reset(ip) => false,
        Transport::Tcp(_) if is_syn(ip) => {
            is_local && !interface.is_recovering(now) && !interface.has_just_started(now)
        }
        // The remaining segments are mid-stream, so a wrong RST would end a live connection.
        Transport::Tcp(_) if is_local && interface.in_grace_period(now) => {
            interface.is_orphaned(OwnAddress::Port(ip.destination_port), now)
        }
        Transport::Tcp(_) if is_local => !interface.awaits_kernel_flows(now),
        Transport::Tcp(_) if to_host_mac => {
            interface.is_orphaned(OwnAddress::Ip(ip.destination), now)
        }
        Transport::Tcp(_) => interface.is_orphaned(OwnAddress::Mac(mac), now),
        _ => false,
    }
}
