//! `explain`: asks the daemon what it would do with a packet, and adds what only the host and the
//! services know: who would get it, and whether they are able to take it.

use std::io;
use std::net::SocketAddr;

use serde::Serialize;
use usnet_control::{
    Client, Explanation, LinkName, PacketQuery, Protocol, Query, SocketFilter, SocketState,
    SocketStatus,
};
use usnetd::host::listeners;

use crate::options::Packet;
use crate::output::{Output, cell, table};
use crate::services::{self, Activity, Asker, Service};

/// The source port if none is given: the first ephemeral one (RFC 6335, section 6).
const DEFAULT_SOURCE_PORT: u16 = 49_152;

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    explanation: Explanation,
    /// The endpoints in `from` and `to`.
    services: Vec<Service>,
}

impl Row {
    fn name(&self, link: LinkName) -> String {
        let service = self.services.iter().find(|it| link_of(it) == link);
        service.map_or_else(|| link.to_string(), Service::name)
    }
}

fn link_of(service: &Service) -> LinkName {
    LinkName::Endpoint(service.status.endpoint)
}

pub(crate) fn run(daemon: &mut Client, packet: Packet, output: &mut Output) -> io::Result<()> {
    let packet = query(packet)?;
    let (explanations, all) = (daemon.explain(packet)?, services::all(daemon)?);
    let rows = explanations.into_iter().map(|mut explanation| {
        let is_involved = |link| explanation.from == link || explanation.to.contains(&link);
        let mut services =
            Vec::from_iter(all.iter().filter(|it| is_involved(link_of(it))).cloned());
        services::ping(daemon, &mut services);
        for service in &services {
            describe(daemon, service, packet, &mut explanation);
        }
        explanation
            .rule
            .extend(cut_off_listener(packet, &explanation));
        Row {
            explanation,
            services,
        }
    });
    output.show(&Vec::from_iter(rows), |all| {
        let rows = all.iter().map(|row| {
            let explanation = &row.explanation;
            let to = Vec::from_iter(explanation.to.iter().map(|&link| row.name(link))).join(", ");
            [
                explanation.interface.clone(),
                row.name(explanation.from),
                explanation.verdict.clone(),
                cell(Some(to).filter(|_| explanation.verdict == "forward")),
                cell(explanation.dropped_as.as_ref()),
                explanation.rule.clone(),
            ]
        });
        table("INTERFACE FROM VERDICT TO COUNTED-AS WHY", rows)
    })
}

fn query(packet: Packet) -> io::Result<PacketQuery> {
    let (mut protocol, from, to) = (packet.protocol, packet.source, packet.destination);
    let (source_port, destination_port) = match (protocol.has_ports(), from.port, to.port) {
        (true, from, Some(to)) => (from.unwrap_or(DEFAULT_SOURCE_PORT), to),
        (true, _, None) => return Err(io::Error::other(format!("{protocol} needs DST's port"))),
        (false, None, None) => (0, 0),
        (false, ..) => return Err(io::Error::other(format!("{protocol} has no ports"))),
    };
    // As in a rule, `icmp` also stands for ICMPv6.
    if protocol == Protocol::ICMP && to.ip.is_ipv6() {
        protocol = Protocol::ICMPV6;
    }
    Ok(PacketQuery {
        protocol,
        source: from.ip,
        source_port,
        destination: to.ip,
        destination_port,
    })
}

/// Puts the service's name in the daemon's sentence, and adds why it would not take the packet.
fn describe(
    daemon: &mut Client,
    service: &Service,
    packet: PacketQuery,
    explanation: &mut Explanation,
) {
    let link = link_of(service);
    let program = service.program.clone().unwrap_or_else(|| link.to_string());
    // A sentence names at most one endpoint.
    explanation.rule = explanation.rule.replacen(&link.to_string(), &program, 1);
    let problem = match service.state.and_then(Activity::problem) {
        None if explanation.to.contains(&link) && service.state.is_some() => {
            (explanation.listener).and_then(|at| full_queue(daemon, service, packet.protocol, at))
        }
        problem => problem.map(String::from),
    };
    explanation
        .rule
        .extend(problem.map(|it| format!("; but {program} {it}")));
}

/// Says so if the service's socket on the packet's port has no room.
fn full_queue(
    daemon: &mut Client,
    service: &Service,
    protocol: Protocol,
    at: SocketAddr,
) -> Option<String> {
    let filter = SocketFilter {
        protocols: vec![protocol],
        states: vec![SocketState::Listen, SocketState::Unconnected],
        local_ports: vec![at.port()],
        ..SocketFilter::default()
    };
    let mut sockets = Vec::new();
    Asker::default()
        .ask(daemon, service, &Query::List(filter), &mut sockets)
        .ok()?;
    let is_full = |it: &&SocketStatus| {
        let address = it.local.ip();
        let is_wildcard = address.is_unspecified() && (address.is_ipv6() || at.is_ipv4());
        (is_wildcard || address == at.ip()) && it.limit.is_some_and(|limit| it.recv_queue >= limit)
    };
    let queued = sockets.iter().find(is_full)?.recv_queue;
    Some(match protocol {
        Protocol::TCP => {
            format!("is not accepting: its backlog is full, with {queued} connections")
        }
        _ => format!("is not reading its socket: the receive buffer is full, with {queued} bytes"),
    })
}

/// For a packet that nobody has claimed: the kernel's listener that would get it, and how to allow that.
fn cut_off_listener(packet: PacketQuery, explanation: &Explanation) -> Option<String> {
    let at = explanation.listener?;
    let (protocol, port) = (packet.protocol, at.port());
    (explanation.dropped_as.as_deref() == Some("unsolicited")).then_some(())?;
    let who = listeners::listener_at(protocol, at)?;
    let how = if protocol == Protocol::TCP {
        ", best with `--relay`"
    } else {
        ""
    };
    Some(format!(
        "; {who} listens there on the kernel's stack; to open the port, run `sudo usnetctl allow {protocol}:{port}`{how}"
    ))
}
