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
use usnet_packet::{Tuple, is_peer, protocol};
use usnet_sys::netlink::{NETLINK_NETFILTER, Netlink};

use crate::switch::{KernelConnection, Seconds};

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
pub(super) fn sockets(own: &[IpAddr], mut add: impl FnMut(KernelConnection)) -> io::Result<()> {
    // One in TIME-WAIT still answers a repeated FIN.
    let connections = StateFlags::all() - StateFlags::LISTEN - StateFlags::CLOSE;
    for (protocol, states) in [
        (protocol::TCP, connections),
        (protocol::UDP, StateFlags::ESTABLISHED),
    ] {
        crate::host::socket_table::visit(protocol, states, 0, ExtensionFlags::empty(), |socket| {
            let id = socket.header.socket_id;
            let tuple = Tuple {
                protocol,
                local: id.source_address.to_canonical(),
                local_port: id.source_port,
                remote: id.destination_address.to_canonical(),
                remote_port: id.destination_port,
            };
            if is_with_another(&tuple, own) {
                add(KernelConnection {
                    tuple,
                    timeout: LIFE,
                    has_socket: true,
                });
            }
        })?;
    }
    Ok(())
}

/// What conntrack has, which includes what the kernel translates or routes. The entries that probes
/// have made go to `of_services`.
pub(super) fn tracked(
    own: &[IpAddr],
    mut add: impl FnMut(KernelConnection),
    of_services: &mut Vec<(Tuple, Tuple)>,
) -> io::Result<()> {
    // Asking would load its modules.
    let count = std::fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count");
    if count.map_or(true, |count| count.trim() == "0") {
        return Ok(());
    }
    let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, 0);
    let request = NetfilterMessage::new(header, ConntrackMessage::Get(Vec::new()));
    Netlink::open(NETLINK_NETFILTER)?.dump_each(request, |answer| {
        if let NetfilterMessageInner::Conntrack(ConntrackMessage::New(entry)) = answer.inner {
            let entry = Entry::read(&entry);
            match entry.of_service(own) {
                Some(tuples) => of_services.push(tuples),
                None => entry.arriving(own).into_iter().for_each(&mut add),
            }
        }
    })
}

/// One of conntrack's entries. Each tuple is that of an arriving packet in that direction.
#[derive(Default)]
struct Entry {
    original: Option<Tuple>,
    reply: Option<Tuple>,
    life: Option<Seconds>,
    is_answered: bool,
}

impl Entry {
    fn read(attributes: &[ConntrackAttribute]) -> Self {
        let mut entry = Self::default();
        for attribute in attributes {
            match attribute {
                ConntrackAttribute::CtaTupleOrig(parts) => entry.original = Some(inbound(parts)),
                ConntrackAttribute::CtaTupleReply(parts) => entry.reply = Some(inbound(parts)),
                ConntrackAttribute::CtaTimeout(seconds) => entry.life = Some(*seconds),
                ConntrackAttribute::CtaStatus(status) => {
                    entry.is_answered = status.contains(Status::SeenReply)
                }
                _ => {}
            }
        }
        entry
    }

    /// Its tuple for the service and on the wire, if a probe may have made it: it is TCP between this
    /// host and another, and has seen no answer. The kernel's own such connections have sockets.
    fn of_service(&self, own: &[IpAddr]) -> Option<(Tuple, Tuple)> {
        let (original, reply) = self.original.zip(self.reply)?;
        let is_ours = |address| own.binary_search(&address).is_ok();
        let tuples = match is_ours(original.remote) {
            true => (original.reversed(), reply),
            false => (reply.reversed(), original),
        };
        let is_probe = original.protocol == protocol::TCP && !self.is_answered;
        (is_probe && is_ours(tuples.0.local) && is_with_another(&tuples.1, own)).then_some(tuples)
    }

    /// The directions whose packets may come from the wire. The first packet's direction counts only
    /// once it was answered: until then, nobody has asked for it.
    fn arriving(&self, own: &[IpAddr]) -> Vec<KernelConnection> {
        let is_ours = |tuple: &Tuple| own.binary_search(&tuple.local).is_ok();
        let routed = !self.original.iter().chain(&self.reply).any(is_ours);
        let is_echo = |tuple: &Tuple| [protocol::ICMP, protocol::ICMPV6].contains(&tuple.protocol);
        let original = self
            .original
            .filter(|tuple| self.is_answered && !is_echo(tuple));
        let is_local = |tuple: &Tuple| own.binary_search(&tuple.remote).is_ok();
        let has_socket = self.original.iter().chain(&self.reply).any(is_local);
        let tuples = original.into_iter().chain(self.reply);
        tuples
            .filter(|tuple| is_with_another(tuple, own) && (routed || is_ours(tuple)))
            .map(|tuple| KernelConnection {
                tuple,
                timeout: self.life.unwrap_or(LIFE),
                has_socket,
            })
            .collect()
    }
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
