//! `ports`: lists the claims, with each pool of ephemeral ports as one row.

use std::collections::BTreeMap;
use std::io;

use serde::Serialize;
use usnet_control::{Claim, Client, Port};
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
}

/// JSON always has every claim. The table has if `shows_all` is set.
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
                (port.endpoint).map_or("kernel".into(), |number| number.to_string()),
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
    let pool_of = |Row { port, .. }: &Row| {
        let number = port
            .claim
            .port
            .filter(|it| ephemeral.contains(it) && port.granted_by.is_none() && !shows_all)?;
        Some((
            (
                port.endpoint?,
                Claim {
                    port: None,
                    ..port.claim
                },
            ),
            number,
        ))
    };
    let mut pools = BTreeMap::<_, Vec<u16>>::new();
    for (pool, number) in all.iter().filter_map(pool_of) {
        pools.entry(pool).or_default().push(number);
    }
    pools.retain(|_, numbers| numbers.len() >= MIN_POOL);
    let rows = all.iter().filter_map(|row| {
        let Some((numbers, own)) =
            pool_of(row).and_then(|(pool, own)| Some((pools.get(&pool)?, own)))
        else {
            return Some((row, PortRange::from(&row.port).local()));
        };
        // The daemon lists claims in the order of their ports.
        let span = PortRange::new(row.port.claim, &(own..=*numbers.last()?));
        (own == numbers[0]).then(|| (row, format!("{} ({} ports)", span.local(), numbers.len())))
    });
    rows.collect()
}
