//! `allow`, `revoke`, `reload` and `explain`.

use std::io;
use std::path::Path;

use usnet_control::{Client, Explanation, LinkName, PacketQuery, Protocol};
use usnetd::admin::{self, AdminRequest};
use usnetd::host::listeners::{self, Unreachable};
use usnetd::permits::{Origin, Permit, Target};

use crate::options::{End, Ports};
use crate::table::{cell, table};
use crate::{Output, tell};

/// Stands for the port of a peer that begins an exchange.
const ANY_PORT: u16 = 49_152;

fn permit(
    Ports {
        rule,
        from,
        interface,
    }: Ports,
    to: Option<Target>,
) -> io::Result<AdminRequest> {
    let rule = match from {
        Some(peers) => rule.narrowed(peers).map_err(io::Error::other)?,
        None => rule,
    };
    Ok(AdminRequest::Amend(Permit {
        rule,
        interface,
        to,
        origin: Origin::Usnetctl,
    }))
}

/// Has the daemon change its rules, and warns of each listener that this cuts off.
fn change(control: &Path, command: AdminRequest) -> io::Result<()> {
    let cut_off = || listeners::claims(control).and_then(|all| listeners::unreachable(&all));
    let before = cut_off().unwrap_or_default();
    let warnings = admin::call(control, command)?;
    let is_new = |now: &Unreachable| before.iter().all(|it| it.port != now.port);
    let new = Vec::from_iter(cut_off().into_iter().flatten().filter(is_new));
    for warning in warnings.into_iter().chain(listeners::describe(&new)) {
        tell(&format!("warning: {warning}"));
    }
    Ok(())
}

pub(crate) fn reload(control: &Path) -> io::Result<()> {
    change(control, AdminRequest::Reload)
}

pub(crate) fn revoke(control: &Path, ports: Ports) -> io::Result<()> {
    change(control, permit(ports, None)?)
}

pub(crate) fn allow(control: &Path, mut ports: Ports, to: LinkName) -> io::Result<()> {
    ports.rule.refuse_bare_port().map_err(io::Error::other)?;
    let target = match to {
        LinkName::Host => Target::Kernel,
        _ => {
            let all = Client::connect(control)?.endpoints()?;
            let why = format!("{to} is neither the kernel nor in `usnetctl endpoints`");
            let named = all.iter().find(|it| LinkName::Endpoint(it.endpoint) == to);
            let named = named.ok_or(io::Error::other(why))?;
            if *ports.interface.get_or_insert(named.interface.clone()) != named.interface {
                return Err(io::Error::other(format!("{to} is on {}", named.interface)));
            }
            match (named.static_endpoint.clone(), named.process, named.user) {
                (Some(name), ..) => Target::StaticEndpoint(name),
                (None, Some(id @ 1..), user) => Target::Process { id, user },
                _ => {
                    let why = "is outside usnetd's PID namespace, and could not be known again";
                    return Err(io::Error::other(format!("the process of {to} {why}")));
                }
            }
        }
    };
    change(control, permit(ports, Some(target))?)
}

pub(crate) fn explain(
    daemon: &mut Client,
    mut protocol: Protocol,
    [source, destination]: [End; 2],
    output: &mut Output,
) -> io::Result<()> {
    let ports = match (protocol.has_ports(), source.1, destination.1) {
        (true, from, Some(to)) => (from.unwrap_or(ANY_PORT), to),
        (true, _, None) => return Err(io::Error::other(format!("{protocol} needs DST's port"))),
        (false, None, None) => (0, 0),
        (false, ..) => return Err(io::Error::other(format!("{protocol} has no ports"))),
    };
    // As in a rule.
    if protocol == Protocol::ICMP && destination.0.is_ipv6() {
        protocol = Protocol::ICMPV6;
    }
    let explanations = daemon.explain(PacketQuery {
        protocol,
        source: source.0,
        source_port: ports.0,
        destination: destination.0,
        destination_port: ports.1,
    })?;
    output.show(&explanations, |all| {
        let row = |it: &Explanation| {
            let to = Vec::from_iter(it.to.iter().map(ToString::to_string)).join(", ");
            [
                it.interface.clone(),
                it.from.to_string(),
                it.verdict.clone(),
                cell(Some(to).filter(|_| it.verdict == "forward")),
                cell(it.dropped_as.as_ref()),
                it.rule.clone(),
            ]
        };
        table(
            ["INTERFACE", "FROM", "VERDICT", "TO", "COUNTED-AS", "WHY"],
            all.iter().map(row),
        )
    })
}
