//! The unprivileged half: the forwarder translates each relayed request to clients and claims.
//!
//! A sender is one client for each interface on which it has a channel.

use std::io;
use std::os::fd::OwnedFd;

use usnet_control::{Channel, ChannelKind, Code, Refusal};
use usnet_sys::{PidFd, Seqpacket};

use super::messages::Request;
use super::used_ports;
use crate::control::{ChannelOptions, Client, ClientKind, OrRefusal, Registry};
use crate::ipc::{LegacyEvent, LegacyResponse};

/// The outcomes of a datagram, as `usnetctl status` names them.
pub(crate) const OUTCOMES: [&str; 4] = [SERVED, REFUSED, MALFORMED, UNANSWERED];
const SERVED: &str = "served";
const REFUSED: &str = "refused";
const MALFORMED: &str = "malformed";
const UNANSWERED: &str = "unanswered";

/// A response, and the fds to send with it.
type Response = (LegacyResponse, Vec<OwnedFd>);

/// Handles one message from the supervisor's relay. Returns its outcome.
pub fn serve(relay: &Seqpacket, registry: &mut Registry) -> io::Result<&'static str> {
    let (address, process, user, text) = match relay.receive()?.0 {
        LegacyEvent::Unreadable => return Ok(MALFORMED),
        LegacyEvent::Unanswered => return Ok(UNANSWERED),
        LegacyEvent::Datagram {
            sender,
            process,
            user,
            text,
        } => (sender, process, user, text),
    };
    let sender = Sender {
        address,
        process,
        user,
    };
    let error = (LegacyResponse::Text("ER".into()), Vec::new());
    let result = serde_json::from_str(&text).map(|request| sender.execute(request, registry));
    let (outcome, (response, fds)) = match result {
        Ok(Ok(response)) => (SERVED, response),
        Ok(Err(refusal)) => {
            tracing::debug!("refusing process {process}: {}", refusal.message);
            (REFUSED, error)
        }
        Err(_) => (MALFORMED, error),
    };
    relay.send_with_fds(&response, &fds).map(|()| outcome)
}

/// The sender of a datagram, as the kernel identifies it.
struct Sender {
    address: String,
    /// Zero if the process is in another PID namespace.
    process: i32,
    user: u32,
}

impl Sender {
    fn owns(&self, client: &Client) -> bool {
        client.user == self.user
            && matches!(&client.kind, ClientKind::Legacy(address, _) if *address == self.address)
    }

    fn execute(&self, request: Request, registry: &mut Registry) -> OrRefusal<Response> {
        let clients = registry.clients.ids(|client| self.owns(client));
        let release = |registry: &mut Registry, clients: &[_], claim| {
            for &client in clients {
                let _ = registry.release(client, claim);
            }
        };
        let response = match request {
            Request::AttachSocket(name, _) => {
                return self.attach(&name, ChannelKind::Socket, registry);
            }
            Request::AttachPipe(name, _) => return self.attach(&name, ChannelKind::Pipe, registry),
            Request::AddMatch(_) if clients.is_empty() => {
                return Err(Refusal::new(Code::Invalid, "it has no channel"));
            }
            // The match holds on all of the sender's interfaces, or on none.
            Request::AddMatch(wanted) => {
                let claim = wanted.to_claim()?;
                for (index, &client) in clients.iter().enumerate() {
                    let claimed = registry.claim(client, claim, false, None);
                    claimed.inspect_err(|_| release(registry, &clients[..index], claim))?;
                }
                LegacyResponse::Text("OK".into())
            }
            // The sender expects no reply, and would take an `ER` for the reply to its next request.
            Request::RemoveMatch(unwanted) => {
                if let Ok(claim) = unwanted.to_claim() {
                    release(registry, &clients, claim);
                }
                LegacyResponse::Nothing
            }
            Request::DeleteClient => {
                registry.remove_clients(|client| self.owns(client));
                LegacyResponse::Nothing
            }
            Request::QueryUsedPorts => {
                let json = serde_json::to_string(&used_ports::answer(registry));
                LegacyResponse::Text(json.map_err(|error| Refusal::new(Code::Failed, error))?)
            }
        };
        Ok((response, Vec::new()))
    }

    /// Opens a channel, in place of any that the sender has on that interface.
    fn attach(
        &self,
        name: &str,
        kind: ChannelKind,
        registry: &mut Registry,
    ) -> OrRefusal<Response> {
        let interface = registry.interfaces.find(name)?;
        registry.remove_clients(|client| self.owns(client) && client.is_on(interface));
        let (pid, user) = (self.process, self.user);
        let pidfd = (pid > 0).then(|| PidFd::of(pid)).transpose();
        let pidfd = pidfd.map_err(|error| Refusal::new(Code::Failed, error))?;
        let client = ClientKind::Legacy(self.address.clone(), pidfd);
        let client = registry.clients.add(client, Some(pid), user)?;
        let options = ChannelOptions {
            kinds: &[kind],
            pairs: 1,
            offloads: false,
        };
        let attached = registry.attach(client, interface, options);
        let (channel, fds) = attached.inspect_err(|_| registry.remove_client(client))?;
        let response = match channel {
            Channel::Pipe { nmreq } => LegacyResponse::Bytes(nmreq.into()),
            _ => LegacyResponse::Text("$".into()),
        };
        Ok((response, fds))
    }
}
