//! `endpoints`, `ports` and `flows`: the commands that print one table.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde::Serialize;
use usnet_control::{Client, EndpointStatus, FlowStatus, Port};
use usnetd::host::listeners::process_name;
use usnetd::port_map::PortRange;

use crate::output::Output;
use crate::table::{Columns, cell, table, user_name};

/// Flows are printed in batches of this size. Columns can widen from one batch to the next.
const FLOW_BATCH: usize = 10_000;

/// A cache of user names, by uid.
#[derive(Default)]
struct Users(BTreeMap<u32, String>);

impl Users {
    fn name(&mut self, uid: u32) -> String {
        self.0.entry(uid).or_insert_with(|| user_name(uid)).clone()
    }
}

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
        table(words(heading), rows)
    })
}

fn words<const N: usize>(heading: &str) -> [&str; N] {
    let mut words = heading.split(' ');
    std::array::from_fn(|_| words.next().unwrap_or_default())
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
        let ports = daemon.ports(&interface.name)?.into_iter();
        all.extend(ports.map(|port| PortRow {
            interface: interface.name.clone(),
            port,
        }));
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
        table(
            words("INTERFACE PROTO LOCAL REMOTE ENDPOINT CHANNEL PID USER ALLOWED-BY"),
            rows,
        )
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
            FLOW_BATCH.. => print(&mut rows),
            _ => Ok(()),
        }
    })?;
    print(&mut rows)
}
