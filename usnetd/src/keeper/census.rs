//! Lists the kernel's connections, from its socket table and from conntrack.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use netlink_packet_core::Nla;
use netlink_packet_netfilter::conntrack::{
    self, ConntrackAttribute, ConntrackMessage, IPTuple, ProtoTuple, Status,
};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use netlink_packet_sock_diag::inet::{ExtensionFlags, StateFlags};
use nix::sys::socket::SockProtocol;
use usnet_devices::os::Netlink;
use usnet_devices::packet::{Tuple, is_peer, protocol};

use crate::switch::{Connection, Seconds};

/// How often the sockets are listed. No flow has a shorter timer.
pub(super) const INTERVAL: Duration = Duration::from_secs(20);
/// How long a socket's flow lives after it was last listed.
const LIFE: Seconds = 3 * INTERVAL.as_secs() as Seconds;
/// `CTA_PROTO_ICMP_ID` and `CTA_PROTO_ICMPV6_ID`.
const ECHO_IDENTIFIERS: [u16; 2] = [4, 7];

fn is_with_another(tuple: &Tuple, own: &[IpAddr]) -> bool {
    is_peer(tuple.local) && is_peer(tuple.remote) && own.binary_search(&tuple.remote).is_err()
}

/// The TCP and UDP sockets that are connected to another host. `own` are this one's addresses.
pub(super) fn sockets(own: &[IpAddr], mut add: impl FnMut(Connection)) -> io::Result<()> {
    // One in TIME-WAIT still answers a repeated FIN.
    let connections = StateFlags::all() - StateFlags::LISTEN - StateFlags::CLOSE;
    for (protocol, states) in [
        (protocol::TCP, connections),
        (protocol::UDP, StateFlags::ESTABLISHED),
    ] {
        crate::sockets::visit(protocol, states, 0, ExtensionFlags::empty(), |socket| {
            let id = socket.header.socket_id;
            let tuple = Tuple {
                protocol,
                local: id.source_address.to_canonical(),
                local_port: id.source_port,
                remote: id.destination_address.to_canonical(),
                remote_port: id.destination_port,
            };
            if is_with_another(&tuple, own) {
                add(Connection { tuple, life: LIFE });
            }
        })?;
    }
    Ok(())
}

/// What conntrack has, which includes what the kernel translates or routes.
pub(super) fn tracked(own: &[IpAddr], mut add: impl FnMut(Connection)) -> io::Result<()> {
    // Asking would load its modules.
    let count = std::fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count");
    if count.map_or(true, |count| count.trim() == "0") {
        return Ok(());
    }
    let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, 0);
    let request = NetfilterMessage::new(header, ConntrackMessage::Get(Vec::new()));
    Netlink::to(SockProtocol::NetlinkNetFilter)?.visit(request, |answer| {
        if let NetfilterMessageInner::Conntrack(ConntrackMessage::New(entry)) = answer.inner {
            arriving(&entry, own).into_iter().for_each(&mut add);
        }
    })
}

/// The directions of an entry whose packets may come from the wire. The first packet's direction
/// counts only once it was answered: until then, nobody has asked for it.
fn arriving(entry: &[ConntrackAttribute], own: &[IpAddr]) -> Vec<Connection> {
    let (mut original, mut reply, mut life, mut answered) = (None, None, LIFE, false);
    for attribute in entry {
        match attribute {
            ConntrackAttribute::CtaTupleOrig(parts) => original = Some(inbound(parts)),
            ConntrackAttribute::CtaTupleReply(parts) => reply = Some(inbound(parts)),
            ConntrackAttribute::CtaTimeout(seconds) => life = *seconds,
            ConntrackAttribute::CtaStatus(status) => answered = status.contains(Status::SeenReply),
            _ => {}
        }
    }
    let is_ours = |tuple: &Tuple| own.binary_search(&tuple.local).is_ok();
    let routed = !original.iter().chain(&reply).any(is_ours);
    let is_echo = |tuple: &Tuple| [protocol::ICMP, protocol::ICMPV6].contains(&tuple.protocol);
    let original = original.filter(|tuple| answered && !is_echo(tuple));
    let tuples = original.into_iter().chain(reply);
    tuples
        .filter(|tuple| is_with_another(tuple, own) && (routed || is_ours(tuple)))
        .map(|tuple| Connection { tuple, life })
        .collect()
}

/// The flow of a packet that arrives with these addresses and ports.
fn inbound(parts: &[conntrack::Tuple]) -> Tuple {
    let nowhere = Ipv4Addr::UNSPECIFIED.into();
    let (mut local, mut remote, mut protocol) = (nowhere, nowhere, 0);
    let (mut ports, mut identifier) = ((0, 0), [0; 2]);
    for part in parts {
        match part {
            conntrack::Tuple::Ip(fields) => fields.iter().for_each(|field| match *field {
                IPTuple::SourceAddress(address) => remote = address,
                IPTuple::DestinationAddress(address) => local = address,
                _ => {}
            }),
            conntrack::Tuple::Proto(fields) => fields.iter().for_each(|field| match field {
                ProtoTuple::Protocol(number) => protocol = (*number).into(),
                ProtoTuple::SourcePort(port) => ports.1 = *port,
                ProtoTuple::DestinationPort(port) => ports.0 = *port,
                _ if ECHO_IDENTIFIERS.contains(&field.kind()) && field.value_len() == 2 => {
                    field.emit_value(&mut identifier)
                }
                _ => {}
            }),
            _ => {}
        }
    }
    // GRE's keys stand where ports would, and the switch does not read them.
    let (local_port, remote_port) = match protocol::has_ports(protocol) {
        true => ports,
        false => (u16::from_be_bytes(identifier), 0),
    };
    Tuple {
        protocol,
        local,
        local_port,
        remote,
        remote_port,
    }
}
