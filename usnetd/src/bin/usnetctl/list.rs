//! `endpoints`, `ports`, `flows` and `explain`: the commands that print one table.

use std::io::{self, Write};

use serde::Serialize;
use usnet_control::{Client, EndpointStatus, FlowStatus, PacketQuery, Port, Protocol};
use usnetd::host::listeners::process_name;
use usnetd::port_map::PortRange;

use crate::options::Packet;
use crate::output::{Output, Users, align, cell, heading_row, table};

/// Flows are printed in batches of this size. Columns can widen from one batch to the next.
const FLOW_BATCH: usize = 10_000;
/// The source port for `explain` if none is given: the first ephemeral one (RFC 6335, section 6).
const DEFAULT_SOURCE_PORT: u16 = 49_152;

#[derive(Serialize)]
struct EndpointRow {
    #[serde(flatten)]
    status: EndpointStatus,
    /// The process name (`comm`), which the process can set to anything.
    program: Option<String>,
}

pub(crate) fn endpoints(daemon: &mut Client, output: &mut Output) -> io::Result<()> {
    let all = daemon.endpoints()?.into_iter().map(|status| EndpointRow {
        program: status.process.and_then(|id| process_name(id as u32)),
        status,
    });
    output.show(&Vec::from_iter(all), |all| {
        let mut users = Users::default();
        let rows = all.iter().map(|EndpointRow { status, program }| {
            [
                status.endpoint.to_string(),
                status.interface.clone(),
                status.channel.to_string(),
                cell(status.process),
                cell(program.as_ref()),
                users.name(status.user),
                status.claims.to_string(),
                status.frames.received.to_string(),
                status.frames.sent.to_string(),
                status.dropped.received.to_string(),
                status.dropped.sent.to_string(),
                cell(status.static_endpoint.as_ref()),
            ]
        });
        let heading =
            "ENDPOINT INTERFACE CHANNEL PID PROGRAM USER CLAIMS FROM TO REFUSED LOST STATIC";
        table(heading, rows)
    })
}

#[derive(Serialize)]
struct PortRow {
    interface: String,
    #[serde(flatten)]
    port: Port,
}

pub(crate) fn ports(daemon: &mut Client, output: &mut Output) -> io::Result<()> {
    let mut all = Vec::new();
    for interface in daemon.interfaces()? {
        for port in daemon.ports(&interface.name)? {
            let interface = interface.name.clone();
            all.push(PortRow { interface, port });
        }
    }
    output.show(&all, |all| {
        let mut users = Users::default();
        let rows = all.iter().map(|PortRow { interface, port }| {
            [
                interface.clone(),
                port.claim.protocol.to_string(),
                PortRange::from(port).local(),
                (port.claim.remote).map_or("*".into(), |remote| remote.to_string()),
                (port.endpoint).map_or("kernel".into(), |number| number.to_string()),
                cell(port.channel),
                cell(port.process),
                users.name(port.user),
                cell(port.granted_by.as_ref()),
            ]
        });
        let heading = "INTERFACE PROTO LOCAL REMOTE ENDPOINT CHANNEL PID USER ALLOWED-BY";
        table(heading, rows)
    })
}

/// Prints flows as they arrive, because there may be a million.
pub(crate) fn flows(daemon: &mut Client, output: &mut Output) -> io::Result<()> {
    let stream = &mut output.stream;
    if output.is_json {
        let mut separator = "";
        write!(stream, "[")?;
        daemon.flows(|flow| {
            let separator = std::mem::replace(&mut separator, ",");
            write!(stream, "{separator}\n  {}", serde_json::to_string(&flow)?)
        })?;
        return writeln!(stream, "\n]");
    }
    let (mut widths, mut users) = ([0; 7], Users::default());
    let mut rows = vec![heading_row("PROTO LOCAL REMOTE OWNER USER STATE EXPIRES")];
    daemon.flows(|flow: FlowStatus| {
        if rows.len() == FLOW_BATCH {
            writeln!(stream, "{}", align(&mut widths, &rows))?;
            rows.clear();
        }
        rows.push([
            flow.protocol.to_string(),
            flow.local.to_string(),
            flow.remote.to_string(),
            flow.owner.to_string(),
            users.name(flow.user),
            flow.state,
            flow.expires.to_string(),
        ]);
        Ok(())
    })?;
    writeln!(stream, "{}", align(&mut widths, &rows))
}

/// Asks the daemon what it would do with a packet, and why.
pub(crate) fn explain(daemon: &mut Client, packet: Packet, output: &mut Output) -> io::Result<()> {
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
    let explanations = daemon.explain(PacketQuery {
        protocol,
        source: from.ip,
        source_port,
        destination: to.ip,
        destination_port,
    })?;
    output.show(&explanations, |all| {
        let rows = all.iter().map(|explanation| {
            let to = Vec::from_iter(explanation.to.iter().map(ToString::to_string)).join(", ");
            [
                explanation.interface.clone(),
                explanation.from.to_string(),
                explanation.verdict.clone(),
                cell(Some(to).filter(|_| explanation.verdict == "forward")),
                cell(explanation.dropped_as.as_ref()),
                explanation.rule.clone(),
            ]
        });
        table("INTERFACE FROM VERDICT TO COUNTED-AS WHY", rows)
    })
}
