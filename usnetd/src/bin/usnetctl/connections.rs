//! `connections` and `kill`: list the sockets inside services, and abort their TCP connections.

use std::io::{self, ErrorKind};

use serde::Serialize;
use usnet_control::{Client, Protocol, Query, SocketFilter, SocketStatus};

use crate::options::SocketArgs;
use crate::output::{Listing, Output, cell, notice};
use crate::services::{self, Activity, Asker, Service};

const HEADING: &str =
    "PROTO STATE LOCAL REMOTE RECV-Q SEND-Q RTT CWND RETRANS ACKED RECEIVED DROPS AGE PID PROGRAM";

#[derive(Serialize)]
struct Row<'a> {
    program: Option<&'a str>,
    process: Option<i32>,
    user: u32,
    endpoint: u16,
    #[serde(flatten)]
    socket: &'a SocketStatus,
}

pub(crate) fn list(
    daemon: &mut Client,
    wanted: &SocketArgs,
    output: &mut Output,
) -> io::Result<()> {
    run(daemon, wanted, &Query::List(filter(wanted)), output).map(drop)
}

pub(crate) fn kill(
    daemon: &mut Client,
    wanted: &SocketArgs,
    all: bool,
    output: &mut Output,
) -> io::Result<()> {
    let filter = filter(wanted);
    if filter.protocols.contains(&Protocol::UDP) {
        return Err(io::Error::other("`kill` ends only TCP connections"));
    }
    let names_services =
        !(wanted.pids.is_empty() && wanted.programs.is_empty() && wanted.users.is_empty());
    let without_protocol = SocketFilter {
        protocols: Vec::new(),
        ..filter.clone()
    };
    if !all && !names_services && without_protocol == SocketFilter::default() {
        return Err(io::Error::other(
            "give a filter, or --all to end every connection",
        ));
    }
    match run(daemon, wanted, &Query::Kill(filter), output)? {
        0 => Err(io::Error::other("no connection matches")),
        _ => Ok(()),
    }
}

fn filter(wanted: &SocketArgs) -> SocketFilter {
    SocketFilter {
        protocols: wanted.protocols.clone(),
        states: wanted.states.clone(),
        local: wanted.local.clone(),
        remote: wanted.remote.clone(),
        ports: wanted.ports.clone(),
        local_ports: wanted.local_ports.clone(),
        remote_ports: wanted.remote_ports.clone(),
    }
}

fn is_wanted(service: &Service, wanted: &SocketArgs) -> bool {
    fn allows<T: PartialEq>(list: &[T], value: Option<&T>) -> bool {
        list.is_empty() || value.is_some_and(|it| list.contains(it))
    }
    allows(&wanted.pids, service.status.process.as_ref())
        && allows(&wanted.programs, service.program.as_ref())
        && allows(&wanted.users, Some(&service.status.user))
}

/// Prints the answers, and returns how many sockets they had. Fails at the end if one is missing.
fn run(
    daemon: &mut Client,
    wanted: &SocketArgs,
    query: &Query,
    output: &mut Output,
) -> io::Result<usize> {
    let mut all = services::all(daemon)?;
    // A static endpoint without a process has no sockets.
    all.retain(|it| {
        it.is_visible()
            && !it.is_duplicate()
            && it.status.process.is_some()
            && is_wanted(it, wanted)
    });
    // All at once, so that many stopped services cost only one timeout.
    services::ping(daemon, &mut all);

    let (mut listing, mut asker) = (Listing::new(output, HEADING), Asker::default());
    let (mut count, mut failures, mut printed) = (0, 0, Ok(()));
    for service in &all {
        let (name, mut sockets) = (service.name(), Vec::new());
        if service.status.first_endpoint.is_none() {
            notice(&format!(
                "{name} is left out: it has another stack, or a usnet_sockets that cannot be asked"
            ));
            // Its connections may match, and would survive.
            failures += usize::from(matches!(query, Query::Kill(_)));
            continue;
        }
        let problem = match service.state.and_then(Activity::problem) {
            Some(problem) => Some(format!("it {problem}")),
            // A service may exit meanwhile, for example because its connection was killed.
            None => (asker.ask(daemon, service, query, &mut sockets).err())
                .filter(|error| error.kind() != ErrorKind::NotFound && !service.is_exiting())
                .map(|error| error.to_string()),
        };
        if let Some(problem) = problem {
            notice(&format!("{name} is not answering: {problem}"));
            failures += 1;
        }
        count += sockets.len();
        sockets.sort_unstable_by_key(|it| (it.protocol, it.remote.is_some(), it.local, it.remote));
        printed = printed.and_then(|()| print(&mut listing, service, &sockets));
        // A closed pipe ends a listing, but not a `kill`.
        if printed.is_err() && matches!(query, Query::List(_)) {
            break;
        }
    }
    printed.and_then(|()| listing.finish())?;
    match failures {
        0 => Ok(count),
        _ => Err(io::Error::other(format!(
            "services that have not answered: {failures}"
        ))),
    }
}

fn print(listing: &mut Listing<15>, service: &Service, sockets: &[SocketStatus]) -> io::Result<()> {
    sockets.iter().try_for_each(|socket| {
        let row = Row {
            program: service.program.as_deref(),
            process: service.status.process,
            user: service.status.user,
            endpoint: service.status.endpoint,
            socket,
        };
        listing.push(&row, cells)
    })
}

fn cells(row: &Row) -> [String; 15] {
    let (socket, tcp) = (row.socket, row.socket.tcp);
    let rtt = tcp.and_then(|it| it.rtt_us);
    [
        socket.protocol.to_string(),
        socket.state.to_string(),
        socket.local.to_string(),
        socket
            .remote
            .map_or_else(|| "*".into(), |it| it.to_string()),
        match socket.limit {
            Some(limit) => format!("{}/{limit}", socket.recv_queue),
            None => socket.recv_queue.to_string(),
        },
        socket.send_queue.to_string(),
        cell(rtt.map(|us| format!("{}.{:03}ms", us / 1000, us % 1000))),
        cell(tcp.map(|it| it.cwnd)),
        cell(tcp.map(|it| it.retrans)),
        cell(tcp.map(|it| it.bytes_acked)),
        cell(tcp.map(|it| it.bytes_received)),
        cell(socket.drops),
        cell(tcp.map(|it| age(it.age_ms / 1000))),
        cell(row.process),
        cell(row.program),
    ]
}

/// The two largest units.
fn age(seconds: u64) -> String {
    let (minutes, hours) = (seconds / 60, seconds / 3600);
    match seconds {
        ..60 => format!("{seconds}s"),
        60..3600 => format!("{minutes}m{:02}s", seconds % 60),
        3600..86_400 => format!("{hours}h{:02}m", minutes % 60),
        _ => format!("{}d{:02}h", hours / 24, hours % 24),
    }
}
