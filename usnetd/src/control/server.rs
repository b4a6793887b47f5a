//! Accepts connections on the control socket, and answers the requests that
//! `docs/reference/protocol.md` specifies.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;
use usnet_control::{
    Channel, ChannelKind, Code, Filter, Refusal, Reply, Request, VERSION, Versioned,
};
use usnet_devices::channel::unix;
use usnet_packet::Capabilities;
use usnet_sys::{Seqpacket, SeqpacketListener, close_with_timeout};

use super::channels::ChannelOptions;
use super::clients::{ClientId, ClientKind};
use super::registry::Registry;
use super::supervisor_client::OrRefusal;
use super::{explain, reports};
use crate::ipc::PrivilegedRequest::EnlargeBuffers;

/// How many of the channel kinds in a request are tried.
const MAX_CHANNEL_KINDS: usize = 4;
const MAX_CAPTURES: usize = 8;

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
        Some(ClientKind::Control(socket)) => match serve(client, &Arc::clone(socket), registry) {
            Ok(()) => return true,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(_) => registry.remove_client(client),
        },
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

fn serve(client: ClientId, socket: &Seqpacket, registry: &mut Registry) -> io::Result<()> {
    let mut fds = Vec::new();
    let result = match socket.receive_into(&mut fds) {
        Ok(message) => execute(message, fds.last().map(AsFd::as_fd), client, registry),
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
    if result.is_err() && registry.supervisor.socket.is_hung_up() {
        return Ok(());
    }
    let (reply, fds) = result.unwrap_or_else(|refusal| (Reply::Refused(refusal), Vec::new()));
    // `EAGAIN` means that the client does not read its replies. It is fatal like any other error.
    socket.send_with_fds(&reply, &fds).map_err(io::Error::other)
}

/// Executes a request, which came with `fd`. Returns the reply and the fds to send with it.
fn execute(
    message: Value,
    fd: Option<BorrowedFd>,
    client: ClientId,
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
        } => {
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
            let mtu = registry.interfaces[interface].mtu;
            let reply = Reply::Attached {
                capabilities: match channel {
                    Channel::Ring(_) => Capabilities::offloading(mtu),
                    _ => Capabilities::plain(mtu),
                },
                channel,
                kernel: registry.config.settings.kernel,
            };
            return Ok((reply, fds));
        }
        Request::Claim { claim, shared } => registry.claim(client, claim, shared, fd).map(done)?,
        Request::Release(claim) => registry.release(client, claim).map(done)?,
        Request::Capture(filter) => start_capture(filter, fd, client, registry).map(done)?,
        Request::EndCapture => Reply::Captured(registry.clients.stop_capture(client)?),
        Request::Status => Reply::Status(reports::status(registry)),
        Request::Ports { interface, after } => reports::ports(registry, &interface, after, user)?,
        Request::Endpoints { after } => reports::endpoints(registry, after),
        Request::Flows { from } => reports::flows(&registry.workers, from, user),
        Request::Explain(packet) => explain::explain(registry, packet, user)?,
        _ => return Err(Refusal::new(Code::Invalid, "unknown request")),
    };
    Ok((reply, Vec::new()))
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
