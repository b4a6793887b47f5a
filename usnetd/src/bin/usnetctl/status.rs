//! `status`: the daemon's processes, confinement and counters.

use std::io;

use usnet_control::{Client, Confinement, InterfaceStatus, Status};
use usnetd::log::printable;

use crate::output::{Output, Users, table};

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
    let no_new = state.no_new_privileges;
    let privileges = pick(no_new, "no new privileges", "MAY GAIN PRIVILEGES");
    let seccomp = pick(state.seccomp, "seccomp", "NO SECCOMP");
    let landlock = match state.landlock {
        Some(abi) => format!("Landlock {abi}"),
        None => "no Landlock in this kernel".into(),
    };
    format!("{capabilities}, {privileges}, {seccomp}, {landlock}")
}

fn daemon(status: &Status) -> String {
    let (release, uptime, crashes) = (&status.release, status.uptime, status.crashes);
    let (on_crash, user) = (&status.on_crash, Users::default().name(status.user));
    let summary = [
        format!(
            "usnetd {release}, up {uptime} s; supervisor {}, forwarder {} as {user}; workers {}, flows {}, connections {}",
            status.supervisor, status.forwarder, status.workers, status.flows, status.connections
        ),
        format!("confinement: {}", confinement(&status.confinement)),
        format!("on a crash: {on_crash}; forwarders that have failed: {crashes}"),
    ];
    let mut lines = Vec::from(summary.map(|line| printable(&line)));
    if status.relays > 0 || status.relay_outgoing {
        let outgoing = if status.relay_outgoing {
            "relayed"
        } else {
            "not relayed"
        };
        lines.push(format!(
            "relays: {}; outgoing connections are {outgoing}",
            status.relays
        ));
    }
    let mut sections = vec![lines.join("\n")];
    sections.extend(status.interfaces.iter().map(interface));
    sections.extend(counts("PROTOTYPE DATAGRAMS", &status.prototype));
    let capture = &status.capture;
    if *capture != Default::default() {
        let frames = [("written", &capture.written), ("lost", &capture.lost)];
        sections.extend(counts("CAPTURE FRAMES", frames));
    }
    sections.join("\n\n")
}

fn interface(status: &InterfaceStatus) -> String {
    let (name, mtu) = (&status.interface.name, status.interface.mtu);
    let summary = format!(
        "{name}: backend {}, queues {}, MTU {mtu}, endpoints {}, claims {}, answered {}",
        status.backend, status.queues, status.endpoints, status.claims, status.answered
    );
    let frames = status.frames.iter().rev();
    let frames = frames.map(|(link, n)| [link.clone(), n.received.to_string(), n.sent.to_string()]);
    let mut sections = vec![printable(&summary), table("LINK FROM TO", frames)];
    let dropped = status.dropped.iter().filter(|(_, count)| **count > 0);
    sections.extend(counts("DROPPED FRAMES", dropped));
    sections.join("\n\n")
}

/// A table of named counters, unless there are none.
fn counts<'a>(
    heading: &str,
    all: impl IntoIterator<Item = (impl ToString, &'a u64)>,
) -> Option<String> {
    let rows = Vec::from_iter((all.into_iter()).map(|(name, n)| [name.to_string(), n.to_string()]));
    (!rows.is_empty()).then(|| table(heading, rows))
}
