//! `status`: the daemon's processes, confinement and counters.

use std::io;
use std::iter;

use usnet_control::{Client, Confinement, InterfaceStatus, Status};
use usnetd::log::printable;

use crate::output::Output;
use crate::table::{table, user_name};

/// Fails unless the daemon forwards on at least one interface, so that scripts can wait for that.
pub(crate) fn run(client: &mut Client, output: &mut Output) -> io::Result<()> {
    let status = client.status()?;
    output.show(&status, daemon)?;
    if (status.interfaces.iter()).all(|interface| interface.backend == "none") {
        return Err(io::Error::other("the daemon holds no interface at present"));
    }
    Ok(())
}

/// Describes the forwarder's confinement, with missing protections in capitals.
pub(crate) fn confinement(state: &Confinement) -> String {
    let pick = |is_on, on, off| if is_on { on } else { off };
    let capabilities = pick(state.no_capabilities, "no capabilities", "HAS CAPABILITIES");
    let privileges = pick(
        state.no_new_privileges,
        "no new privileges",
        "MAY GAIN PRIVILEGES",
    );
    let seccomp = pick(state.seccomp, "seccomp", "NO SECCOMP");
    let landlock = match state.landlock {
        Some(abi) => format!("Landlock {abi}"),
        None => "no Landlock in this kernel".into(),
    };
    format!("{capabilities}, {privileges}, {seccomp}, {landlock}")
}

fn daemon(status: &Status) -> String {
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
    let user = user_name(status.user);
    let summary = [
        format!(
            "usnetd {release}, up {uptime} s; supervisor {supervisor}, forwarder {forwarder} as {user}; workers {workers}, flows {flows}, connections {connections}"
        ),
        format!("confinement: {}", confinement(&status.confinement)),
        format!("on a crash: {on_crash}; forwarders that have failed: {crashes}"),
    ];
    let summary = summary.map(|line| printable(&line)).join("\n");
    let row = |name: &str, count: &u64| [name.into(), count.to_string()];
    let datagrams = status.prototype.iter().map(|(name, n)| row(name, n));
    let captured = [row("written", &capture.written), row("lost", &capture.lost)];
    let sections = iter::once(summary)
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
    let frames = frames.map(|(link, n)| [link.clone(), n.received.to_string(), n.sent.to_string()]);
    let mut parts = vec![printable(&summary), table(["LINK", "FROM", "TO"], frames)];
    let dropped = status.dropped.iter().filter(|(_, count)| **count > 0);
    let dropped =
        Vec::from_iter(dropped.map(|(reason, count)| [reason.clone(), count.to_string()]));
    if !dropped.is_empty() {
        parts.push(table(["DROPPED", "FRAMES"], dropped));
    }
    parts.join("\n\n")
}
