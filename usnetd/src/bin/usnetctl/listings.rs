//! `status`, `endpoints`, `ports` and `flows`.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::iter;

use nix::unistd::{Uid, User};
use serde::Serialize;
use usnet_control::{
    Client, Confinement, EndpointStatus, FlowStatus, InterfaceStatus, Port, Status,
};
use usnetd::host::listeners::process_name;
use usnetd::log::printable;
use usnetd::port_map::PortRange;

use crate::Output;
use crate::table::{Columns, cell, table};

/// So many flows are printed at a time. A column that has grown wider stays so.
const ALIGNED_FLOWS: usize = 10_000;

/// Users' names, each looked up once.
#[derive(Default)]
struct Users(BTreeMap<u32, String>);

impl Users {
    fn name(&mut self, user: u32) -> String {
        let look_up = || User::from_uid(Uid::from_raw(user)).ok().flatten();
        let name = || look_up().map_or_else(|| user.to_string(), |user| user.name);
        self.0.entry(user).or_insert_with(name).clone()
    }
}

pub(crate) fn confinement(confinement: &Confinement) -> String {
    let either = |is: bool, yes: &str, no: &str| if is { yes } else { no }.to_owned();
    [
        either(
            confinement.no_capabilities,
            "no capabilities",
            "HAS CAPABILITIES",
        ),
        either(
            confinement.no_new_privileges,
            "no new privileges",
            "MAY GAIN PRIVILEGES",
        ),
        either(confinement.seccomp, "seccomp", "NO SECCOMP"),
        (confinement.landlock).map_or("no Landlock in this kernel".into(), |abi| {
            format!("Landlock {abi}")
        }),
    ]
    .join(", ")
}

pub(crate) fn status(status: &Status) -> String {
    let Status {
        release,
        uptime,
        supervisor,
        forwarder,
        workers,
        flows,
        connections,
        on_crash,
        crashes,
        capture,
        ..
    } = status;
    let user = Users::default().name(status.user);
    let daemon = [
        format!(
            "usnetd {release}, up {uptime} s; supervisor {supervisor}, forwarder {forwarder} as {user}; workers {workers}, flows {flows}, connections {connections}"
        ),
        format!("confinement: {}", confinement(&status.confinement)),
        format!("on a crash: {on_crash}; forwarders that have failed: {crashes}"),
    ];
    let daemon = daemon.map(|line| printable(&line)).join("\n");
    let row = |name: &str, count: &u64| [name.into(), count.to_string()];
    let datagrams = status.prototype.iter().map(|(name, n)| row(name, n));
    let captured = [row("written", &capture.written), row("lost", &capture.lost)];
    let sections = iter::once(daemon)
        .chain(status.interfaces.iter().map(interface))
        .chain((datagrams.len() > 0).then(|| table(["PROTOTYPE", "DATAGRAMS"], datagrams)))
        .chain((*capture != Default::default()).then(|| table(["CAPTURE", "FRAMES"], captured)));
    Vec::from_iter(sections).join("\n\n")
}

fn interface(status: &InterfaceStatus) -> String {
    let InterfaceStatus {
        interface,
        backend,
        queues,
        endpoints,
        claims,
        answered,
        ..
    } = status;
    let summary = format!(
        "{}: backend {backend}, queues {queues}, MTU {}, endpoints {endpoints}, claims {claims}, answered {answered}",
        interface.name, interface.mtu
    );
    let frames = status.frames.iter().rev();
    let frames =
        frames.map(|(link, it)| [link.clone(), it.received.to_string(), it.sent.to_string()]);
    let mut parts = vec![printable(&summary), table(["LINK", "FROM", "TO"], frames)];
    let dropped = status.dropped.iter().filter(|(_, count)| **count > 0);
    let dropped =
        Vec::from_iter(dropped.map(|(reason, count)| [reason.clone(), count.to_string()]));
    if !dropped.is_empty() {
        parts.push(table(["DROPPED", "FRAMES"], dropped));
    }
    parts.join("\n\n")
}

#[derive(Serialize)]
struct NamedEndpoint {
    #[serde(flatten)]
    status: EndpointStatus,
    /// What its process calls itself.
    program: Option<String>,
}

pub(crate) fn endpoints(daemon: &mut Client, output: &mut Output) -> io::Result<()> {
    let all = daemon.endpoints()?.into_iter().map(|status| NamedEndpoint {
        program: status.process.and_then(|id| process_name(id as u32)),
        status,
    });
    output.show(&Vec::from_iter(all), |all| {
        let mut users = Users::default();
        let rows = all.iter().map(|NamedEndpoint { status, program }| {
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
        table(words(heading), rows)
    })
}

fn words<const N: usize>(heading: &str) -> [&str; N] {
    let mut words = heading.split(' ');
    std::array::from_fn(|_| words.next().unwrap_or_default())
}

#[derive(Serialize)]
struct PlacedPort {
    interface: String,
    #[serde(flatten)]
    port: Port,
}

pub(crate) fn ports(daemon: &mut Client, output: &mut Output) -> io::Result<()> {
    let mut all = Vec::new();
    for interface in daemon.interfaces()? {
        let ports = daemon.ports(&interface.name)?.into_iter();
        all.extend(ports.map(|port| PlacedPort {
            interface: interface.name.clone(),
            port,
        }));
    }
    output.show(&all, |all| {
        let mut users = Users::default();
        let rows = all.iter().map(|PlacedPort { interface, port }| {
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
        table(
            words("INTERFACE PROTO LOCAL REMOTE ENDPOINT CHANNEL PID USER ALLOWED-BY"),
            rows,
        )
    })
}

/// There may be a million, so they are not kept.
pub(crate) fn flows(daemon: &mut Client, output: &mut Output) -> io::Result<()> {
    let stream = &mut output.stream;
    if output.is_json {
        let mut before = "";
        write!(stream, "[")?;
        daemon.flows(|flow| {
            let before = std::mem::replace(&mut before, ",");
            write!(stream, "{before}\n  {}", serde_json::to_string(&flow)?)
        })?;
        return writeln!(stream, "\n]");
    }
    let heading = words("PROTO LOCAL REMOTE OWNER USER STATE EXPIRES");
    let (mut columns, mut users) = (Columns::for_heading(heading), Users::default());
    let mut rows = vec![heading.map(String::from)];
    let mut print = |rows: &mut Vec<[String; 7]>| {
        rows.iter().for_each(|row| columns.fit(row));
        (rows.drain(..)).try_for_each(|row| writeln!(stream, "{}", columns.line(&row)))
    };
    daemon.flows(|flow: FlowStatus| {
        rows.push([
            flow.protocol.to_string(),
            flow.local.to_string(),
            flow.remote.to_string(),
            flow.owner.to_string(),
            users.name(flow.user),
            flow.state,
            flow.expires.to_string(),
        ]);
        match rows.len() {
            ALIGNED_FLOWS.. => print(&mut rows),
            _ => Ok(()),
        }
    })?;
    print(&mut rows)
}
