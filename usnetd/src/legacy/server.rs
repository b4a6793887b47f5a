//! The unprivileged half: the forwarder translates each relayed request to clients and claims.
//!
//! The registry has a separate client for each interface on which a sender has a channel.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use usnet_control::{Channel, ChannelKind, Code, Protocol, Refusal};
use usnet_sys::{PidFd, Seqpacket};

use super::messages::{Answer, LegacyAddress, LegacyRequest, UsedPorts};
use crate::control::{ChannelOptions, Client, ClientKind, OrRefusal, Registry, claiming};
use crate::ipc::{LegacyEvent, LegacyResponse};
use crate::port_map::PortRange;
use crate::switch::{InterfaceId, Switch};

/// The outcomes of a datagram, as `usnetctl status` names them.
pub(crate) const OUTCOMES: [&str; 4] = [SERVED, REFUSED, MALFORMED, UNANSWERED];
const SERVED: &str = "served";
const REFUSED: &str = "refused";
const MALFORMED: &str = "malformed";
const UNANSWERED: &str = "unanswered";
/// The most entries in each list of used ports, so that the answer fits in one message.
const MAX_LISTED: usize = 450;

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
    let sender = DatagramSender {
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
struct DatagramSender {
    address: String,
    /// Zero if the process is in another PID namespace.
    process: i32,
    user: u32,
}

impl DatagramSender {
    fn owns(&self, client: &Client) -> bool {
        client.user == self.user
            && matches!(&client.kind, ClientKind::Legacy(address, _) if *address == self.address)
    }

    fn execute(&self, request: LegacyRequest, registry: &mut Registry) -> OrRefusal<Response> {
        let clients = registry.clients.ids(|client| self.owns(client));
        let release = |registry: &mut Registry, clients: &[_], claim| {
            for &client in clients {
                let _ = claiming::release(registry, client, &[claim]);
            }
        };
        let response = match request {
            LegacyRequest::AttachSocket(name, _) => {
                return self.attach(&name, ChannelKind::Socket, registry);
            }
            LegacyRequest::AttachPipe(name, _) => {
                return self.attach(&name, ChannelKind::Pipe, registry);
            }
            LegacyRequest::AddMatch(_) if clients.is_empty() => {
                return Err(Refusal::new(Code::Invalid, "it has no channel"));
            }
            // The claim is made on all of the sender's interfaces, or on none.
            LegacyRequest::AddMatch(wanted) => {
                let claim = wanted.to_claim()?;
                for (index, &client) in clients.iter().enumerate() {
                    let claimed = claiming::claim_one(registry, client, claim);
                    claimed.inspect_err(|_| release(registry, &clients[..index], claim))?;
                }
                LegacyResponse::Text("OK".into())
            }
            // The sender expects no reply, and would take an `ER` for the reply to its next request.
            LegacyRequest::RemoveMatch(unwanted) => {
                if let Ok(claim) = unwanted.to_claim() {
                    release(registry, &clients, claim);
                }
                LegacyResponse::Nothing
            }
            LegacyRequest::DeleteClient => {
                registry.remove_clients(|client| self.owns(client));
                LegacyResponse::Nothing
            }
            LegacyRequest::QueryUsedPorts => {
                let json = serde_json::to_string(&used_ports(registry));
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

fn used_ports(registry: &Registry) -> Answer {
    let mut all = [UsedPorts::new(), UsedPorts::new()];
    for id in registry.interfaces.ids() {
        for [listening, connected] in registry
            .workers
            .each(move |it, _| ports_on(it.switch(), id))
        {
            all[0].extend(listening);
            all[1].extend(connected);
        }
    }
    let [listening, connected] = all.map(|list| list.into_iter().take(MAX_LISTED).collect());
    Answer::QueryUsedPortsAnswer {
        listening,
        connected,
    }
}

/// The listening ports are those of claims for any peer. The connected ones are those of claims for
/// certain peers, and of flows.
fn ports_on(switch: &Switch, interface: InterfaceId) -> [UsedPorts; 2] {
    let mut used = [UsedPorts::new(), UsedPorts::new()];
    let own = &switch.topology.host.all.own;
    let rows = switch.claims(interface).list_after(None).flatten();
    let claims = rows.flat_map(|(range, ..)| {
        let single = move |port| PortRange::new(range.first, &(port..=port)).first;
        range.ports().map(single)
    });
    for claim in claims.take(4 * MAX_LISTED) {
        // A wildcard address is listed as each of the host's addresses of its IP version.
        let is_wildcard = claim.address.is_unspecified();
        let is_covered = |it: &IpAddr| is_wildcard && it.is_ipv4() == claim.address.is_ipv4();
        let covered = own.iter().map(|it| it.0).filter(is_covered);
        let addresses = covered.chain((!is_wildcard).then_some(claim.address));
        let entries =
            addresses.flat_map(|it| Some((claim.protocol.0, LegacyAddress(it), claim.port?)));
        let list = &mut used[usize::from(claim.remote.is_some())];
        list.extend(entries.take(MAX_LISTED.saturating_sub(list.len())));
    }
    let flows = switch.flows.tuples();
    let flows = flows.filter(|flow| Protocol(flow.protocol).has_ports());
    let entries = flows.map(|flow| (flow.protocol, LegacyAddress(flow.local), flow.local_port));
    used[1].extend(entries.take(MAX_LISTED));
    used
}
