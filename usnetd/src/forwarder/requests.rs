//! What each request on the control socket does.

use std::os::fd::{BorrowedFd, OwnedFd};

use serde::Deserialize;
use serde_json::Value;
use usnet_devices::control::{
    Channel, ChannelKind, Claim, Code, InterfaceStatus, Port, Refusal, Reply, Request, Status,
    VERSION, Versioned,
};
use usnet_devices::queue::Capabilities;

use super::channels::Wanted;
use super::clients::refusal;
use super::server::Server;
use super::{Capture, Switched};
use crate::messages::Favour;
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
            return Err(refusal(
                Code::Version,
                format_args!("this usnetd speaks \"version\": {VERSION}"),
            ));
        }
        let request = Versioned::<Request>::deserialize(message)
            .map_err(|error| refusal(Code::Invalid, error))?;
        let reply = match request.body {
            Request::Interfaces => Reply::Interfaces {
                interfaces: self
                    .switched
                    .iter()
                    .map(|switched| switched.interface.clone())
                    .collect(),
            },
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
                let Switched {
                    interface, kernel, ..
                } = &self.switched[interface];
                let capabilities = match channel {
                    Channel::Ring(_) => Capabilities::offloading(interface.mtu),
                    _ => Capabilities::plain(interface.mtu),
                };
                return Ok((
                    Reply::Attached {
                        capabilities,
                        channel,
                        kernel: *kernel,
                    },
                    descriptors,
                ));
            }
            Request::Claim(claim) => {
                if let Some(twin) = twin {
                    let cause = |error| {
                        refusal(
                            Code::Failed,
                            format_args!("{claim}: shielding its kernel socket: {error}"),
                        )
                    };
                    self.ask(Favour::Shield, &[twin]).map_err(cause)?;
                }
                self.claim(token, claim).map(|()| Reply::Done)?
            }
            Request::Release(claim) => self.release(token, claim).map(|()| Reply::Done)?,
            Request::Status => Reply::Status(self.status()),
            Request::Ports { interface, after } => self.ports(&interface, after)?,
            _ => return Err(refusal(Code::Invalid, "unknown request")),
        };
        Ok((reply, Vec::new()))
    }

    fn status(&self) -> Status {
        let interfaces = self.switched.iter().enumerate().map(|(index, switched)| {
            let (interface, backend, queues) = (
                switched.interface.clone(),
                switched.backend.clone(),
                switched.queues,
            );
            self.worker.call(index, move |plane, _| {
                let dropped = plane
                    .drops()
                    .by_name()
                    .map(|(name, count)| (name.into(), count))
                    .collect();
                InterfaceStatus {
                    interface,
                    backend,
                    queues,
                    endpoints: plane.switch.endpoints().count(),
                    claims: plane.switch.claims.count(),
                    flows: plane.switch.flows().len(),
                    frames: ["nic", "host", "endpoints"]
                        .map(String::from)
                        .into_iter()
                        .zip(plane.traffic())
                        .collect(),
                    dropped,
                }
            })
        });
        Status {
            release: env!("CARGO_PKG_VERSION").into(),
            uptime: self.started.elapsed().as_secs(),
            keeper: std::os::unix::process::parent_id(),
            forwarder: std::process::id(),
            user: nix::unistd::getuid().as_raw(),
            interfaces: interfaces.collect(),
            prototype: self.datagrams.clone(),
            capture: self.capture.iter().flat_map(Capture::counts).collect(),
        }
    }

    fn ports(&self, name: &str, after: Option<Claim>) -> Result<Reply, Refusal> {
        let interface = self.interface_named(name)?;
        let page: Vec<_> = self.worker.call(interface, move |plane, _| {
            plane.switch.claims.after(after).take(PAGE).collect()
        });
        let port = |(claim, holder): (Claim, Holder)| {
            let client = self
                .client_of(interface, holder.link)
                .map(|(_, client)| client);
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
