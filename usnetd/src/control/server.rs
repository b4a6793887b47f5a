//! Accepts connections on the control socket, and answers the requests that
//! `docs/reference/protocol.md` specifies.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;
use usnet_control::{
    Channel, ChannelKind, Code, Filter, MAX_UPDATE, Refusal, Reply, Request, VERSION, Versioned,
    WantedClaim,
};
use usnet_devices::channel::unix;
use usnet_packet::Capabilities;
use usnet_sys::{Seqpacket, SeqpacketListener, close_with_timeout};

use super::channels::ChannelOptions;
use super::clients::{ClientId, ClientKind, Inspectable};
use super::registry::Registry;
use super::supervisor_client::OrRefusal;
use super::{claiming, explain, inspection, reports};
use crate::dataplane::Worker;
use crate::ipc::PrivilegedRequest::EnlargeBuffers;

/// How many of the channel kinds in a request are tried.
const MAX_CHANNEL_KINDS: usize = 4;
const MAX_CAPTURES: usize = 8;
/// How many of a rival's waiting requests are served before its port is refused to another client.
const MAX_CATCH_UP: usize = 32;

/// Whether a request is served in its turn, or early because another client's claim depends on it.
#[derive(Clone, Copy, PartialEq)]
enum Turn {
    Own,
    Early,
}

/// Accepts one connection. Returns whether more may be waiting.
pub(crate) fn accept(listener: &SeqpacketListener, registry: &mut Registry) -> bool {
    let accepted = listener.accept();
    let (peer, socket) = match accepted.and_then(|it| Ok((it.peer()?, Arc::new(it)))) {
        Ok(accepted) => accepted,
        Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
        Err(error) => {
            tracing::warn!("could not accept a control connection: {error}");
            return false;
        }
    };
    let kind = ClientKind::Control(Arc::clone(&socket));
    if let Err(refusal) = registry.clients.add(kind, Some(peer.pid()), peer.uid()) {
        let _ = socket.send(&Reply::Refused(refusal));
        close_with_timeout(socket);
    }
    true
}

/// Handles one event on a client's fd. Returns whether more may be waiting.
pub(crate) fn handle_event(client: ClientId, registry: &mut Registry) -> bool {
    match registry.clients.table.get(&client).map(|it| &it.kind) {
        Some(ClientKind::Control(_)) => return serve_next(client, Turn::Own, registry),
        Some(ClientKind::Static(_)) => {
            let (supervisor, interfaces) = (&registry.supervisor, &registry.interfaces);
            let open = |interface, socket: OwnedFd| {
                supervisor.request_io(EnlargeBuffers, &[socket.as_fd()])?;
                unix::open(socket, interfaces[interface].mtu)
            };
            return registry.clients.accept_static(client, open).is_some();
        }
        // Its pidfd is readable, so the process has exited.
        Some(ClientKind::Legacy(..)) => registry.remove_client(client),
        None => {}
    }
    false
}

/// Serves a client's next request, or removes the client if it has ended. Returns whether it served one.
fn serve_next(client: ClientId, turn: Turn, registry: &mut Registry) -> bool {
    let Some(ClientKind::Control(socket)) = registry.clients.table.get(&client).map(|it| &it.kind)
    else {
        return false;
    };
    match serve((client, turn), &Arc::clone(socket), registry) {
        Ok(()) => return true,
        Err(error)
            if error.kind() == ErrorKind::WouldBlock && !registry.clients[client].has_exited() => {}
        Err(_) => registry.remove_client(client),
    }
    false
}

fn serve(client: (ClientId, Turn), socket: &Seqpacket, registry: &mut Registry) -> io::Result<()> {
    let mut fds = Vec::new();
    let result = match socket.receive_into(&mut fds) {
        Ok(message) => execute(
            message,
            &Vec::from_iter(fds.iter().map(AsFd::as_fd)),
            client,
            registry,
        ),
        Err(error) if error.kind() == ErrorKind::InvalidData => {
            Err(Refusal::new(Code::Invalid, error))
        }
        Err(error) => return Err(error),
    };
    // Close before replying: our copy of a shadow socket would keep the client from rebinding its port.
    if !fds.is_empty() {
        close_with_timeout(fds);
    }
    // Without a supervisor this process is about to exit, and the client will ask the next daemon. The
    // client would take a refusal as final, and removing it would reset its peers: do neither.
    let has_failed = match &result {
        Ok((Reply::Updated { refusals }, _)) => refusals.iter().any(Option::is_some),
        other => other.is_err(),
    };
    if has_failed && registry.supervisor.socket.is_hung_up() {
        return Ok(());
    }
    let (reply, fds) = result.unwrap_or_else(|refusal| (Reply::Refused(refusal), Vec::new()));
    // `EAGAIN` means that the client does not read its replies. It is fatal like any other error.
    socket.send_with_fds(&reply, &fds).map_err(io::Error::other)
}

/// Executes a request, which came with `fds`. Returns the reply and the fds to send with it.
fn execute(
    message: Value,
    fds: &[BorrowedFd],
    (client, turn): (ClientId, Turn),
    registry: &mut Registry,
) -> OrRefusal<(Reply, Vec<OwnedFd>)> {
    // Check the version first, since another version's request may not parse.
    if message.get("version").and_then(Value::as_u64) != Some(VERSION.into()) {
        let why = format_args!("this usnetd speaks \"version\": {VERSION}");
        return Err(Refusal::new(Code::Version, why));
    }
    let request = Versioned::<Request>::deserialize(message);
    let (user, done) = (registry.clients[client].user, |()| Reply::Done);
    let reply = match request.map_err(|it| Refusal::new(Code::Invalid, it))?.body {
        request
            if registry.clients[client].relay.is_some()
                && !matches!(request, Request::Report { .. }) =>
        {
            return Err(Refusal::new(Code::Denied, "a relay may only report"));
        }
        Request::Interfaces => registry.interfaces.to_reply(),
        Request::Watch => {
            registry.clients.get_mut(client).watches_interfaces = true;
            registry.interfaces.to_reply()
        }
        Request::Attach {
            interface,
            pairs,
            offloads,
            channels,
            stack,
            addresses,
            inspectable,
        } => {
            registry
                .clients
                .name_stack(client, stack, addresses.clone())?;
            check_own_addresses(addresses, client, registry)?;
            let kinds = match channels.len() {
                0 => &[ChannelKind::Ring],
                len => &channels[..len.min(MAX_CHANNEL_KINDS)],
            };
            let options = ChannelOptions {
                kinds,
                pairs,
                offloads,
            };
            let interface = registry.interfaces.find(&interface)?;
            let (channel, fds) = registry.attach(client, interface, options)?;
            registry.clients.get_mut(client).inspectable =
                (inspectable && stack.is_some()).then(Inspectable::default);
            let mtu = registry.interfaces[interface].mtu;
            let reply = Reply::Attached {
                capabilities: match channel {
                    Channel::Ring(_) => Capabilities::offloading(mtu),
                    _ => Capabilities::plain(mtu),
                },
                rss: matches!(channel, Channel::Ring(layout) if layout.pairs > 1)
                    .then(|| registry.config.rss.clone()),
                channel,
                kernel: registry.config.settings.kernel,
                stack,
            };
            return Ok((reply, fds));
        }
        Request::Claim { claim, shared } => {
            let socket = fds.len().checked_sub(1);
            let wanted = WantedClaim {
                shared,
                socket,
                ..claim.into()
            };
            let refusal = make_claims(&[wanted], fds, (client, turn), registry)?
                .pop()
                .flatten();
            refusal.map_or(Ok(Reply::Done), Err)?
        }
        Request::Release(claim) => match claiming::release(registry, client, &[claim])? {
            0 => {
                return Err(Refusal::new(
                    Code::NotFound,
                    format_args!("this endpoint does not hold {claim}"),
                ));
            }
            _ => Reply::Done,
        },
        Request::Update { release, claim } => {
            if release.len().max(claim.len()) > MAX_UPDATE {
                let why =
                    format_args!("an update has at most {MAX_UPDATE} releases and as many claims");
                return Err(Refusal::new(Code::Limit, why));
            }
            claiming::release(registry, client, &release)?;
            let refusals = make_claims(&claim, fds, (client, turn), registry)?;
            Reply::Updated { refusals }
        }
        Request::Capture(filter) => {
            start_capture(filter, fds.last().copied(), client, registry).map(done)?
        }
        Request::EndCapture => Reply::Captured(registry.clients.stop_capture(client)?),
        Request::Inspect { endpoint, process } => inspection::connect(
            &mut registry.clients,
            client,
            (endpoint, process),
            fds.last().copied(),
        )
        .map(done)?,
        Request::Report {
            inspections_read,
            counters,
        } => {
            inspection::take_report(
                registry.clients.get_mut(client),
                inspections_read,
                &counters,
            );
            Reply::Done
        }
        Request::Status => Reply::Status(reports::status(registry)),
        Request::Ports { interface, after } => reports::ports(registry, &interface, after, user)?,
        Request::Endpoints { after } => reports::endpoints(registry, after),
        Request::Flows { from } => reports::flows(&registry.workers, from, user),
        Request::Explain(packet) => explain::explain(registry, packet, user)?,
        _ => return Err(Refusal::new(Code::Invalid, "unknown request")),
    };
    Ok((reply, Vec::new()))
}

fn check_own_addresses(
    mut addresses: Vec<IpAddr>,
    client: ClientId,
    registry: &Registry,
) -> OrRefusal {
    let rights = registry.clients[client].rights(&registry.config.allowed_addresses);
    addresses.retain(|&address| !rights.may_own(address));
    let find_foreign = move |worker: &mut Worker, _| {
        let host = &worker.switch().topology.host;
        addresses.into_iter().find(|&address| !host.has(address))
    };
    registry
        .workers
        .one(0, find_foreign)
        .map_or(Ok(()), |address| {
            let why = format_args!(
                "the host does not have {address}; using it needs root or --allow-address"
            );
            Err(Refusal::new(Code::Denied, why))
        })
}

/// Returns why each claim failed, if it did.
///
/// A service releases a port without waiting for the reply, so its release may still be unread when
/// the next service claims that port. The holder's requests are therefore served before a refusal.
fn make_claims(
    wanted: &[WantedClaim],
    sockets: &[BorrowedFd],
    (client, turn): (ClientId, Turn),
    registry: &mut Registry,
) -> OrRefusal<Vec<Option<Refusal>>> {
    if wanted.is_empty() {
        return Ok(Vec::new());
    }
    let mut outcomes = claiming::claim(registry, client, wanted, sockets)?;
    let rivals = outcomes.iter().filter_map(|it| it.as_ref().err()?.rival);
    let rivals = BTreeSet::from_iter(rivals.filter(|_| turn == Turn::Own));
    for &rival in &rivals {
        (0..MAX_CATCH_UP).all(|_| serve_next(rival, Turn::Early, registry));
    }
    if !rivals.is_empty() {
        outcomes = claiming::claim(registry, client, wanted, sockets)?;
    }
    Ok(outcomes
        .into_iter()
        .map(|it| Some(it.err()?.refusal))
        .collect())
}

fn start_capture(
    filter: Filter,
    socket: Option<BorrowedFd>,
    client: ClientId,
    registry: &mut Registry,
) -> OrRefusal {
    let (clients, workers) = (&mut registry.clients, &registry.workers);
    let refuse = |code, why: &str| Err(Refusal::new(code, why));
    if clients[client].user != 0 {
        return refuse(Code::Denied, "only root may capture; use sudo");
    }
    let Some(socket) = socket.filter(|_| !clients[client].is_capturing) else {
        let why = "a capture request needs a socket, and a connection can have only one capture";
        return refuse(Code::Invalid, why);
    };
    if clients.ids(|other| other.is_capturing).len() >= MAX_CAPTURES {
        let why = format!("at most {MAX_CAPTURES} captures at once");
        return refuse(Code::Limit, &why);
    }
    for name in &filter.interfaces {
        registry.interfaces.find(name)?;
    }
    workers.start_capture(client.0, filter, socket.try_clone_to_owned()?);
    clients.get_mut(client).is_capturing = true;
    Ok(())
}
