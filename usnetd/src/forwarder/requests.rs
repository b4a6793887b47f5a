//! What each request on the control socket does.

use std::os::fd::{BorrowedFd, OwnedFd};

use serde::Deserialize;
use serde_json::Value;
use usnet_devices::control::{
    Channel, ChannelKind, Claim, Code, InterfaceStatus, Port, Refusal, Reply, Request, Status,
    VERSION, Versioned,
};
use usnet_devices::queue::Capabilities;

use super::Capture;
use super::channels::Wanted;
use super::server::Server;
use crate::switch::Holder;

/// The most claims in one reply: they fit in a message even with the longest addresses.
const PAGE: usize = 200;

impl Server {
    pub(super) fn answer(
        &mut self,
        token: u64,
        message: Value,
        twin: Option<BorrowedFd<'_>>,
    ) -> Result<(Reply, Vec<OwnedFd>), Refusal> {
        if message.get("version").and_then(Value::as_u64) != Some(VERSION.into()) {
            return Err(Refusal::new(
                Code::Version,
                format_args!("this usnetd speaks \"version\": {VERSION}"),
            ));
        }
        let request = Versioned::<Request>::deserialize(message)
            .map_err(|error| Refusal::new(Code::Invalid, error))?;
        let reply = match request.body {
            Request::Interfaces => self.interfaces(),
            Request::Watch => {
                self.clients
                    .entry(token)
                    .and_modify(|client| client.watches = true);
                self.interfaces()
            }
            Request::Attach {
                interface,
                pairs,
                offloads,
                channels,
            } => {
                let interface = self.interface_named(&interface)?;
                let kinds = if channels.is_empty() {
                    &[ChannelKind::Ring][..]
                } else {
                    &channels[..channels.len().min(4)]
                };
                let (channel, descriptors) = self.attach(
                    token,
                    interface,
                    &Wanted {
                        kinds,
                        pairs,
                        offloads,
                    },
                )?;
                let interface = &self.switched[&interface].interface;
                let capabilities = match channel {
                    Channel::Ring(_) => Capabilities::offloading(interface.mtu),
                    _ => Capabilities::plain(interface.mtu),
                };
                return Ok((
                    Reply::Attached {
                        capabilities,
                        channel,
                        kernel: self.policy.settings.kernel,
                    },
                    descriptors,
                ));
            }
            Request::Claim { claim, shared } => self
                .claim(token, claim, shared, twin)
                .map(|()| Reply::Done)?,
            Request::Release(claim) => self.release(token, claim).map(|()| Reply::Done)?,
            Request::Status => Reply::Status(self.status()),
            Request::Ports { interface, after } => self.ports(&interface, after)?,
            _ => return Err(Refusal::new(Code::Invalid, "unknown request")),
        };
        Ok((reply, Vec::new()))
    }

    fn status(&self) -> Status {
        let interfaces = self.switched.iter().map(|(&id, switched)| {
            let (interface, opened) = (switched.interface.clone(), self.opened.get(&switched.nic));
            let (backend, queues) = opened.map_or(("none".into(), 0), |opened| {
                (opened.backend.clone(), opened.queues)
            });
            self.worker.call(move |plane, _| {
                let (counts, switch) = (plane.counts(id), plane.switch());
                InterfaceStatus {
                    interface,
                    backend,
                    queues,
                    endpoints: switch.endpoints(id).count(),
                    claims: switch.claims(id).count(),
                    frames: ["nic", "host", "endpoints"]
                        .map(String::from)
                        .into_iter()
                        .zip(counts.traffic)
                        .collect(),
                    answered: counts.answered,
                    dropped: counts
                        .drops()
                        .map(|(name, count)| (name.into(), count))
                        .collect(),
                }
            })
        });
        Status {
            release: env!("CARGO_PKG_VERSION").into(),
            uptime: self.started.elapsed().as_secs(),
            keeper: std::os::unix::process::parent_id(),
            forwarder: std::process::id(),
            user: nix::unistd::getuid().as_raw(),
            flows: self.worker.call(|plane, _| plane.switch().flow_count()),
            interfaces: interfaces.collect(),
            prototype: self.datagrams.clone(),
            capture: self.capture.iter().flat_map(Capture::counts).collect(),
        }
    }

    fn ports(&self, name: &str, after: Option<Claim>) -> Result<Reply, Refusal> {
        let interface = self.interface_named(name)?;
        let page = self.worker.call(move |plane, _| {
            let mut page = Vec::new();
            // The holders of one claim stay together, since the next page starts after it.
            for (claim, holders) in plane.switch().claims(interface).after(after) {
                if page.len() + holders.len() > PAGE {
                    break;
                }
                page.extend(holders.iter().map(|&holder| (claim, holder)));
            }
            page
        });
        let port = |(claim, holder): (Claim, Holder)| {
            let client = self.client_of(holder.link).map(|(_, client)| client);
            let endpoint = client.and_then(|client| client.endpoint);
            Port {
                claim,
                endpoint: endpoint.map(|endpoint| endpoint.id.0.into()),
                channel: endpoint.map(|endpoint| endpoint.channel),
                process: client.and_then(|client| client.process),
                user: holder.user,
            }
        };
        Ok(Reply::Ports {
            ports: page.into_iter().map(port).collect(),
        })
    }
}
