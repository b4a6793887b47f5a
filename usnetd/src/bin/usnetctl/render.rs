//! Listings for people.

use std::iter;

use nix::unistd::{Uid, User};
use usnet_devices::control::{InterfaceStatus, Remote, Status};

use crate::Listed;

pub(crate) fn status(status: &Status) -> String {
    let Status {
        release,
        uptime,
        keeper,
        forwarder,
        flows,
        ..
    } = status;
    let user = user_name(status.user);
    let daemon = format!(
        "usnetd {release}, up {uptime} s; keeper {keeper}, forwarder {forwarder} as {user}; flows {flows}"
    );
    let counts = [
        ("PROTOTYPE", "DATAGRAMS", &status.prototype),
        ("CAPTURE", "FRAMES", &status.capture),
    ];
    let counts = counts
        .into_iter()
        .filter(|(.., counts)| !counts.is_empty())
        .map(|(title, unit, counts)| {
            table(
                [title, unit],
                counts
                    .iter()
                    .map(|(name, count)| [name.clone(), count.to_string()]),
            )
        });
    let sections = iter::once(daemon)
        .chain(status.interfaces.iter().map(interface))
        .chain(counts);
    sections.collect::<Vec<_>>().join("\n\n")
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
    let frames = frames.map(|(link, frames)| {
        [
            link.clone(),
            frames.received.to_string(),
            frames.sent.to_string(),
        ]
    });
    let mut parts = vec![summary, table(["LINK", "FROM", "TO"], frames)];
    let dropped = status.dropped.iter().filter(|(_, count)| **count > 0);
    let dropped: Vec<_> = dropped
        .map(|(reason, count)| [reason.clone(), count.to_string()])
        .collect();
    if !dropped.is_empty() {
        parts.push(table(["DROPPED", "FRAMES"], dropped));
    }
    parts.join("\n\n")
}

pub(crate) fn ports(ports: &[Listed]) -> String {
    let rows = ports.iter().map(|Listed { interface, port }| {
        [
            interface.clone(),
            port.claim.protocol.to_string(),
            Remote {
                address: port.claim.address.into(),
                port: port.claim.port,
            }
            .to_string(),
            port.claim
                .remote
                .map_or("*".into(), |remote| remote.to_string()),
            port.endpoint
                .map_or("kernel".into(), |endpoint| endpoint.to_string()),
            port.channel
                .map_or("-".into(), |channel| channel.to_string()),
            port.process
                .map_or("-".into(), |process| process.to_string()),
            user_name(port.user),
        ]
    });
    table(
        [
            "INTERFACE",
            "PROTO",
            "LOCAL",
            "REMOTE",
            "ENDPOINT",
            "CHANNEL",
            "PID",
            "USER",
        ],
        rows,
    )
}

fn user_name(user: u32) -> String {
    User::from_uid(Uid::from_raw(user))
        .ok()
        .flatten()
        .map_or_else(|| user.to_string(), |user| user.name)
}

fn table<const N: usize>(
    heading: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows: Vec<_> = iter::once(heading.map(String::from)).chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}
