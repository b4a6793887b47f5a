//! `ports`: lists the claims, with each pool of ephemeral ports as one row.

use std::collections::BTreeMap;
use std::io;

use serde::Serialize;
use usnet_control::{Claim, Client, Port, Protocol};
use usnet_devices::host::ephemeral_ports;
use usnetd::port_map::PortRange;

use crate::output::{Output, Users, cell, table};
use crate::services::{self, Activity};

/// This many of one endpoint's ephemeral ports on one address are a pool.
const MIN_POOL: usize = 4;

#[derive(Serialize)]
struct Row {
    interface: String,
    #[serde(flatten)]
    port: Port,
    program: Option<String>,
    state: Option<Activity>,
    /// A named stack claims a TCP port only to listen on it.
    #[serde(skip)]
    is_listener: bool,
}

/// Only the table merges pools, and only without `shows_all`.
pub(crate) fn run(daemon: &mut Client, shows_all: bool, output: &mut Output) -> io::Result<()> {
    let mut holders = services::all(daemon)?;
    holders.retain(|it| it.status.claims > 0);
    services::ping(daemon, &mut holders);
    let holders = BTreeMap::from_iter(holders.iter().map(|it| (u32::from(it.status.endpoint), it)));
    let mut all = Vec::new();
    for interface in daemon.interfaces()? {
        for port in daemon.ports(&interface.name)? {
            let holder = port.endpoint.and_then(|number| holders.get(&number));
            all.push(Row {
                interface: interface.name.clone(),
                program: holder.and_then(|it| it.program.clone()),
                state: holder.and_then(|it| it.state),
                is_listener: port.claim.protocol == Protocol::TCP
                    && holder.is_some_and(|it| it.status.first_endpoint.is_some()),
                port,
            });
        }
    }
    output.show(&all, |all| {
        let mut users = Users::default();
        let rows = merge_pools(all, shows_all).into_iter().map(|(row, local)| {
            let port = &row.port;
            [
                row.interface.clone(),
                port.claim.protocol.to_string(),
                local,
                (port.claim.remote).map_or("*".into(), |remote| remote.to_string()),
                match port.endpoint {
                    Some(number) => number.to_string(),
                    None if port.is_relayed => "relay".into(),
                    None => "kernel".into(),
                },
                cell(port.channel),
                cell(port.process),
                users.name(port.user),
                cell(port.granted_by.as_ref()),
                cell(row.state),
                cell(row.program.as_ref()),
            ]
        });
        table(
            "INTERFACE PROTO LOCAL REMOTE ENDPOINT CHANNEL PID USER ALLOWED-BY STATE PROGRAM",
            rows,
        )
    })
}

/// The rows to print, each with its `LOCAL` cell. A pool takes the place of its first port.
fn merge_pools(all: &[Row], shows_all: bool) -> Vec<(&Row, String)> {
    let ephemeral = ephemeral_ports();
    // A pool is an endpoint's claims that differ only in their ports.
    let pool_of = |row: &Row| {
        let Port {
            claim, endpoint, ..
        } = row.port;
        let may_merge = !shows_all && !row.is_listener && row.port.granted_by.is_none();
        claim
            .port
            .filter(|it| may_merge && ephemeral.contains(it))?;
        Some((
            endpoint?,
            Claim {
                port: None,
                ..claim
            },
        ))
    };
    // The daemon lists claims in the order of their ports.
    let mut pools = BTreeMap::<_, Vec<u16>>::new();
    for row in all {
        if let Some(pool) = pool_of(row) {
            pools.entry(pool).or_default().extend(row.port.claim.port);
        }
    }
    let mut rows = Vec::new();
    for row in all {
        match pool_of(row).map(|pool| &pools[&pool][..]) {
            Some(numbers @ &[first, .., last]) if numbers.len() >= MIN_POOL => {
                if row.port.claim.port == Some(first) {
                    let span = PortRange::new(row.port.claim, &(first..=last)).local();
                    rows.push((row, format!("{span}({})", numbers.len())));
                }
            }
            _ => rows.push((row, PortRange::from(&row.port).local())),
        }
    }
    rows
}
