//! Reads conntrack's table, and finds the switch's flows in its entries.
//!
//! `own` is always the host's addresses.

use std::io;
use std::net::Ipv4Addr;

use netlink_packet_core::Nla;
use netlink_packet_netfilter::conntrack::{
    self, ConntrackAttribute, ConntrackMessage, IPTuple, ProtoInfo, ProtoInfoTCP, ProtoTuple,
    Status,
};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use usnet_packet::host::Addresses;
use usnet_packet::{Tuple, is_peer, protocol};
use usnet_sys::netlink::{NETLINK_NETFILTER, Netlink};

use crate::switch::{KernelConnection, Seconds};

/// `CTA_PROTO_ICMP_ID` and `CTA_PROTO_ICMPV6_ID`.
const ECHO_IDENTIFIERS: [u16; 2] = [4, 7];
/// `TCP_CONNTRACK_TIME_WAIT` and `TCP_CONNTRACK_CLOSE`.
const CLOSED_STATES: [u8; 2] = [7, 8];

pub(crate) fn netfilter() -> io::Result<Netlink> {
    Netlink::open(NETLINK_NETFILTER)
}

/// A netfilter request for all address families.
pub(crate) fn request(message: impl Into<NetfilterMessageInner>) -> NetfilterMessage {
    let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, 0);
    NetfilterMessage::new(header, message)
}

/// Check this before any request: a request to an unused conntrack would load its kernel modules.
pub(super) fn has_entries() -> bool {
    std::fs::read("/proc/sys/net/netfilter/nf_conntrack_count").is_ok_and(|count| count != b"0\n")
}

pub(super) fn visit(mut visit: impl FnMut(ConntrackEntry)) -> io::Result<()> {
    if !has_entries() {
        return Ok(());
    }
    netfilter()?.dump_each(request(ConntrackMessage::Get(Vec::new())), |answer| {
        if let NetfilterMessageInner::Conntrack(ConntrackMessage::New(attributes)) = answer.inner {
            visit(ConntrackEntry::parse(&attributes));
        }
    })
}

/// Whether both addresses are unicast, and the remote one is another host's.
pub(super) fn has_remote_peer(tuple: &Tuple, own: &Addresses) -> bool {
    is_peer(tuple.local) && is_peer(tuple.remote) && !own.contains(tuple.remote)
}

/// A conntrack entry. In both tuples, `remote` is the packet's source and `local` its destination.
#[derive(Default)]
pub(super) struct ConntrackEntry {
    original: Option<Tuple>,
    reply: Option<Tuple>,
    timeout: Option<Seconds>,
    seen_reply: bool,
    is_closed: bool,
}

impl ConntrackEntry {
    fn parse(attributes: &[ConntrackAttribute]) -> Self {
        use ConntrackAttribute::{
            CtaProtoInfo, CtaStatus, CtaTimeout, CtaTupleOrig, CtaTupleReply,
        };
        let mut entry = Self::default();
        for attribute in attributes {
            match attribute {
                CtaTupleOrig(parts) => entry.original = Some(parse_tuple(parts)),
                CtaTupleReply(parts) => entry.reply = Some(parse_tuple(parts)),
                CtaTimeout(seconds) => entry.timeout = Some(*seconds),
                CtaStatus(status) => entry.seen_reply = status.contains(Status::SeenReply),
                CtaProtoInfo(info) if let [ProtoInfo::TCP(tcp)] = &info[..] => {
                    let has_state = |state| tcp.contains(&ProtoInfoTCP::State(state));
                    entry.is_closed = CLOSED_STATES.into_iter().any(has_state);
                }
                _ => {}
            }
        }
        entry
    }

    /// If a firewall probe may have created the entry: the tuple that the service sees, and the
    /// tuple on the wire. Such an entry is TCP between this host and another, and has seen no
    /// reply. The kernel's own half-open connections match too, but the socket table lists those.
    pub(super) fn service_tuples(&self, own: &Addresses) -> Option<(Tuple, Tuple)> {
        let (original, reply) = self.original.zip(self.reply)?;
        let is_own = |address| own.contains(address);
        let (service, wire) = match is_own(original.remote) {
            true => (original.reversed(), reply),
            false => (reply.reversed(), original),
        };
        let is_probe = original.protocol == protocol::TCP && !self.seen_reply;
        (is_probe && is_own(service.local) && has_remote_peer(&wire, own))
            .then_some((service, wire))
    }

    /// The directions whose packets may arrive from the wire. The original direction counts only
    /// after a reply: until then its packets are unsolicited.
    pub(super) fn inbound_flows(
        self,
        own: &Addresses,
        default_timeout: Seconds,
    ) -> impl Iterator<Item = KernelConnection> {
        let is_own = |address| own.contains(address);
        let both = || self.original.iter().chain(&self.reply);
        let is_routed = !both().any(|tuple| is_own(tuple.local));
        let has_socket = both().any(|tuple| is_own(tuple.remote));
        let is_echo = |tuple: &Tuple| [protocol::ICMP, protocol::ICMPV6].contains(&tuple.protocol);
        let original = self.original.filter(|it| self.seen_reply && !is_echo(it));
        (original.into_iter().chain(self.reply))
            .filter(move |tuple| has_remote_peer(tuple, own) && (is_routed || is_own(tuple.local)))
            .map(move |tuple| KernelConnection {
                tuple,
                timeout: self.timeout.unwrap_or(default_timeout),
                has_socket,
                is_time_wait: self.is_closed,
            })
    }
}

fn parse_tuple(parts: &[conntrack::Tuple]) -> Tuple {
    let unspecified = Ipv4Addr::UNSPECIFIED.into();
    let mut tuple = Tuple {
        protocol: 0,
        local: unspecified,
        local_port: 0,
        remote: unspecified,
        remote_port: 0,
    };
    let mut echo_id = [0; 2];
    for part in parts {
        match part {
            conntrack::Tuple::Ip(fields) => fields.iter().for_each(|field| match *field {
                IPTuple::SourceAddress(address) => tuple.remote = address,
                IPTuple::DestinationAddress(address) => tuple.local = address,
                _ => {}
            }),
            conntrack::Tuple::Proto(fields) => fields.iter().for_each(|field| match field {
                ProtoTuple::Protocol(number) => tuple.protocol = (*number).into(),
                ProtoTuple::SourcePort(port) => tuple.remote_port = *port,
                ProtoTuple::DestinationPort(port) => tuple.local_port = *port,
                _ if ECHO_IDENTIFIERS.contains(&field.kind()) && field.value_len() == 2 => {
                    field.emit_value(&mut echo_id)
                }
                _ => {}
            }),
            _ => {}
        }
    }
    // For GRE, conntrack puts the keys in the port fields, but the switch does not read GRE keys.
    if !protocol::has_ports(tuple.protocol) {
        (tuple.local_port, tuple.remote_port) = (u16::from_be_bytes(echo_id), 0);
    }
    tuple
}
