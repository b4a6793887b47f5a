//! `explain`: asks the daemon what it would do with a packet, and why.

use std::io;

use usnet_control::{Client, Explanation, PacketQuery, Protocol};

use crate::options::Address;
use crate::output::Output;
use crate::table::{cell, table};

/// The source port if none is given: the first of the ephemeral range (RFC 6335, section 6).
const DEFAULT_SOURCE_PORT: u16 = 49_152;

pub(crate) fn run(
    daemon: &mut Client,
    mut protocol: Protocol,
    source: Address,
    destination: Address,
    output: &mut Output,
) -> io::Result<()> {
    let (source_port, destination_port) =
        match (protocol.has_ports(), source.port, destination.port) {
            (true, from, Some(to)) => (from.unwrap_or(DEFAULT_SOURCE_PORT), to),
            (true, _, None) => {
                return Err(io::Error::other(format!("{protocol} needs DST's port")));
            }
            (false, None, None) => (0, 0),
            (false, ..) => return Err(io::Error::other(format!("{protocol} has no ports"))),
        };
    // As in a rule, `icmp` also stands for ICMPv6.
    if protocol == Protocol::ICMP && destination.ip.is_ipv6() {
        protocol = Protocol::ICMPV6;
    }
    let explanations = daemon.explain(PacketQuery {
        protocol,
        source: source.ip,
        source_port,
        destination: destination.ip,
        destination_port,
    })?;
    let heading = ["INTERFACE", "FROM", "VERDICT", "TO", "COUNTED-AS", "WHY"];
    output.show(&explanations, |all| table(heading, all.iter().map(row)))
}

fn row(explanation: &Explanation) -> [String; 6] {
    let to = Vec::from_iter(explanation.to.iter().map(ToString::to_string)).join(", ");
    [
        explanation.interface.clone(),
        explanation.from.to_string(),
        explanation.verdict.clone(),
        cell(Some(to).filter(|_| explanation.verdict == "forward")),
        cell(explanation.dropped_as.as_ref()),
        explanation.rule.clone(),
    ]
}
