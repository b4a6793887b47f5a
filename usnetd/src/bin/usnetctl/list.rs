//! `endpoints` and `flows`.

use std::collections::BTreeMap;
use std::io;

use serde::Serialize;
use usnet_control::{Client, FlowStatus, LinkName};

use crate::output::{Listing, Output, Users, cell, table};
use crate::services::{self, Service};

pub(crate) fn endpoints(daemon: &mut Client, output: &mut Output) -> io::Result<()> {
    let mut all = services::all(daemon)?;
    services::ping(daemon, &mut all);
    output.show(&all, |all| {
        let mut users = Users::default();
        let rows = all.iter().map(
            |Service {
                 status,
                 program,
                 state,
             }| {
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
                    cell(*state),
                ]
            },
        );
        let heading =
            "ENDPOINT INTERFACE CHANNEL PID PROGRAM USER CLAIMS FROM TO REFUSED LOST STATIC STATE";
        table(heading, rows)
    })
}

#[derive(Serialize)]
struct FlowRow<'a> {
    #[serde(flatten)]
    flow: FlowStatus,
    process: Option<i32>,
    program: Option<&'a str>,
}

/// Prints flows as they arrive, because there may be a million.
pub(crate) fn flows(daemon: &mut Client, output: &mut Output) -> io::Result<()> {
    let all = services::all(daemon)?;
    let owners = BTreeMap::from_iter(
        all.iter()
            .map(|it| (LinkName::Endpoint(it.status.endpoint), it)),
    );
    let heading = "PROTO LOCAL REMOTE OWNER USER STATE EXPIRES";
    let (mut listing, mut users) = (Listing::new(output, heading), Users::default());
    daemon.flows(|flow| {
        let owner = owners.get(&flow.owner);
        let row = FlowRow {
            process: owner.and_then(|it| it.status.process),
            program: owner.and_then(|it| it.program.as_deref()),
            flow,
        };
        listing.push(&row, |FlowRow { flow, .. }| {
            [
                flow.protocol.to_string(),
                flow.local.to_string(),
                flow.remote.to_string(),
                owner.map_or_else(|| flow.owner.to_string(), |it| it.name()),
                users.name(flow.user),
                flow.state.clone(),
                flow.expires.to_string(),
            ]
        })
    })?;
    listing.finish()
}
