//! The 2019 prototype's control protocol, translated to our clients and claims.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::OwnedFd;

use serde::{Deserialize, Serialize};
use usnet_control::{Channel, ChannelKind, Claim, Code, Protocol, Refusal, Remote};
use usnet_sys::{PidFd, Seqpacket};

use super::channels::Wanted;
use super::clients::Tie;
use super::server::Server;
use crate::ipc::{LegacyEvent, LegacyResponse};
use crate::port_map::PortRange;
use crate::switch::{InterfaceId, Switch};

/// What can come of a datagram.
pub(super) const OUTCOMES: [&str; 4] = [SERVED, REFUSED, MALFORMED, UNANSWERED];
const SERVED: &str = "served";
const REFUSED: &str = "refused";
const MALFORMED: &str = "malformed";
const UNANSWERED: &str = "unanswered";

/// The most entries in each list of used ports, so that both fit in one message.
const MAX_LISTED: usize = 450;

#[derive(Deserialize)]
enum Message {
    /// The number is the client's own word for who it is. We take the kernel's.
    RequestUDS(String, serde::de::IgnoredAny),
    RequestNetmapPipe(String, serde::de::IgnoredAny),
    AddMatch(Match),
    RemoveMatch(Match),
    QueryUsedPorts,
    DeleteClient,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Address {
    Ipv4(Ipv4Addr),
    Ipv6(Ipv6Addr),
}

impl From<Address> for IpAddr {
    fn from(address: Address) -> Self {
        match address {
            Address::Ipv4(address) => address.into(),
            Address::Ipv6(address) => address.into(),
        }
    }
}

impl From<IpAddr> for Address {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => Self::Ipv4(address),
            IpAddr::V6(address) => Self::Ipv6(address),
        }
    }
}

/// `dst` is the local side. A misspelt field must not pass for an absent one, which is wider.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Match {
    dst_addr: Address,
    dst_port: Option<u16>,
    src_addr: Option<Address>,
    src_port: Option<u16>,
    protocol: u8,
}

impl Match {
    fn claim(&self) -> Result<Claim, Refusal> {
        let address = IpAddr::from(self.dst_addr);
        // The prototype had no wildcards, so these never meant one.
        if address.is_unspecified() || (self.src_addr.is_none() && self.src_port.is_some()) {
            return Err(Refusal::new(Code::Invalid, "an address is missing"));
        }
        let remote = self.src_addr.map(|address| Remote {
            address: IpAddr::from(address).into(),
            port: self.src_port,
        });
        Ok(Claim {
            protocol: Protocol(self.protocol),
            port: self.dst_port,
            remote,
            address,
        })
    }
}

type Used = BTreeSet<(u8, Address, u16)>;

#[derive(Serialize)]
enum Answer {
    QueryUsedPortsAnswer { listening: Used, connected: Used },
}

/// The local ends of claims for any peer, and of narrowed claims and flows.
fn used_ports(switch: &Switch, interface: InterfaceId) -> [Used; 2] {
    let mut used = [Used::new(), Used::new()];
    let ranges = switch
        .claims(interface)
        .list_after(None)
        .flatten()
        .map(|row| row.0);
    let claims = ranges.flat_map(|all| {
        all.ports()
            .map(move |it| PortRange::new(all.first, &(it..=it)))
    });
    for PortRange { first: claim, .. } in claims.take(4 * MAX_LISTED) {
        let covered = |address: &&IpAddr| {
            claim.address.is_unspecified() && address.is_ipv4() == claim.address.is_ipv4()
        };
        let named = Some(&claim.address).filter(|address| !address.is_unspecified());
        let addresses = switch.addresses().iter().filter(covered).chain(named);
        let list = &mut used[usize::from(claim.remote.is_some())];
        let room = MAX_LISTED.saturating_sub(list.len());
        list.extend(
            addresses
                .filter_map(|&address| Some((claim.protocol.0, address.into(), claim.port?)))
                .take(room),
        );
    }
    let flows = switch
        .flows()
        .filter(|flow| Protocol(flow.protocol).has_ports())
        .take(MAX_LISTED);
    used[1].extend(flows.map(|flow| (flow.protocol, flow.local.into(), flow.local_port)));
    used
}

impl Server {
    /// Takes one message from the supervisor's relay, and answers it.
    pub(super) fn hear_relay(&mut self, relay: &Seqpacket) -> io::Result<()> {
        let no = || (LegacyResponse::Text("ER".into()), Vec::new());
        let (outcome, answer) = match relay.receive()?.0 {
            LegacyEvent::Unreadable => (MALFORMED, None),
            LegacyEvent::Unanswered => (UNANSWERED, None),
            LegacyEvent::Datagram {
                sender,
                process,
                user,
                text,
            } => match serde_json::from_str(&text) {
                Err(_) => (MALFORMED, Some(no())),
                Ok(request) => match self.obey(request, sender, process, user) {
                    Ok(answer) => (SERVED, Some(answer)),
                    Err(refusal) => {
                        tracing::debug!("refusing process {process}: {}", refusal.message);
                        (REFUSED, Some(no()))
                    }
                },
            },
        };
        *self.datagrams.entry(outcome.into()).or_default() += 1;
        answer.map_or(Ok(()), |(response, descriptors)| {
            relay.send_with_fds(&response, &descriptors)
        })
    }

    fn obey(
        &mut self,
        request: Message,
        sender: String,
        process: i32,
        user: u32,
    ) -> Result<(LegacyResponse, Vec<OwnedFd>), Refusal> {
        // One client for each interface that the sender has a channel on.
        let is_sender = |tie: &Tie| matches!(tie, Tie::Prototype(address, _) if *address == sender);
        let own = self
            .clients
            .iter()
            .filter(|(_, client)| client.user == user && is_sender(&client.tie));
        let own: Vec<_> = own
            .filter_map(|(&token, client)| Some((token, client.endpoint?.interface)))
            .collect();
        let response = match request {
            Message::RequestUDS(ref name, _) | Message::RequestNetmapPipe(ref name, _) => {
                let interface = self.interface_named(name)?;
                own.iter()
                    .filter(|&&(_, on)| on == interface)
                    .for_each(|&(token, _)| self.dismiss(token));
                let lifeline = (process > 0)
                    .then(|| PidFd::of(process))
                    .transpose()
                    .map_err(|error| Refusal::new(Code::Failed, error))?;
                let token = self.admit(Tie::Prototype(sender, lifeline), Some(process), user)?;
                let kind = if matches!(request, Message::RequestUDS(..)) {
                    ChannelKind::Socket
                } else {
                    ChannelKind::Pipe
                };
                let attached = self.attach(
                    token,
                    interface,
                    &Wanted {
                        kinds: &[kind],
                        pairs: 1,
                        offloads: false,
                    },
                );
                return Ok(match attached.inspect_err(|_| self.dismiss(token))? {
                    (Channel::Pipe { nmreq }, descriptors) => {
                        (LegacyResponse::Bytes(nmreq.into()), descriptors)
                    }
                    (_, descriptors) => (LegacyResponse::Text("$".into()), descriptors),
                });
            }
            Message::AddMatch(_) if own.is_empty() => {
                return Err(Refusal::new(Code::Invalid, "it has no channel"));
            }
            Message::AddMatch(wanted) => {
                let claim = wanted.claim()?;
                for (index, &(token, _)) in own.iter().enumerate() {
                    self.claim(token, claim, false, None).inspect_err(|_| {
                        own[..index]
                            .iter()
                            .for_each(|&(token, _)| drop(self.release(token, claim)))
                    })?;
                }
                LegacyResponse::Text("OK".into())
            }
            // Its sender expects no reply, and would take an `ER` for the next request's.
            Message::RemoveMatch(unwanted) => {
                if let Ok(claim) = unwanted.claim() {
                    own.iter()
                        .for_each(|&(token, _)| drop(self.release(token, claim)));
                }
                LegacyResponse::Nothing
            }
            Message::DeleteClient => {
                own.iter().for_each(|&(token, _)| self.dismiss(token));
                LegacyResponse::Nothing
            }
            Message::QueryUsedPorts => {
                let each: Vec<_> = self
                    .switched
                    .keys()
                    .flat_map(|&id| {
                        self.workers
                            .each(move |plane, _| used_ports(plane.switch(), id))
                    })
                    .collect();
                let [listening, connected] = [0, 1].map(|list| {
                    let all = Used::from_iter(each.iter().flat_map(|used| &used[list]).copied());
                    all.into_iter().take(MAX_LISTED).collect()
                });
                let answer = serde_json::to_string(&Answer::QueryUsedPortsAnswer {
                    listening,
                    connected,
                });
                LegacyResponse::Text(answer.map_err(|error| Refusal::new(Code::Failed, error))?)
            }
        };
        Ok((response, Vec::new()))
    }
}
